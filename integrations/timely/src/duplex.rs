//! Two pipes as one of timely's streams.

#[cfg(all(test, feature = "unstable-tests"))]
mod tests;

use crate::blame::Fault;
use crate::port::Port;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;
use taskwire::{LostReason, Outbound, pipe};
use timely::communication::allocator::zero_copy::stream::Stream;

/// This much between two flushes means that the workers are streaming, rather than waiting for a reply.
const BULK: usize = 16 * 1024;

/// The link to one peer. Timely reads from one clone and writes to another, each on a thread of its own.
pub(crate) struct Duplex {
    halves: Arc<Halves>,
    /// The bytes written to this clone since its last flush.
    unflushed: usize,
}

struct Halves {
    peer: usize,
    reader: Mutex<pipe::Reader>,
    /// `None` once it is shut down.
    writer: Mutex<Option<pipe::Writer>>,
    /// Last, since it closes with the job's last stream.
    port: Arc<Port>,
}

impl Duplex {
    pub fn new(peer: usize, reader: pipe::Reader, writer: pipe::Writer, port: Arc<Port>) -> Self {
        let halves = Halves { peer, reader: Mutex::new(reader), writer: Mutex::new(Some(writer)), port };
        Self { halves: Arc::new(halves), unflushed: 0 }
    }

    /// Timely's panic does not say which process it is about.
    fn name_peer(&self, error: io::Error) -> io::Error {
        let (kind, port) = (error.kind(), &self.halves.port);
        match port.trace(self.halves.peer, cause_of(error)) {
            Fault { process, .. } if process == port.process() => io::Error::new(kind, "this process has failed"),
            Fault { process, cause } => io::Error::new(kind, format!("lost process {process}: {cause}")),
        }
    }

    fn with_writer<T>(&self, action: impl FnOnce(&mut pipe::Writer) -> io::Result<T>) -> io::Result<T> {
        action(lock(&self.halves.writer).as_mut().ok_or(io::ErrorKind::BrokenPipe)?)
            .map_err(|error| self.name_peer(error))
    }

    /// Waits until the peer holds everything, as no kernel goes on sending after this process has exited. The wait
    /// needs no limit of its own: timely always reads, and a dead peer's session ends. The client stays
    /// open, since it is what notices a peer that is killed before it has finished too.
    fn finish(&self) -> io::Result<()> {
        let Some(writer) = lock(&self.halves.writer).take() else { return Ok(()) };
        writer.finish()?;
        Ok(self.halves.port.client(self.halves.peer).flush(Duration::MAX).map_err(|failure| failure.error().clone())?)
    }
}

/// A pipe's error wraps taskwire's, unless the peer misused the pipe.
pub(crate) fn cause_of(error: io::Error) -> taskwire::Error {
    error.downcast().unwrap_or_else(|other| taskwire::Error::Lost(LostReason::Violation(other.to_string().into())))
}

fn lock<T>(half: &Mutex<T>) -> MutexGuard<'_, T> {
    half.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Read for Duplex {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        lock(&self.halves.reader).read(buffer).map_err(|error| self.name_peer(error))
    }
}

impl Write for Duplex {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_writer(|writer| writer.write(bytes))
            .inspect(|len| self.unflushed = self.unflushed.saturating_add(*len))
    }

    fn flush(&mut self) -> io::Result<()> {
        // Timely parks this thread next, and a worker wakes it for its very next few kilobytes. Where cores are scarce
        // that preempts the worker twice, for this thread and the reactor. Yielding first lets a batch gather.
        if std::mem::take(&mut self.unflushed) >= BULK {
            thread::yield_now();
        }
        self.with_writer(Write::flush)
    }
}

impl Stream for Duplex {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { halves: self.halves.clone(), unflushed: 0 })
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        if nonblocking { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match how {
            Shutdown::Write => self.finish().map_err(|error| self.name_peer(error)),
            Shutdown::Read | Shutdown::Both => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

/// A failure spreads through timely as panics.
impl Drop for Duplex {
    fn drop(&mut self) {
        if thread::panicking() {
            self.halves.port.abandon();
        }
    }
}

/// Timely shuts down every stream of a job that ends well.
impl Drop for Halves {
    fn drop(&mut self) {
        if lock(&self.writer).is_some() {
            self.port.abandon();
        }
    }
}
