//! The side that accepts requests and writes streams.

use super::Error;
use super::header::{Header, REQUESTS};
use super::poll_lock::PollLock;
use super::port::{Listening, Port};
use crate::{
    AsyncClient, Batch, Bytes, Channel, ChannelId, Delivery, IConnection, LinkChange, LinkEvent, LostReason, Peer,
    TaskQueue,
};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

/// What a consumer has asked for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// The bytes that it passed to [`open`](super::Streams::open).
    pub payload: Bytes,
    /// Its session.
    pub peer: Peer,
    /// One for each of its receivers, in the same order.
    pub senders: Vec<Sender>,
}

pub(super) struct Producer {
    port: Arc<Port>,
    listening: Arc<Listening>,
    /// One caller at a time, or a header could be paired with another request's message. Dropping the queue tells each
    /// consumer which of its requests were never accepted.
    requests: PollLock<Option<TaskQueue>>,
    /// By the channel that brings their requests.
    consumers: Arc<Links>,
}

type Links = Mutex<BTreeMap<ChannelId, Link>>;

/// The way back to one consumer. It ends when the consumer's own session does, and the other way round.
struct Link {
    peer: Peer,
    address: SocketAddr,
    client: AsyncClient,
    /// That of the request whose message comes next.
    header: Option<Header>,
}

fn violation(rule: &str) -> crate::Error {
    LostReason::Violation(rule.into()).into()
}

/// What a consumer is told when the client that answers it is lost.
fn unanswerable(address: SocketAddr, reason: &LostReason) -> LostReason {
    LostReason::Other(format!("its answers cannot reach {address}: {reason}").into())
}

/// Stops answering consumers whose own sessions have ended, since they will read nothing more.
fn give_up_on(consumers: &Links, has_left: impl Fn(&Peer) -> bool, reason: &LostReason) {
    let clients: Vec<_> =
        consumers.lock().values().filter(|it| has_left(&it.peer)).map(|it| it.client.clone()).collect();
    clients.iter().for_each(|client| client.fail(reason));
}

impl Producer {
    pub fn new(port: Arc<Port>) -> Result<Self, crate::Error> {
        let requests = PollLock::new(Some(port.server.register_queue(REQUESTS)?));
        let consumers = Arc::<Links>::default();
        let links = consumers.clone();
        // `accept` would hear of it too, but nobody calls that during a close.
        port.server.also_on_event(move |event| {
            // This is how a consumer closes.
            if *event.change() == LinkChange::Lost(LostReason::Aborted) {
                give_up_on(&links, |peer| event.remote() == Some(peer), &LostReason::ServerClosed);
            }
        });
        Ok(Self { listening: Listening(port.clone()).into(), port, requests, consumers })
    }

    pub async fn accept(&self) -> Result<Request, Error> {
        let accepted = self.requests.until(|queue, context| {
            let Some(queue) = queue else { return Poll::Ready(Err(Error::CLOSED)) };
            loop {
                let delivery = ready!(queue.poll_recv(context)).map_err(|_| Error::CLOSED)?;
                self.port.check_open()?;
                match self.on_delivery(&delivery) {
                    Ok(Some(request)) => return Poll::Ready(Ok(request)),
                    Ok(None) => {}
                    Err(error) => self.dismiss(&delivery, error),
                }
            }
        });
        accepted.await
    }

    /// Refuses the requests that wait, and all later ones. A close may wait for a consumer that waits for those.
    pub async fn stop_accepting(&self) {
        let stopped = self.requests.until(|queue, context| {
            context.waker().wake_by_ref();
            Poll::Ready(queue.take())
        });
        stopped.await;
    }

    fn on_delivery(&self, delivery: &Delivery) -> Result<Option<Request>, crate::Error> {
        match delivery {
            Delivery::Marker(marker) => self.on_header(delivery, marker.payload()).map(|()| None),
            Delivery::Batch(batch) => self.on_message(batch).map(Some),
            Delivery::Lost(lost) => Err(lost.reason().clone().into()),
            _ => Err(violation("a request is a marker and a message")),
        }
    }

