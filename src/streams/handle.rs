//! The calls that open and accept streams.

use super::consumer::Consumer;
use super::port::Port;
use super::producer::Producer;
use super::{Error, Receiver, Request, StreamsConfig};
use crate::{Address, AsyncClient, Bytes, Context, IConnection, LostReason, Peer, Stats};
use std::fmt;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{self, Waker};
use std::time::Duration;

/// One process's streams: those that it opens, and those that it is asked for. The [module](super) has an example.
///
/// It has a port of its own, and dials each peer when it is first needed. It needs no thread, and works on a
/// [manual](Context::manual) context too.
///
/// Clones share it. Dropping the last one closes it in the background, and so fails its senders and receivers. Call
/// [`close`](Self::close) before the process exits.
#[derive(Clone)]
pub struct Streams(Arc<Sides>);

struct Sides {
    port: Arc<Port>,
    consumer: Arc<Consumer>,
    producer: Producer,
    /// What the first close that failed gave up for.
    failure: OnceLock<Error>,
}

impl Sides {
    /// Returns the clients that have begun to deliver their last.
    fn begin_close(&self) -> Vec<AsyncClient> {
        self.port.begin_close();
        self.producer.give_up_on_departed();
        let (live, lost): (_, Vec<_>) = self.producer.clients().into_iter().partition(|it| it.lost_reason().is_none());
        self.consumer.clients().iter().chain(&lost).for_each(AsyncClient::abort);
        for client in &live {
            _ = pin!(AsyncClient::close_async(client)).poll(&mut task::Context::from_waker(Waker::noop()));
        }
        live
    }
}

impl Drop for Sides {
    fn drop(&mut self) {
        self.begin_close();
    }
}

impl Streams {
    /// Listens on `address`, for requests and for the answers to its own.
    pub fn bind(context: &Context, address: impl Into<Address>, config: StreamsConfig) -> Result<Self, crate::Error> {
        let port = Arc::new(Port::bind(context, address.into(), config)?);
        let (consumer, producer) = (Consumer::new(port.clone()), Producer::new(port.clone())?);
        Ok(Self(Arc::new(Sides { port, consumer, producer, failure: OnceLock::new() })))
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.port.server.local_addr()
    }

    /// Sends `request` to the producer at that address, and returns `count` streams, from 1 to 16,384. The request may be
    /// as large as any message.
    ///
    /// It returns once the request is queued, and does not wait for an answer. It waits for the first connection to a
    /// producer, and while that producer has about 200 requests from this process still to accept, or fewer large ones.
    ///
    /// It fails with [`ChannelLimit`](LostReason::ChannelLimit) if this process would have
    /// [too many streams](StreamsConfig::map_server) open.
    pub fn open(
        &self,
        producer: impl Into<Address>,
        request: impl Into<Bytes>,
        count: usize,
    ) -> Result<Vec<Receiver>, Error> {
        self.0.port.block_on(self.open_async(producer, request, count))
    }

    /// Like [`open`](Self::open), on any executor. If the future is dropped, the producer never sees the request.
    pub async fn open_async(
        &self,
        producer: impl Into<Address>,
        request: impl Into<Bytes>,
        count: usize,
    ) -> Result<Vec<Receiver>, Error> {
        self.0.consumer.open(producer.into(), request.into(), count).await
    }

    /// Takes the next request, and waits while there is none. Consumers take turns, and each one's requests keep their
    /// order. It fails only with [`Closed`](crate::Error::Closed), or where [waiting would deadlock](Context::would_deadlock).
    pub fn accept(&self) -> Result<Request, Error> {
        self.0.port.block_on(self.accept_async())
    }

    /// Like [`accept`](Self::accept), on any executor. Cancelling it loses no request.
    pub async fn accept_async(&self) -> Result<Request, Error> {
        self.0.producer.accept().await
    }

    /// The statistics of its server, and then those of each client. Task 0 is the one that receives requests, and each
    /// other task is one stream.
    pub fn stats(&self) -> Vec<Stats> {
        let clients = self.0.consumer.clients().into_iter().chain(self.0.producer.clients());
        [self.0.port.server.stats()].into_iter().chain(clients.map(|client| client.stats())).collect()
    }

    /// Delivers what the senders have queued, and then closes the port, all within `timeout`. Streams that are still open
    /// in either direction are lost at once, and so are the requests that wait or come meanwhile.
    ///
    /// `Ok` means that each consumer holds all of its ended streams, or has cancelled them or gone. After a timeout the
    /// rest is discarded, and its consumers get [`Error::Lost`].
    pub fn close(&self, timeout: Duration) -> Result<(), Error> {
        let outcome = self.0.port.context.block_on(timeout, self.close_async());
        if let Err(crate::Error::TimedOut) = outcome {
            _ = self.0.failure.set(crate::Error::TimedOut.into());
            // It may have timed out behind an `accept`, before it had begun.
            self.0.begin_close().iter().for_each(AsyncClient::abort);
            _ = self.0.port.server.close(Duration::ZERO);
        }
        outcome?
    }

    /// Like [`close`](Self::close), on any executor and with no timeout: a stalled consumer keeps it waiting. If the
    /// future is dropped, delivery goes on, and a later call completes the close.
    pub async fn close_async(&self) -> Result<(), Error> {
        self.0.producer.stop_accepting().await;
        for client in self.0.begin_close() {
            let Err(failure) = client.close_async().await else { continue };
            if !matches!(failure.error(), crate::Error::Lost(LostReason::ServerClosed | LostReason::ServerGone)) {
                let consumer = failure.peer().and_then(Peer::address).map(|it| it.to_string()).unwrap_or_default();
                _ = self.0.failure.set(Error::towards(&consumer, failure.error()));
            }
        }
        self.0.producer.clients().iter().for_each(AsyncClient::abort);
        _ = self.0.port.server.close_async().await;
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Streams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}
