//! What a process's consumer and producer share.

use super::header::{Header, worker_name};
use super::{Error, StreamsConfig};
use crate::{Address, Context, IConnection, Server};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

pub(super) struct Port {
    pub context: Context,
    pub server: Server,
    pub config: StreamsConfig,
    is_closed: AtomicBool,
}

impl Port {
    pub fn bind(context: &Context, address: Address, config: StreamsConfig) -> Result<Self, crate::Error> {
        config.check()?;
        let server = context.bind_with(address, config.server())?;
        server.set_worker(&worker_name(server.incarnation()));
        Ok(Self { context: context.clone(), server, config, is_closed: false.into() })
    }

    pub fn header(&self, first: u64, count: u16) -> Header {
        let port = self.config.advertised_port.unwrap_or(self.server.local_addr().port());
        let max_message_size = self.config.largest_received() as u32;
        Header { port, incarnation: self.server.incarnation(), first, count, max_message_size }
    }

    pub fn begin_close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub fn check_open(&self) -> Result<(), Error> {
        if self.is_closed.load(SeqCst) || self.server.is_closed() { Err(Error::CLOSED) } else { Ok(()) }
    }

    /// Closing this side loses every channel, which is not the peer's doing.
    pub fn explain(&self, peer: &impl fmt::Display, error: &crate::Error) -> Error {
        self.check_open().err().unwrap_or_else(|| Error::towards(peer, error))
    }

    pub fn block_on<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.context.block_on(Duration::MAX, call)?
    }
}

/// Closes the server when dropped. A consumer takes that close for the loss of its streams, so each client that may still
/// deliver some has a share in this.
pub(super) struct Listening(pub Arc<Port>);

impl Drop for Listening {
    fn drop(&mut self) {
        _ = self.0.server.close(Duration::ZERO);
    }
}