    fn on_header(&self, from: &Delivery, bytes: &[u8]) -> Result<(), crate::Error> {
        let header = Header::decode(bytes).ok_or_else(|| violation("a request's header is malformed"))?;
        let mut consumers = self.consumers.lock();
        if let Some(link) = consumers.get_mut(&from.channel()) {
            link.header = Some(header);
            return Ok(());
        }
        if consumers.values().any(|link| link.peer == *from.peer()) {
            return Err(violation("a session has two channels for requests"));
        }
        // Under the lock, so that `close` finds every client.
        self.port.check_open().map_err(|_| crate::Error::Closed)?;
        consumers.insert(from.channel(), self.dial(from.peer(), header)?);
        Ok(())
    }

    /// Only the port is the consumer's word, so that nobody can direct a producer at a third host.
    fn dial(&self, peer: &Peer, header: Header) -> Result<Link, crate::Error> {
        let mut address = peer.address().ok_or_else(|| violation("a consumer has no address"))?;
        address.set_port(header.port);
        // The consumer may be waiting for channels that never reached it. The end of its own session tells it.
        let (listening, session) = (self.listening.clone(), peer.clone());
        let hook = move |event: &LinkEvent| {
            if let LinkChange::Lost(reason) = event.change() {
                listening.0.server.end_session(&session, &unanswerable(address, reason));
            }
        };
        let config = self.port.config.answering_to(header.incarnation);
        let client = self.port.context.connect_async_with(address, config.map_link(|link| link.also_on_event(hook)))?;
        Ok(Link { peer: peer.clone(), address, client, header: Some(header) })
    }

    fn on_message(&self, batch: &Batch) -> Result<Request, crate::Error> {
        let mut consumers = self.consumers.lock();
        let link = consumers.get_mut(&batch.channel()).and_then(|it| Some((it.header.take()?, it.client.clone())));
        drop(consumers);
        let (Some((header, client)), Some(message), 1) = (link, batch.messages().next(), batch.len()) else {
            return Err(violation("a request is a marker and a message"));
        };
        let max_message_size = self.port.config.largest_sent().min(header.max_message_size as usize);
        let senders = header.tasks().map(|(source, target)| {
            let channel = client.try_channel(source, target)?;
            match channel.lost_reason() {
                Some(reason) if reason != LostReason::QueueDropped => Err(crate::Error::Lost(reason)),
                _ => Ok(Sender { channel, max_message_size, peer: batch.peer().clone(), port: self.port.clone() }),
            }
        });
        let senders = senders.collect::<Result<_, _>>()?;
        Ok(Request { payload: message.into_payload(), peer: batch.peer().clone(), senders })
    }

    /// Ends both sessions with a consumer that has gone, or that cannot be answered.
    fn dismiss(&self, from: &Delivery, error: crate::Error) {
        let reason = match error {
            crate::Error::Lost(reason) => reason,
            // The client still has to deliver what is finished, and the server's close will tell the consumer.
            crate::Error::Closed => return,
            other => LostReason::Other(format!("it cannot answer: {other}").into()),
        };
        let link = self.consumers.lock().remove(&from.channel());
        // The client's hook may have yet to run.
        let loss = link.as_ref().and_then(|link| Some(unanswerable(link.address, &link.client.lost_reason()?)));
        self.port.server.end_session(from.peer(), loss.as_ref().unwrap_or(&reason));
        if let Some(Link { client, .. }) = link {
            // The senders get the reason, and the context's `shutdown` has nothing to report.
            client.fail(&reason);
            client.abort();
        }
    }

    /// For those that had left before their requests were accepted.
    pub fn give_up_on_departed(&self) {
        let live = self.port.server.stats().peers;
        give_up_on(&self.consumers, |peer| live.iter().all(|it| it.peer != *peer), &LostReason::ServerClosed);
    }

    pub fn clients(&self) -> Vec<AsyncClient> {
        self.consumers.lock().values().map(|link| link.client.clone()).collect()
    }
}

