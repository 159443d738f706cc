//! Who writes to the channel from one task to another: a `Channel`, or whoever calls `send` on the client.

use super::{Followup, Outbox, Payload, Writer};
use crate::error::Error;
use crate::id::{IdMap, TaskId};
use crate::message::TaskMessage;
use crate::proto::send::Mark;
use crate::sync::Mutex;
use crate::wake::Wait;
use crate::wire::Ending;
use std::sync::Arc;
use std::task::{Poll, ready};

/// Tasks that share a client seldom share a lock.
const SHARDS: usize = 16;

pub(crate) struct Pairs {
    pub outbox: Arc<Outbox>,
    shards: [Shard; SHARDS],
}

/// A writer is for one thread at a time, so a shared one needs a lock. The client's would be too busy.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<IdMap<(TaskId, TaskId), Pair>>);

enum Pair {
    Shared(Writer),
    Leased,
}

impl Pairs {
    pub fn new(outbox: Arc<Outbox>) -> Self {
        Self { outbox, shards: Default::default() }
    }

    #[inline]
    fn shard(&self, source: TaskId) -> &Mutex<IdMap<(TaskId, TaskId), Pair>> {
        &self.shards[source.0 as usize % SHARDS].0
    }

    /// Takes the pair's writer until [`end_lease`](Self::end_lease). What `push` queued before keeps its place.
    pub fn lease(&self, source: TaskId, target: TaskId, wait: Wait<'_>) -> Poll<Result<Writer, Error>> {
        let mut then = Followup::default();
        let mut pairs = self.shard(source).lock();
        let leased = match pairs.insert((source, target), Pair::Leased) {
            Some(Pair::Leased) => return Poll::Ready(Err(Error::Leased { from: source, to: target })),
            Some(Pair::Shared(writer)) if writer.lease(&mut then) => Poll::Ready(Ok(writer)),
            _ => Writer::open(&self.outbox, source, target, true, wait, &mut then),
        };
        if !matches!(leased, Poll::Ready(Ok(_))) {
            pairs.remove(&(source, target));
        }
        leased
    }

    pub fn end_lease(&self, writer: &Writer, ending: Ending) -> Result<(), Error> {
        // The end comes first, so that the pair's next channel is also the later one on the wire.
        let outcome = self.outbox.with(|sender, call| sender.end_lease(&writer.name, ending, call));
        self.shard(writer.source).lock().remove(&(writer.source, writer.target));
        outcome
    }

    /// Appends `message` to its channel's open chunk if it can. Otherwise nothing has happened.
    #[inline]
    pub fn append(&self, message: &TaskMessage) -> bool {
        let append = |writer: &mut Writer, then: &mut Followup| writer.append_locked(message.payload(), then);
        !message.is_control() && self.with_open_writer(message, append) == Some(true)
    }

    /// Queues `message`, or changes nothing and has `wait` woken. If `confirm` is given, adds the message to it.
    pub fn push(
        &self,
        message: &TaskMessage,
        mut confirm: Option<&mut Vec<Mark>>,
        wait: Wait<'_>,
    ) -> Poll<Result<(), Error>> {
        if message.is_control() {
            self.check_control(message)?;
            return self.outbox.with(|sender, _| {
                ready!(sender.push_control(message, wait))?;
                confirm.into_iter().for_each(|marks| marks.push(sender.mark_control_message()));
                Poll::Ready(Ok(()))
            });
        }
        self.with_writer(message, wait, |writer, then| {
            ready!(writer.push(Payload::Shared(message.shared_payload()), wait, then))?;
            confirm
                .iter_mut()
                .for_each(|marks| marks.push(self.outbox.call(then, |it, call| it.mark(&writer.name, call))));
            Poll::Ready(Ok(()))
        })
    }

    /// Queues `message`. If there is no room it does so all the same, and returns what to wait for before the next.
    pub fn overdraw(&self, message: &TaskMessage) -> Result<Option<Mark>, Error> {
        let queued = match self.push(message, None, Wait::Never) {
            Poll::Ready(pushed) => return pushed.map(|()| None),
            Poll::Pending if message.is_control() => {
                Poll::Ready(self.outbox.with(|it, _| it.overdraw_control(message)))
            }
            Poll::Pending => self.with_writer(message, Wait::Never, |writer, then| {
                Poll::Ready(
                    self.outbox.call(then, |it, call| it.overdraw(&writer.name, message.shared_payload(), call)),
                )
            }),
        };
        let Poll::Ready(queued) = queued else { return Err(Error::Full) };
        queued.map(Some)
    }

    /// Undoes what a pending [`push`](Self::push) of `message` has left behind.
    pub fn withdraw(&self, message: &TaskMessage) {
        if !message.is_control() {
            self.with_open_writer(message, |writer, then| writer.withdraw(message.payload().len(), then));
        }
    }

    fn check_control(&self, message: &TaskMessage) -> Result<(), Error> {
        self.outbox.protocol.check_target(message.target())?;
        self.outbox.protocol.check_payload_len(message.payload().len())
    }

    /// Opens the message's channel if there is none, or if the server has retired it.
    fn with_writer<T>(
        &self,
        message: &TaskMessage,
        wait: Wait<'_>,
        mut act: impl FnMut(&mut Writer, &mut Followup) -> Poll<Result<T, Error>>,
    ) -> Poll<Result<T, Error>> {
        let (source, target, mut then) = (message.source(), message.target(), Followup::default());
        let mut pairs = self.shard(source).lock();
        loop {
            let Some(pair) = pairs.get_mut(&(source, target)) else {
                let writer = ready!(Writer::open(&self.outbox, source, target, false, wait, &mut then))?;
                self.prune(&mut pairs);
                pairs.insert((source, target), Pair::Shared(writer));
                continue;
            };
            let Pair::Shared(writer) = pair else {
                return Poll::Ready(Err(Error::Leased { from: source, to: target }));
            };
            let outcome = act(writer, &mut then);
            if let Poll::Ready(Err(Error::Lost(_) | Error::Closed)) = outcome {
                // After a loss the caller knows, so its next message may try a new channel.
                pairs.remove(&(source, target));
            }
            // If it is the client that has closed, the next opening says so.
            if !matches!(outcome, Poll::Ready(Err(Error::Closed))) {
                return outcome;
            }
        }
    }

    /// Forgets the pairs whose channels are over. Doing so only when the table would grow keeps the cost constant.
    fn prune(&self, pairs: &mut IdMap<(TaskId, TaskId), Pair>) {
        if pairs.len() == pairs.capacity() {
            self.outbox.look(|sender| {
                pairs.retain(|_, pair| !matches!(pair, Pair::Shared(writer) if !sender.is_accepting(&writer.name)));
            });
            pairs.reserve(pairs.len());
        }
    }

    #[inline]
    fn with_open_writer<T>(
        &self,
        message: &TaskMessage,
        act: impl FnOnce(&mut Writer, &mut Followup) -> T,
    ) -> Option<T> {
        let mut then = Followup::default();
        let mut pairs = self.shard(message.source()).lock();
        let Pair::Shared(writer) = pairs.get_mut(&(message.source(), message.target()))? else { return None };
        Some(act(writer, &mut then))
    }
}
