//! A stream of bytes over one channel, for code that is written against [`Read`] and [`Write`].
//!
//! A pipe has the channel's order, flow control and resume. It runs one way, so a duplex stream takes two.
//!
//! ```
//! use std::io::{Read, Write};
//! use taskwire::{Context, TaskId, pipe};
//!
//! let context = Context::new()?;
//! let server = context.bind("127.0.0.1:0")?;
//! let mut reader = pipe::Reader::new(server.register_queue(TaskId(7))?);
//!
//! let client = context.connect_async(server.local_addr())?;
//! let mut writer = pipe::Writer::new(client.channel(TaskId(1), TaskId(7))?);
//! write!(writer, "{} bytes", "some")?;
//! writer.finish()?;
//!
//! let mut text = String::new();
//! reader.read_to_string(&mut text)?;
//! assert_eq!(text, "some bytes");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use crate::{Bytes, Channel, ChannelId, Delivery, LostReason, Messages, RecvError, TaskQueue};
use bytes::Buf;
use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

/// The lowest that `max_message_size` can be, so that no setting refuses a write.
const LONGEST_WRITE: usize = 64 * 1024;

/// The sending end of a pipe. The [module](self) has an example with both ends.
///
/// Each write sends one message of up to 64 KiB. It waits while the channel has no room, and `Ok` means that the bytes
/// are queued. An error wraps an [`Error`](crate::Error).
///
/// Queued bytes are sent without a flush. `flush` only skips the short
/// [delay for batching](crate::ClientConfig::gather), and never waits. To wait until the server has the bytes, call
/// the client's `flush` or `close`.
///
/// If the writer is dropped without [`finish`](Self::finish), its queued bytes are still delivered, and then the reader
/// gets an error:
///
/// ```
/// use std::io::{ErrorKind, Read, Write};
/// use taskwire::pipe;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// let mut writer = pipe::Writer::new(channel);
/// writer.write_all(b"half a rec")?;
/// drop(writer);
///
/// let mut bytes = Vec::new();
/// let error = pipe::Reader::new(queue).read_to_end(&mut bytes).unwrap_err();
/// assert_eq!(bytes, b"half a rec");
/// assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Writer {
    channel: Channel,
}

impl Writer {
    /// Writes to `channel`, which has to be the only one to its target task.
    pub fn new(channel: Channel) -> Self {
        Self { channel }
    }

    /// Ends the stream after the bytes written so far. Like [`Channel::finish`], it does not wait.
    pub fn finish(self) -> io::Result<()> {
        Ok(self.channel.finish()?)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(LONGEST_WRITE);
        if len > 0 {
            self.channel.send(&bytes[..len]).map_err(|failure| failure.error().clone())?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.channel.write_now();
        Ok(())
    }
}

/// The receiving end of a pipe. It joins the messages of one channel into a stream of bytes.
///
/// ```
/// use std::io::{self, BufRead};
/// use taskwire::pipe;
/// # let server = taskwire::Context::new()?.bind("127.0.0.1:0")?;
/// # let queue = server.register_queue(taskwire::TaskId(7))?;
/// # let mut channel = server.local_client().channel(taskwire::TaskId(1), taskwire::TaskId(7))?;
///
/// channel.send(b"one\ntw")?;
/// channel.send(b"o\n")?;
/// channel.finish()?;
///
/// let lines: Vec<String> = pipe::Reader::new(queue).lines().collect::<io::Result<_>>()?;
/// assert_eq!(lines, ["one", "two"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It follows the first channel that delivers to its queue. A read returns 0 only after that channel has finished. Any
/// other ending is an error, which is returned after the bytes that came before it, and again by every later read:
///
/// | Cause | [`io::ErrorKind`] |
/// |---|---|
/// | The channel is lost, or the server has closed | `ConnectionAborted`, which wraps an [`Error::Lost`](crate::Error::Lost) with the reason |
/// | A marker, progress or a second channel arrives | `InvalidData` |
#[derive(Debug)]
pub struct Reader {
    queue: TaskQueue,
    timeout: Option<Duration>,
    channel: Option<ChannelId>,
    unread: Bytes,
    /// What follows `unread` in its batch.
    messages: Option<Messages>,
    ending: Option<Ending>,
}

#[derive(Debug)]
enum Ending {
    Finished,
    Lost(LostReason),
    Misused(&'static str),
}

impl Reader {
    /// Reads from `queue`. Nothing else should take from it.
    pub fn new(queue: TaskQueue) -> Self {
        Self { queue, timeout: None, channel: None, unread: Bytes::new(), messages: None, ending: None }
    }

    /// Makes a read fail with `TimedOut` when nothing arrives for `timeout`. The stream is unharmed, and can be read
    /// again. Default: `None`, which waits for as long as it takes, also for a writer that never connects.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Goes on until there are unread bytes or the stream is over.
    fn advance(&mut self, receive: impl Fn(&TaskQueue) -> Result<Delivery, RecvError>) -> Result<(), RecvError> {
        while self.unread.is_empty() && self.ending.is_none() {
            match self.messages.as_mut().and_then(Iterator::next) {
                Some(message) => self.unread = message.into_payload(),
                None => match receive(&self.queue) {
                    Ok(delivery) => self.accept(delivery),
                    Err(RecvError::Closed) => self.ending = Some(Ending::Lost(LostReason::ServerClosed)),
                    Err(error) => return Err(error),
                },
            }
        }
        Ok(())
    }

    fn accept(&mut self, delivery: Delivery) {
        let is_foreign = *self.channel.get_or_insert(delivery.channel()) != delivery.channel();
        match delivery {
            _ if is_foreign => self.ending = Some(Ending::Misused("a second channel sent to the pipe's task")),
            Delivery::Batch(batch) => self.messages = Some(batch.into_iter()),
            Delivery::Marker(_) | Delivery::Urgent(_) => {
                self.ending = Some(Ending::Misused("a marker was sent through the pipe"));
            }
            Delivery::Progress(_) => self.ending = Some(Ending::Misused("progress was sent through the pipe")),
            Delivery::End(_) => self.ending = Some(Ending::Finished),
            Delivery::Lost(lost) => self.ending = Some(Ending::Lost(lost.reason().clone())),
        }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let timeout = self.timeout;
        self.advance(|queue| timeout.map_or_else(|| queue.recv(), |timeout| queue.recv_timeout(timeout)))?;
        match &self.ending {
            None | Some(Ending::Finished) => Ok(&self.unread),
            Some(Ending::Lost(reason)) => Err(reason.clone().into()),
            Some(Ending::Misused(problem)) => Err(io::Error::new(io::ErrorKind::InvalidData, *problem)),
        }
    }

    fn consume(&mut self, len: usize) {
        self.unread.advance(len.min(self.unread.len()));
    }
}

impl Read for Reader {
    /// Waits for the first byte, and then takes as much as has arrived.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.fill_buf()?;
        let mut filled = 0;
        while filled < buffer.len() && self.advance(TaskQueue::try_recv).is_ok() && !self.unread.is_empty() {
            let len = self.unread.len().min(buffer.len() - filled);
            self.unread.copy_to_slice(&mut buffer[filled..filled + len]);
            filled += len;
        }
        Ok(filled)
    }
}
