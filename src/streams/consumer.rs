//! The side that opens streams and reads them.

use super::Error;
use super::header::{Header, MOST_STREAMS, REQUESTS};
use super::poll_lock::PollLock;
use super::port::Port;
use crate::api::ChannelKey;
use crate::{Address, AsyncClient, Bytes, Channel, Delivery, LostReason, Messages, TaskId, TaskQueue};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::{self, Poll, ready};

pub(super) struct Consumer {
    port: Arc<Port>,
    producers: Mutex<HashMap<Address, Arc<Link>>>,
    next_stream: AtomicU64,
    /// Makes each request's source a number that only its producer is told.
    secret: RandomState,
    open_streams: AtomicUsize,
}

/// The session with one producer. The streams that were asked for in it end with it.
struct Link {
    address: Address,
    client: AsyncClient,
    requests: PollLock<Requests>,
    channel: ChannelKey,
}

struct Requests {
    channel: Channel,
    /// Whether the producer has taken the channel. From then on it can be lost only with the session, or to a close.
    is_admitted: bool,
    /// The first stream of the last header.
    announced: Option<u64>,
    /// How many markers and messages the channel has carried.
    position: u64,
}

impl Requests {
    /// Returns the request's position.
    fn poll_send(
        &mut self,
        context: &mut task::Context<'_>,
        header: &Header,
        request: &Bytes,
    ) -> Poll<Result<u64, crate::Error>> {
        if !self.is_admitted {
            if self.announced.is_none() {
                ready!(self.poll_announce(context, header))?;
            }
            ready!(self.channel.poll_confirmed(context)).map_err(|error| error.error().clone())?;
            self.is_admitted = true;
        }
        if self.announced != Some(header.first) {
            ready!(self.poll_announce(context, header))?;
        }
        ready!(self.channel.poll_send_bytes(context, request)).map_err(|error| error.error().clone())?;
        self.position += 1;
        Poll::Ready(Ok(self.position))
    }

    fn poll_announce(&mut self, context: &mut task::Context<'_>, header: &Header) -> Poll<Result<(), crate::Error>> {
        ready!(self.channel.poll_send_marker(context, &header.encode())).map_err(|error| error.error().clone())?;
        (self.announced, self.position) = (Some(header.first), self.position + 1);
        Poll::Ready(Ok(()))
    }
}

impl Consumer {
    pub fn new(port: Arc<Port>) -> Arc<Self> {
        let (producers, secret, open_streams) = Default::default();
        Arc::new(Self { port, producers, next_stream: 1.into(), secret, open_streams })
    }

    pub async fn open(self: &Arc<Self>, to: Address, request: Bytes, count: usize) -> Result<Vec<Receiver>, Error> {
        if !(1..=MOST_STREAMS).contains(&count) {
            let problem = format!("a request has from 1 to {MOST_STREAMS} streams, and not {count}");
            return Err(crate::Error::invalid_setting("count", problem).into());
        }
        let link = self.link_to(to)?;
        let (header, mut streams) = self.register(&link, count)?;
        let sent = link.requests.until(|requests, context| requests.poll_send(context, &header, &request)).await;
        let position = sent.map_err(|error| {
            // A producer that is closing still delivers the streams that have ended.
            if let crate::Error::Lost(reason) = &error
                && *reason != LostReason::QueueDropped
            {
                link.client.fail(reason);
            }
            self.explain(&link, error)
        })?;
        streams.iter_mut().for_each(|stream| stream.position = position);
        Ok(streams.into_iter().map(|stream| Receiver { port: self.port.clone(), state: State::Open(stream) }).collect())
    }

    fn explain(&self, link: &Link, error: crate::Error) -> Error {
        match error {
            crate::Error::Lost(LostReason::QueueDropped) => self.explain(link, LostReason::ServerClosed.into()),
            other => self.port.explain(&link.address, &other),
        }
    }

    fn link_to(&self, address: Address) -> Result<Arc<Link>, Error> {
        // Before the lock, so that they are dropped after it.
        let mut lost = Vec::new();
        let mut producers = self.producers.lock();
        self.port.check_open()?;
        if let Some(link) = producers.get(&address).filter(|link| link.client.lost_reason().is_none()) {
            return Ok(link.clone());
        }
        lost.extend(producers.extract_if(|_, link| link.client.lost_reason().is_some()));
        let config = self.port.config.asking_from(self.port.server.local_addr().ip());
        let client = self.port.context.connect_async_with(address.clone(), config)?;
        let channel = client.try_channel(REQUESTS, REQUESTS).map_err(|error| Error::towards(&address, &error))?;
        let key = channel.key();
        let requests = PollLock::new(Requests { channel, is_admitted: false, announced: None, position: 0 });
        let link = Arc::new(Link { address: address.clone(), client, requests, channel: key });
        lost.extend(producers.insert(address.clone(), link.clone()).map(|link| (address, link)));
        Ok(link)
    }

