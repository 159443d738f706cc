//! The channel from one task to another, through any number of sessions. Nothing here waits.

use super::bundle::{AnyBundle, DONE, NOT_DONE, Signal};
use super::cell::TaskCell;
use super::links::{Link, Routes, Session};
use super::packet::PacketWriter;
use super::stop::Waiter;
use super::worker_state::WorkerState;
use crate::harness::model::error::Stopped;
use crate::{Channel, Error, TaskId};
use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::pin::pin;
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

    /// Waits until the other workers hold all that was sent on `remotes`, which have ended.
    ///
    /// Ending a channel does not wait, so the channel can still be lost, and its target would then wait for ever. This
    /// also waits for other tasks' tuples, so it comes after the thread's last end: then no task waits for it.
    pub fn confirm<'a>(&self, remotes: impl Iterator<Item = &'a Remote>) -> Result<(), Stopped> {
        // With checkpoints the last barrier has proved each channel, and a flush would wait for earlier attempts too.
        let remotes = remotes.filter(|remote| !remote.is_bound_to_session);
        let sessions: BTreeMap<_, _> =
            remotes.map(|it| (self.state.placement.worker_of(it.target), &it.session)).collect();
        for (worker, session) in sessions {
            let mut flush = pin!(session.client.flush_async());
            if let Err(failure) = self.waiter.until(|waker| flush.as_mut().poll(&mut Context::from_waker(waker)))?
                && !session.is_ended_by(failure.error())
            {
                let cause = format!("worker {worker} has not taken all tuples: {}", failure.error());
                return Err(self.state.fail(&self.cell, cause));
            }
        }
        self.state.stop.check()
    }
}

enum Item<'a> {
    Packet(Cow<'a, [u8]>),
    Signal(Signal),
}

pub struct Remote {
    pub target: TaskId,
    queue: TaskId,
    link: Arc<Link>,
    session: Session,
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

enum Stage {
    Unopened,
    Unanswered(Channel),
    Open(Channel),
    Lost,
    Ended,
}

impl Remote {
    /// `None` if tuples for `target` do not go through the transport.
    pub fn new(state: &WorkerState, routes: &Routes, target: TaskId) -> Option<Self> {
        let (plan, link) = (&state.plan, routes.links.get(&state.placement.worker_of(target))?);
        Some(Self {
            target,
            queue: routes.queue_of(target),
            link: link.clone(),
            session: link.session(),
            is_bound_to_session: plan.checkpoints.is_some(),
            awaits_answer: plan.checkpoints.is_some() || plan.config.target_delay.is_some() && plan.is_bolt(target),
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
        matches!(self.stage, Stage::Ended)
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
        if let (true, Stage::Open(channel)) = (std::mem::take(&mut self.has_unwritten), &mut self.stage) {
            channel.write_now();
        }
    }

    /// Tries each new session until one takes the item.
    fn poll_item(&mut self, item: &Item, sender: &Sender) -> Poll<Result<(), Stopped>> {
        loop {
            if !self.is_bound_to_session && self.link.has_replaced(&self.session) {
                (self.stage, self.session) = (Stage::Unopened, self.link.session());
            }
            match ready!(self.poll_in_session(item, sender)) {
                Ok(()) if self.has_ended() && !self.hand_end_to_link(sender) => {}
                Ok(()) => return Poll::Ready(Ok(())),
                Err(error) if self.session.is_ended_by(&error) => self.stage = Stage::Lost,
                Err(error) => return Poll::Ready(Err(self.fail(sender, "send", &error))),
            }
            if self.is_bound_to_session {
                return Poll::Pending;
            }
            ready!(self.link.poll_replaced(&self.session, sender.waiter.waker()));
        }
    }

    fn hand_end_to_link(&self, sender: &Sender) -> bool {
        self.is_bound_to_session || self.link.repeat_end(&self.session, sender.cell.name.id(), self.queue)
    }

    fn poll_in_session(&mut self, item: &Item, sender: &Sender) -> Poll<Result<(), Error>> {
        let context = &mut Context::from_waker(sender.waiter.waker());
        let channel = ready!(self.poll_open(sender.cell.name.id(), context))?;
        let sent = match *item {
            Item::Packet(ref packet) => channel.poll_send(context, packet),
            Item::Signal(Signal::Progress(time)) => Poll::Ready(channel.send_progress(time)),
            Item::Signal(Signal::Barrier(barrier)) => channel.poll_send_marker(context, &barrier.encode()),
            Item::Signal(Signal::Done) => channel.poll_send_marker(context, DONE),
            Item::Signal(Signal::NotDone) => channel.poll_send_marker(context, NOT_DONE),
            Item::Signal(Signal::End) => {
                return Poll::Ready(std::mem::replace(&mut self.stage, Stage::Ended).into_channel()?.finish());
            }
        };
        self.has_unwritten = true;
        sent.map_err(|error| error.error().clone())
    }

    fn poll_open(&mut self, source: TaskId, context: &mut Context) -> Poll<Result<&mut Channel, Error>> {
        if let Stage::Unopened = self.stage {
            self.stage = Stage::Unanswered(self.session.open(source, self.queue)?);
        }
        if let Stage::Unanswered(channel) = &mut self.stage {
            if self.awaits_answer {
                ready!(channel.poll_confirmed(context)).map_err(|error| error.error().clone())?;
            }
            self.stage = Stage::Open(std::mem::replace(&mut self.stage, Stage::Lost).into_channel()?);
        }
        Poll::Ready(if let Stage::Open(channel) = &mut self.stage { Ok(channel) } else { Err(GONE) })
    }

    fn fail(&self, sender: &Sender, verb: &str, cause: &dyn Display) -> Stopped {
        let target = sender.state.plan.name_of(self.target);
        sender.state.fail(&sender.cell, format!("cannot {verb} a tuple for {target}: {cause}"))
    }
}

/// What a remote without a channel fails with. It counts as the end of the session, which is then awaited.
const GONE: Error = Error::Lost(crate::LostReason::QueueDropped);

impl Stage {
    fn into_channel(self) -> Result<Channel, Error> {
        if let Self::Unanswered(channel) | Self::Open(channel) = self { Ok(channel) } else { Err(GONE) }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // After a rollback the queue may never be registered, and what is left for it would be kept for good.
        if self.is_bound_to_session {
            _ = std::mem::replace(&mut self.stage, Stage::Lost).into_channel().map(Channel::abort);
        }
    }
}
