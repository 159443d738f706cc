use super::{Cap, KIB, LARGEST_BUFFER, MIB, check_range};
use crate::alignment::Alignment;
use crate::error::Error;
use std::time::Duration;

/// Settings of a [`TaskQueue`](crate::TaskQueue).
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueConfig {
    pub(crate) capacity: Cap,
    pub(crate) target_delay: Option<Duration>,
    pub(crate) marks: Option<Marks>,
    align: usize,
}

/// Fractions of the capacity.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Marks {
    pub low: f64,
    pub high: f64,
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self {
            capacity: Cap::Default(4 * MIB),
            target_delay: None,
            marks: Some(Marks { low: 0.2, high: 0.8 }),
            align: 1,
        }
    }
}

impl QueueConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The backlog in bytes that counts as full, from 4 KiB to 1 GiB. Default: 4 MiB.
    ///
    /// The task's busy channels share it as credit above their guaranteed windows. It is no hard limit: what is
    /// already in flight is always accepted. Unless you set it, channels on a long link get more credit if the consumer
    /// keeps up.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Cap::Chosen(bytes);
        self
    }

    /// Keeps no more in front of the task than its consumer drains in this time, from 1 ms to an hour. Default: off.
    ///
    /// A marker then waits about this long, however slow the consumer is. Windows, the senders' buffers and batches all
    /// shrink to fit, but one message always fits on each side of a channel. A long link adds about two round trips.
    ///
    /// It binds a sender from its channel's first credit. Until then the sender may queue its whole
    /// [`max_buffer`](crate::ClientConfig::max_buffer), unless it flushes after its first message. A client of the first
    /// release also keeps up to twice its [`guaranteed_buffer`](crate::ClientConfig::guaranteed_buffer).
    ///
    /// ```
    /// use std::time::Duration;
    /// use taskwire::{Context, QueueConfig, TaskId};
    ///
    /// let server = Context::new()?.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue_with(TaskId(7), QueueConfig::new().target_delay(Duration::from_millis(100)))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn target_delay(mut self, delay: Duration) -> Self {
        self.target_delay = Some(delay);
        self
    }

    /// Has every payload of 256 bytes or more start at an address that is a multiple of `bytes`, so that it can be read
    /// in place as an array of numbers. It is a power of two up to 4,096. Default: 1.
    ///
    /// A message of 16 KiB or more is read from the socket straight into an aligned buffer. Other messages are copied
    /// when the consumer takes them, unless they happen to be aligned. That includes large ones from a local client,
    /// or from one that is older than this setting.
    ///
    /// ```
    /// use taskwire::{Context, Delivery, QueueConfig, TaskId};
    ///
    /// let context = Context::new()?;
    /// let server = context.bind("127.0.0.1:0")?;
    /// let queue = server.register_queue_with(TaskId(7), QueueConfig::new().align(64))?;
    /// let client = context.connect_async(server.local_addr())?;
    /// let mut channel = client.channel(TaskId(1), TaskId(7))?;
    /// channel.send(&[0; 1000])?;
    ///
    /// let Delivery::Batch(batch) = queue.recv()? else { return Err("expected a batch".into()) };
    /// assert!(batch.iter().all(|payload| payload.as_ptr().addr() % 64 == 0));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn align(mut self, bytes: usize) -> Self {
        self.align = bytes;
        self
    }

    /// The fractions of the capacity below which the task is released, and above which it is under flow control.
    /// Default: 0.2 and 0.8. They decide [`available`](crate::IConnection::available), and limit nothing.
    pub fn watermarks(mut self, low: f64, high: f64) -> Self {
        self.marks = Some(Marks { low, high });
        self
    }

    /// Never puts the task under flow control, so that `available` stays true. Credit still bounds its memory.
    pub fn without_watermarks(mut self) -> Self {
        self.marks = None;
        self
    }

    pub(crate) fn alignment(&self) -> Alignment {
        Alignment::new(self.align).unwrap_or_default()
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if Alignment::new(self.align).is_none() {
            let problem = format!("{} is not a power of two up to {}", self.align, Alignment::LARGEST);
            return Err(Error::invalid_setting("align", problem));
        }
        check_range("capacity", self.capacity.bytes(), 4 * KIB..=LARGEST_BUFFER)?;
        if let Some(delay) = self.target_delay {
            check_range("target_delay", delay, Duration::from_millis(1)..=Duration::from_secs(3600))?;
        }
        match self.marks {
            Some(Marks { low, high }) if !(0.0 <= low && low < high && high <= 1.0) => Err(Error::invalid_setting(
                "watermarks",
                format!("low {low} and high {high} do not satisfy 0 <= low < high <= 1"),
            )),
            _ => Ok(()),
        }
    }
}