    /// Makes the queues before the producer hears of them, so that a missing queue always means a cancelled stream.
    fn register(self: &Arc<Self>, link: &Arc<Link>, count: usize) -> Result<(Header, Vec<Stream>), crate::Error> {
        loop {
            let number = self.next_stream.fetch_add(count as u64, Relaxed);
            let header = self.port.header(self.secret.hash_one(number) << 32 | u64::from(number as u32), count as u16);
            let streams = header.tasks().map(|(source, target)| {
                let queue = self.port.server.register_queue_with(target, self.port.config.queue.clone())?;
                let is_within_limit = self.open_streams.fetch_add(1, Relaxed) < self.port.config.most_streams();
                let (link, consumer) = (link.clone(), self.clone());
                let stream = Stream { queue, source, position: 0, rest: None, is_failing: false, link, consumer };
                is_within_limit.then_some(stream).ok_or(crate::Error::Lost(LostReason::ChannelLimit))
            });
            match streams.collect() {
                // The targets have wrapped around, and met a stream that is still open.
                Err(crate::Error::AlreadyRegistered(_)) => {}
                streams => return Ok((header, streams?)),
            }
        }
    }

    pub fn clients(&self) -> Vec<AsyncClient> {
        self.producers.lock().values().map(|link| link.client.clone()).collect()
    }
}

/// Each stream reports its own loss, so the context's `shutdown` need not.
impl Drop for Link {
    fn drop(&mut self) {
        self.client.abort();
    }
}

/// The consumer's end of a stream. Dropping it cancels the stream.
pub struct Receiver {
    port: Arc<Port>,
    state: State,
}

enum State {
    Open(Stream),
    Ended(Result<(), Error>),
}

struct Stream {
    queue: TaskQueue,
    source: TaskId,
    /// That of its request, once it is sent.
    position: u64,
    /// What is left of the last batch.
    rest: Option<Messages>,
    /// Whether the next message is the producer's error.
    is_failing: bool,
    link: Arc<Link>,
    consumer: Arc<Consumer>,
}

impl Receiver {
    /// Takes the next message, and waits while there is none. `None` is the stream's clean end.
    ///
    /// Once the stream has ended or failed, its buffers are free, and every later call gives the same answer.
    pub fn recv(&mut self) -> Result<Option<Bytes>, Error> {
        self.port.clone().block_on(self.recv_async())
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it takes nothing from the stream.
    pub async fn recv_async(&mut self) -> Result<Option<Bytes>, Error> {
        let ending = match &mut self.state {
            State::Ended(ending) => ending.clone(),
            State::Open(stream) => match stream.next().await {
                Ok(Some(message)) => return Ok(Some(message)),
                ending => ending.map(drop),
            },
        };
        self.state = State::Ended(ending.clone());
        ending.map(|()| None)
    }

    /// How many bytes have arrived and wait to be taken, for an engine that accounts for its memory.
    pub fn queued_bytes(&self) -> u64 {
        match &self.state {
            State::Open(stream) => stream.queue.queued_bytes(),
            State::Ended(_) => 0,
        }
    }
}

impl Stream {
    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            if let Some(message) = self.rest.as_mut().and_then(Iterator::next) {
                let payload = message.into_payload();
                return if self.is_failing { Err(Error::Failed(payload)) } else { Ok(Some(payload)) };
            }
            self.rest = None;
            let delivery = self.next_delivery().await;
            let lost = |error| self.consumer.explain(&self.link, error);
            match delivery.map_err(lost)? {
                // A stranger's, or the answer to a request from 2^32 streams ago.
                delivery if delivery.source() != self.source => {}
                Delivery::Batch(batch) => self.rest = Some(batch.messages()),
                Delivery::Marker(_) if !self.is_failing => self.is_failing = true,
                Delivery::End(_) if !self.is_failing => return Ok(None),
                Delivery::Lost(it) => return Err(lost(it.reason().clone().into())),
                _ => return Err(lost(LostReason::Violation("a stream carried what no sender sends".into()).into())),
            }
        }
    }

    /// A producer that dies or closes before it has answered leaves nothing in the queue, so this watches the request too.
    async fn next_delivery(&self) -> Result<Delivery, crate::Error> {
        let mut delivery = pin!(self.queue.recv_async());
        let mut closed = pin!(self.link.client.wait_closed_before(&self.link.channel, self.position));
        poll_fn(|context| match delivery.as_mut().poll(context) {
            Poll::Ready(delivery) => Poll::Ready(delivery.map_err(|_| crate::Error::Closed)),
            // A producer delivers before it closes, and may have done both since the look at the queue.
            Poll::Pending => closed
                .as_mut()
                .poll(context)
                .map(|closed| self.queue.try_recv().map_err(|_| closed.err().unwrap_or(crate::Error::Closed))),
        })
        .await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.consumer.open_streams.fetch_sub(1, Relaxed);
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Receiver");
        match &self.state {
            State::Open(stream) => f.field("producer", &stream.link.address),
            State::Ended(ending) => f.field("ending", ending),
        };
        f.finish_non_exhaustive()
    }
}
