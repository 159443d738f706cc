use super::{Cap, KIB, LARGEST_BUFFER, MIB, check_range};
use crate::alignment::Alignment;
use crate::error::Error;
use std::time::Duration;

/// Settings of a [`TaskQueue`](crate::TaskQueue). They are checked when the queue is registered.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, QueueConfig, TaskId};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let config = QueueConfig::new().capacity(1 << 20).target_delay(Duration::from_millis(100));
/// let queue = server.register_queue_with(TaskId(7), config)?;
/// assert_eq!(server.stats().tasks[0].capacity, 1 << 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

    /// How many queued bytes count as a full queue, from 4 KiB to 1 GiB. Default: 4 MiB.
    ///
    /// The task's busy channels share this amount as [credit](crate::Context#terms), on top of their
    /// [guaranteed windows](crate::ServerConfig::guaranteed_window). It is not a hard limit, since data that is already
    /// on its way is always accepted. If you leave it unset, a channel with a long round trip gets more credit while
    /// the consumer keeps up.
    pub fn capacity(mut self, bytes: usize) -> Self {
        self.capacity = Cap::Chosen(bytes);
        self
    }

    /// Limits the data that waits for this task to what its consumer works through in `delay`, from 1 ms to an hour.
    /// Default: off, or 100 ms once an [`Aligner`](crate::checkpoint::Aligner) receives from the queue.
    ///
    /// A checkpoint barrier then waits about this long, however slow the consumer is. The queue, the senders' buffers
    /// and the batches all shrink to fit, but there is always room for one message on each side of a channel. A link
    /// with a long round trip adds about two round trips to the delay.
    ///
    /// If an aligner's own thread would block in sending to its queue, the limit is lifted until the next receive. Before the
    /// first receive, that gives each channel 512 bytes. Its own thread is the last that has received or added a queue.
    ///
    /// A sender learns of the limit when the server first answers on its channel. Until then it may fill its whole
    /// [`max_buffer`](crate::ClientConfig::max_buffer). To prevent that, flush the channel after its first message.
    pub fn target_delay(mut self, delay: Duration) -> Self {
        self.target_delay = Some(delay);
        self
    }

    /// Makes every payload of 256 bytes or more start at an address that is a multiple of `bytes`, so that it can be
    /// read in place as an array of numbers. `bytes` is a power of two up to 4,096. Default: 1.
    ///
    /// A message of 16 KiB or more is read from the socket straight into an aligned buffer. Other messages are copied
    /// when the consumer takes them, unless they happen to be aligned. So are large messages from a local client.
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
    /// match queue.recv()? {
    ///     Delivery::Batch(batch) => assert!(batch.iter().all(|payload| payload.as_ptr().addr() % 64 == 0)),
    ///     other => return Err(format!("expected a batch, got {other:?}").into()),
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn align(mut self, bytes: usize) -> Self {
        self.align = bytes;
        self
    }

    /// Sets when senders are told that the task has a backlog, as fractions of the [`capacity`](Self::capacity).
    /// Default: 0.2 and 0.8.
    ///
    /// When the backlog passes `high`, the task is *under flow control*, and
    /// [`available`](crate::IConnection::available) returns false. That lasts until the backlog falls to `low`. The
    /// two limits only inform senders, and block no send.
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
