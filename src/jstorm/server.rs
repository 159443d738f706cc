//! One connection to a server, and after its end, the wait for queues that its data still lacks.

use super::intake::Intake;
use super::pauses::Pauses;
use super::receiver::{Payload, Received, Receiver};
use crate::clock::Absence;
use crate::endpoint::{Endpoint, Stream, Turn, Wakers, repeat};
use crate::event::LinkChange;
use crate::id::TaskId;
use crate::proto::recv::SessionId;
use crate::proto::session::Want;
use crate::reason::LostReason;
use crate::shared::{ConnectionPermit, Inbox, Incident, Membership};
use crate::stats::SessionLabel;
use crate::wake::Wakes;
use crate::wire::{messages, read_some};
use bytes::Bytes;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

/// A connection that is not being read is woken when one of its own channels drains. It finds the room that others
/// have made, in the budget or the control queue, by looking this often.
const RETRY: Duration = Duration::from_millis(20);

pub(crate) struct Server {
    stage: Stage,
    intake: Intake,
    peer: Option<SocketAddr>,
    waker: Waker,
    membership: Membership,
}

enum Stage {
    Connected(Box<Connection>),
    /// The connection has ended, and some of its data waits for a queue.
    Lingering(LostReason),
    Over,
}

struct Connection {
    receiver: Receiver,
    /// `None` once a write has failed. What the client sent before it went away can still be read.
    pauses: Option<Pauses>,
    /// Set while there is no room to read.
    retry_at: Option<Instant>,
    last_heard: Instant,
    _permit: ConnectionPermit,
}

/// Consecutive messages for one task, in the form in which its queue keeps them.
struct Run {
    task: TaskId,
    bytes: Vec<u8>,
}

impl Run {
    #[inline]
    fn push(&mut self, payload: &[u8]) {
        let mut prefix = [0; messages::MAX_PREFIX_LEN];
        let spare = messages::put_prefix(&mut prefix, payload.len()).len();
        self.bytes.extend(prefix.into_iter().take(messages::MAX_PREFIX_LEN - spare));
        self.bytes.extend_from_slice(payload);
    }

    fn deliver(&mut self, intake: &mut Intake, now: Instant, wakes: &mut Wakes) -> Result<(), LostReason> {
        let added = if self.bytes.is_empty() { Ok(()) } else { intake.add_run(self.task, &self.bytes, now, wakes) };
        self.bytes.clear();
        added
    }
}

impl Connection {
    /// Whether there is room for all that one read of `len` bytes can bring.
    fn make_room(&mut self, len: usize, intake: &mut Intake, wakes: &mut Wakes) -> bool {
        // A message that has its reservation is read to its end, which frees that for others.
        if self.receiver.is_enlarged() {
            return true;
        }
        let has_room = intake.has_room(wakes);
        intake.release(wakes);
        match self.receiver.needs_room(len) {
            Some(len) => has_room && intake.reserve(len, wakes).then(|| self.receiver.enlarge()).is_some(),
            None => has_room,
        }
    }

    /// Queues the messages that `input` completes, up to the first fault.
    fn feed(
        &mut self,
        mut input: &[u8],
        intake: &mut Intake,
        inbox: &Inbox,
        now: Instant,
        wakes: &mut Wakes,
    ) -> Result<(), LostReason> {
        let mut run = Run { task: TaskId(0), bytes: Vec::with_capacity(input.len()) };
        let outcome = loop {
            match self.receiver.next(&mut input) {
                Ok(Some(Received::Data(task, payload))) => {
                    if task != run.task {
                        run.deliver(intake, now, wakes)?;
                        run.task = task;
                    }
                    match payload {
                        Payload::Borrowed(payload) => run.push(payload),
                        // It began in an earlier read, so it is the first of this one, and overtakes nothing.
                        Payload::Assembled(payload) if Intake::can_stand_alone(&payload) => {
                            intake.add_message(task, payload, now, wakes)?;
                        }
                        Payload::Assembled(payload) => run.push(&payload),
                    }
                }
                Ok(Some(Received::Control(task, Payload::Borrowed(payload)))) => {
                    intake.add_control(task, Bytes::copy_from_slice(payload), wakes);
                }
                Ok(Some(Received::Control(task, Payload::Assembled(payload)))) => {
                    intake.add_control(task, payload, wakes);
                }
                Ok(Some(Received::Unknown)) => inbox.count(|counters| counters.unknown_messages += 1),
                Ok(Some(Received::Unaddressed)) => inbox.count(|counters| counters.discarded_messages += 1),
                Ok(None) => break Ok(()),
                Err(error) => break Err(LostReason::Violation(error.to_string().into())),
            }
        };
        run.deliver(intake, now, wakes).and(outcome)
    }
}

impl Server {
    /// Takes on a new connection, unless the server has too many.
    pub fn accept(inbox: &Arc<Inbox>, peer: Option<SocketAddr>, wakers: Wakers, turn: &mut Turn<'_>) -> Option<Self> {
        let _permit = inbox.admit_connection(peer, turn.wakes)?;
        let membership = inbox.join(wakers.turn.clone());
        let receiver = Receiver::new(inbox.config.link.max_message_size, inbox.pool.clone());
        let connection =
            Connection { receiver, pauses: Some(Pauses::default()), retry_at: None, last_heard: turn.now, _permit };
        let (session, label) = (SessionId(membership.serial), SessionLabel { peer, ..SessionLabel::default() });
        let intake = Intake::new(inbox.clone(), session, label, wakers.turn_unhurried, turn.wakes);
        turn.report(membership.hook().as_ref(), Some(&intake.peer), peer, LinkChange::Up);
        Some(Self { stage: Stage::Connected(connection.into()), intake, peer, waker: wakers.turn, membership })
    }

