//! The channel from one task to another, through any number of sessions. Nothing here waits.

use super::bundle::{AnyBundle, DONE, NOT_DONE, Signal};
use super::cell::TaskCell;
use super::links::{Link, Routes};
use super::packet::PacketWriter;
use super::stop::Waiter;
use super::worker_state::WorkerState;
use crate::harness::model::error::Stopped;
use crate::{AsyncClient, Channel, Error, IConnection, LostReason, TaskId};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// One thread that sends for a task.
pub struct Sender {
    pub state: Arc<WorkerState>,
    pub cell: Arc<TaskCell>,
    pub waiter: Waiter,
    /// The time that it has spent on encoding bundles, for its owner to take.
    pub encoding_time: Duration,
}

impl Sender {
    pub fn new(state: &Arc<WorkerState>, cell: &Arc<TaskCell>, waiter: Waiter) -> Self {
        Self { state: state.clone(), cell: cell.clone(), waiter, encoding_time: Duration::ZERO }
    }
}

enum Item<'a> {
    Packet(Cow<'a, [u8]>),
    Signal(Signal),
}

pub struct Remote {
    target: TaskId,
    queue: TaskId,
    link: Link,
    client: AsyncClient,
    channel: Option<Channel>,
    /// With checkpoints nothing may follow a gap, so after a loss it waits for the rollback.
    is_bound_to_session: bool,
    /// A target delay binds a channel only once the server has answered on it. And a refusal has to be noticed before
    /// a barrier is sent, since nothing may follow that until the checkpoint is complete.
    awaits_answer: bool,
    stage: Stage,
    unsent: VecDeque<Item<'static>>,
    /// Whether the transport may be gathering a packet.
    has_unwritten: bool,
    packet: PacketWriter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Unopened,
    Unanswered,
    Open,
    Lost,
    Ended,
}

impl Remote {
    /// `None` if tuples for `target` do not go through the transport.
    pub fn new(state: &WorkerState, routes: &Routes, target: TaskId) -> Option<Self> {
        let (plan, link) = (&state.plan, routes.links.get(&state.placement.worker_of(target))?);
        if state.placement.is_local(target) && !plan.is_aligned(target) {
            return None;
        }
        Some(Self {
            target,
            queue: routes.queue_of(target),
            link: link.clone(),
            client: link.client(),
            channel: None,
            is_bound_to_session: plan.checkpoints.is_some(),
            awaits_answer: plan.config.target_delay.is_some() && plan.is_bolt(target),
            stage: Stage::Unopened,
            unsent: VecDeque::new(),
            has_unwritten: false,
            packet: PacketWriter::default(),
        })
    }

    pub fn send_packet(&mut self, packet: &[u8], sender: &Sender) -> Result<(), Stopped> {
        if !self.unsent.is_empty() || self.poll_item(&Item::Packet(packet.into()), sender)?.is_pending() {
            self.unsent.push_back(Item::Packet(packet.to_vec().into()));
        }
        Ok(())
    }

    pub fn send_bundle(&mut self, mut bundle: Box<dyn AnyBundle>, sender: &mut Sender) -> Result<(), Stopped> {
        let mut packet = std::mem::take(&mut self.packet);
        while bundle.len() > 0 {
            let start = Instant::now();
            bundle.pack(&mut packet).map_err(|cause| self.fail(sender, "encode", &cause))?;
            sender.encoding_time += start.elapsed();
            packet.finish(bundle.stream(), |packet| self.send_packet(packet, sender))?;
        }
        self.packet = packet;
        Ok(())
    }

    pub fn send_signal(&mut self, signal: Signal, sender: &Sender) -> Result<(), Stopped> {
        self.unsent.push_back(Item::Signal(signal));
        self.poll_unsent(sender).map(drop)
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.iter().map(|item| if let Item::Packet(packet) = item { packet.len() } else { 0 }).sum()
    }

    pub fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }

    /// Sends what had no room. If some is left, the sender's thread is woken when there may be.
    pub fn poll_unsent(&mut self, sender: &Sender) -> Result<Poll<()>, Stopped> {
        while let Some(item) = self.unsent.pop_front() {
            if self.poll_item(&item, sender)?.is_pending() {
                self.unsent.push_front(item);
                return Ok(Poll::Pending);
            }
        }
        Ok(Poll::Ready(()))
    }

    /// Keeps the last packets from waiting for the transport's `gather` time.
    pub fn write_now(&mut self) {
        if let (true, Some(channel)) = (std::mem::take(&mut self.has_unwritten), &mut self.channel) {
            channel.write_now();
        }
    }

    /// After a loss it waits for the next session, for which the supervisor wakes every thread, or for the end.
    fn poll_item(&mut self, item: &Item, sender: &Sender) -> Poll<Result<(), Stopped>> {
        loop {
            if self.stage == Stage::Lost {
                let next = self.link.live_client().filter(|_| !self.is_bound_to_session);
                let Some(client) = next else { return Poll::Pending };
                (self.stage, self.client, self.channel) = (Stage::Unopened, client, None);
            }
            match ready!(self.poll_in_session(item, sender)) {
                Ok(()) => return Poll::Ready(Ok(())),
                // A worker drops a queue only when it ends or rolls back.
                Err(Error::Lost(LostReason::QueueDropped)) => {
                    self.stage = Stage::Lost;
                    return Poll::Pending;
                }
                Err(_) if self.client.is_closed() => self.stage = Stage::Lost,
                Err(error) => return Poll::Ready(Err(self.fail(sender, "send", &error))),
            }
        }
    }

    fn poll_in_session(&mut self, item: &Item, sender: &Sender) -> Poll<Result<(), Error>> {
        let context = &mut Context::from_waker(sender.waiter.waker());
        let channel = match &mut self.channel {
            Some(channel) => channel,
            none => none.insert(self.client.channel(sender.cell.name.id(), self.queue)?),
        };
        if self.stage == Stage::Unopened {
            ready!(channel.poll_send_marker(context, NOT_DONE)).map_err(|error| error.error().clone())?;
            self.stage = if self.awaits_answer { Stage::Unanswered } else { Stage::Open };
        }
        // Nobody would hear of a refusal that came after the end, and the target would wait for ever.
        if self.stage == Stage::Unanswered || matches!(item, Item::Signal(Signal::End)) {
            ready!(channel.poll_confirmed(context)).map_err(|error| error.error().clone())?;
            self.stage = Stage::Open;
        }
        let sent = match *item {
            Item::Packet(ref packet) => channel.poll_send(context, packet),
            Item::Signal(Signal::Progress(time)) => Poll::Ready(channel.send_progress(time)),
            Item::Signal(Signal::Barrier(barrier)) => channel.poll_send_marker(context, &barrier.encode()),
            Item::Signal(Signal::Done) => channel.poll_send_marker(context, DONE),
            Item::Signal(Signal::NotDone) => channel.poll_send_marker(context, NOT_DONE),
            Item::Signal(Signal::End) => {
                self.stage = Stage::Ended;
                return Poll::Ready(self.channel.take().map_or(Ok(()), Channel::finish));
            }
        };
        self.has_unwritten = true;
        sent.map_err(|error| error.error().clone())
    }

    fn fail(&self, sender: &Sender, verb: &str, cause: &dyn Display) -> Stopped {
        let target = sender.state.plan.name_of(self.target);
        sender.state.fail(&sender.cell, format!("cannot {verb} a tuple for {target}: {cause}"))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // After a rollback the queue may never be registered, and what is left for it would be kept for good.
        _ = self.channel.take().map(Channel::abort);
    }
}