/// The producer's end of a stream.
///
/// End it with [`finish`](Self::finish) or [`fail`](Self::fail). If it is only dropped, the consumer gets its messages
/// and then [`Error::Lost`]. Every call fails with [`Error::Cancelled`] once the consumer has dropped its end.
pub struct Sender {
    channel: Channel,
    max_message_size: usize,
    peer: Peer,
    port: Arc<Port>,
}

fn explain(port: &Port, peer: &Peer, error: &crate::Error) -> Error {
    match error {
        crate::Error::Lost(LostReason::QueueDropped) => Error::Cancelled,
        other => port.explain(peer, other),
    }
}

impl Sender {
    /// Queues a copy of `payload`, and waits while the consumer is behind. A message that is too large is refused, and
    /// the stream stays usable.
    pub fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        self.channel.send(payload).map_err(|error| self.explain(error.error()))
    }

    /// Like [`send`](Self::send), on any executor. Dropping the future sends nothing.
    pub async fn send_async(&mut self, payload: &[u8]) -> Result<(), Error> {
        self.channel.send_async(payload).await.map_err(|error| self.explain(error.error()))
    }

    /// Queues one message that consists of `parts`, without copying large ones. See [`Channel::send_parts`].
    pub fn send_parts(&mut self, parts: &[Bytes]) -> Result<(), Error> {
        self.channel.send_parts(parts).map_err(|error| self.explain(error.error()))
    }

    /// Like [`send_parts`](Self::send_parts), on any executor. Dropping the future sends nothing.
    pub async fn send_parts_async(&mut self, parts: &[Bytes]) -> Result<(), Error> {
        self.channel.send_parts_async(parts).await.map_err(|error| self.explain(error.error()))
    }

    /// Ends the stream cleanly, behind its messages. It does not wait.
    pub fn finish(self) -> Result<(), Error> {
        self.channel.finish().map_err(|error| explain(&self.port, &self.peer, &error))
    }

    /// Ends the stream with an error, which the consumer gets as [`Error::Failed`] behind the messages. It waits for room
    /// as a message does, and has the same size limit.
    pub fn fail(self, error: &[u8]) -> Result<(), Error> {
        self.port.clone().block_on(self.fail_async(error))
    }

    /// Like [`fail`](Self::fail), on any executor. Dropping the future drops the sender.
    pub async fn fail_async(mut self, error: &[u8]) -> Result<(), Error> {
        self.channel.send_marker_async(&[]).await.map_err(|error| self.explain(error.error()))?;
        self.send_async(error).await?;
        // The consumer may have read the error already, and let the stream go.
        _ = self.finish();
        Ok(())
    }

    /// Waits up to `timeout` for the consumer to go, and then fails with [`Error::Cancelled`] or [`Error::Lost`]. This is
    /// how a producer with nothing to send learns that it can stop.
    pub fn wait_closed(&self, timeout: Duration) -> Result<(), Error> {
        self.channel.wait_closed(timeout).map_err(|error| self.explain(&error))
    }

    /// Like [`wait_closed`](Self::wait_closed), on any executor and with no timeout.
    ///
    /// The future does not borrow the sender, so it can wait beside the work. If the stream is ended meanwhile, it is
    /// `Ok` once the consumer's process holds all of it, unless the consumer drops its end first.
    pub fn wait_closed_async(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (closed, port, peer) = (self.channel.wait_closed_async(), self.port.clone(), self.peer.clone());
        async move { closed.await.map_err(|error| explain(&port, &peer, &error)) }
    }

    /// The largest message that the stream carries: the lower of the two sides' [limits](crate::LinkConfig::max_message_size).
    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// How many bytes are queued and have yet to leave, for an engine that accounts for its memory.
    pub fn queued_bytes(&self) -> u64 {
        self.channel.queued_bytes()
    }

    fn explain(&self, error: &crate::Error) -> Error {
        explain(&self.port, &self.peer, error)
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("consumer", &self.peer).finish_non_exhaustive()
    }
}