    /// Drops the connection, if there still is one.
    fn end(&mut self, reason: LostReason, turn: &mut Turn<'_>) {
        if matches!(self.stage, Stage::Connected(_)) {
            self.intake.end_registered(&reason, turn.wakes);
            self.stage = Stage::Lingering(reason.clone());
            turn.report(self.membership.hook().as_ref(), Some(&self.intake.peer), self.peer, LinkChange::Lost(reason));
        }
    }

    fn reject(&mut self, reason: LostReason, turn: &mut Turn<'_>) {
        self.membership.inbox.note(Incident::Rejection, self.peer, &reason, turn.wakes);
        self.end(reason, turn);
    }

    /// When a message that has stopped arriving loses its reservation, and with it the connection.
    fn reservation_deadline(&self) -> Option<Instant> {
        let Stage::Connected(connection) = &self.stage else { return None };
        let timeout = self.membership.inbox.config.link.session_timeout;
        connection.receiver.is_enlarged().then(|| connection.last_heard + timeout)
    }

    /// Reads once, unless there is no room for what may come.
    fn read_once(&mut self, input: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<usize> {
        let (Stage::Connected(connection), inbox) = (&mut self.stage, &self.membership.inbox) else { return Ok(0) };
        let was_stopped = connection.retry_at.take().is_some();
        if inbox.is_closing() || !connection.make_room(turn.scratch.len(), &mut self.intake, turn.wakes) {
            connection.retry_at = Some(turn.now + RETRY);
            return Ok(0);
        } else if was_stopped {
            connection.last_heard = turn.now;
        }
        let read = read_some(input, turn.scratch)?;
        connection.last_heard = turn.now;
        let fed = connection.feed(&turn.scratch[..read], &mut self.intake, inbox, turn.now, turn.wakes);
        if !connection.receiver.is_enlarged() {
            self.intake.release(turn.wakes);
        }
        fed.unwrap_or_else(|reason| self.reject(reason, turn));
        Ok(read)
    }
}

impl Endpoint for Server {
    fn read(&mut self, input: &mut dyn Stream, turn: &mut Turn<'_>) -> io::Result<bool> {
        repeat(|| self.read_once(input, turn))
    }

    fn advance(&mut self, turn: &mut Turn<'_>) {
        if self.membership.inbox.is_closing() {
            self.end(LostReason::ServerClosed, turn);
            self.intake.close(&LostReason::ServerClosed, turn.wakes);
        } else if self.reservation_deadline().is_some_and(|deadline| turn.now >= deadline) {
            self.reject(LostReason::Disconnected("a large message stopped arriving".into()), turn);
        }
        self.intake.expire_queues(turn.now, turn.wakes);
        match &mut self.stage {
            Stage::Connected(connection) => {
                let tell = |task, paused| connection.pauses.iter_mut().for_each(|pauses| pauses.set(task, paused));
                if self.intake.collect_notices(tell, turn.wakes) && connection.retry_at.is_some() {
                    turn.wakes.wake(&self.waker);
                }
            }
            Stage::Lingering(reason) => {
                // Collected, so that the next one wakes us.
                self.intake.collect_notices(|_, _| {}, turn.wakes);
                if self.intake.end_registered(reason, turn.wakes) {
                    self.stage = Stage::Over;
                }
            }
            Stage::Over => {}
        }
        self.membership.inbox.count(|counters| counters.discarded_messages += self.intake.take_discarded());
    }

    fn write(&mut self, output: &mut dyn Stream, _: &mut Turn<'_>) -> io::Result<bool> {
        let Stage::Connected(connection) = &mut self.stage else { return Ok(false) };
        let Some(pauses) = &mut connection.pauses else { return Ok(false) };
        repeat(|| pauses.write(output)).or_else(|_| {
            connection.pauses = None;
            Ok(false)
        })
    }

    fn disconnected(&mut self, cause: &io::Error, turn: &mut Turn<'_>) {
        let is_midway = matches!(&self.stage, Stage::Connected(connection) if connection.receiver.is_midway());
        let cause = format!("{cause}{}", if is_midway { " in the middle of a frame" } else { "" });
        self.end(LostReason::Disconnected(cause.into()), turn);
        self.advance(turn);
    }

    fn excuse(&mut self, absence: Absence) {
        self.intake.excuse(absence);
        if let Stage::Connected(connection) = &mut self.stage {
            absence.shift(&mut connection.last_heard);
        }
    }

    fn want(&self) -> Want {
        match self.stage {
            Stage::Connected(_) => Want::Traffic,
            Stage::Lingering(_) => Want::NoConnection,
            Stage::Over => Want::Exit,
        }
    }

    fn has_session(&self) -> bool {
        matches!(self.stage, Stage::Connected(_))
    }

    fn deadline(&self) -> Option<Instant> {
        let retry = if let Stage::Connected(connection) = &self.stage { connection.retry_at } else { None };
        [retry, self.reservation_deadline(), self.intake.deadline()].into_iter().flatten().min()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.intake.close(&LostReason::ReactorStopped, &mut Wakes::default());
    }
}
