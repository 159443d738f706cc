//! One client behind its lock, and who writes what it queues.

use super::this_thread::{self, Before, Gathering};
use crate::clock::{AtomicInstant, Clock};
use crate::config::{ClientConfig, Protocol};
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::peer::Peer;
use crate::pool::BufferPool;
use crate::proto::send::{Call, ChannelRef, Mark, Sender, Urgency, longest_in_chunk};
use crate::reason::LostReason;
use crate::sync::{AtomicBool, Mutex, Ordering};
use crate::wake::{Wait, Wakes};
use crate::wire::Ending;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker, ready};
use std::time::{Duration, Instant};

/// A connection is quiet once it has been idle for as long as its last write took, within these bounds.
const QUIET_AFTER: RangeInclusive<Duration> = Duration::from_micros(8)..=Duration::from_micros(25);

/// The ways to get a client's connection to work.
pub(crate) struct Connection {
    pub server: Peer,
    /// Gives it a whole turn on its event loop.
    pub turn: Waker,
    /// Has it write, on whichever thread suits a burst of messages.
    pub write_soon: Waker,
    /// Has it write on this thread, if it can.
    pub write_now: Waker,
    /// How long a stream may gather.
    pub gather: Duration,
    /// Whether its frames are sure to have checksums, which writers then help with.
    pub has_checksums: bool,
    /// Whether a write is only a hand-over within this process.
    pub is_local: bool,
}

pub(crate) struct Outbox {
    sender: Mutex<Sender>,
    connection: Connection,
    /// When the connection will have been idle for as long as its last write took.
    rested_at: AtomicInstant,
    /// The same, within [`QUIET_AFTER`].
    quiet_at: AtomicInstant,
    /// Copies of what the sender says, for those who ask too often to take its lock.
    is_all_available: AtomicBool,
    is_behind: AtomicBool,
    pub clock: Clock,
    pub pool: BufferPool,
    pub(super) protocol: Protocol,
    pub(super) longest_in_chunk: usize,
}

impl Outbox {
    pub fn new(config: &ClientConfig, connection: Connection, pool: BufferPool, clock: Clock) -> Arc<Self> {
        let mut sender = Sender::new(config, connection.gather);
        sender.server = connection.server.clone();
        Arc::new(Self {
            sender: Mutex::new(sender),
            connection,
            rested_at: AtomicInstant::new(clock.now()),
            quiet_at: AtomicInstant::new(clock.now()),
            is_all_available: AtomicBool::new(true),
            is_behind: AtomicBool::new(false),
            clock,
            pool,
            protocol: config.protocol,
            longest_in_chunk: longest_in_chunk(config.guaranteed_buffer),
        })
    }

    /// Calls the sender for a handle, and sees to it that what the call has queued gets written.
    pub fn call<T>(self: &Arc<Self>, wakes: &mut Wakes, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        let now = self.clock.now();
        let link_is_quiet = now >= self.quiet_at.get();
        let (outcome, urgency) = self.lock(&mut Call { now, link_is_quiet, wakes }, act);
        let Some(urgency) = urgency else { return outcome };
        // Writing whenever the socket is idle would cost a fast sender a system call for every message. So it takes
        // a pause on both the connection and the thread, which may be sending to a thousand idle connections in turn.
        let writes_itself = match (urgency, this_thread::note_send(now)) {
            (Urgency::Now, _) | (Urgency::Soon, Before::Sleeping) => true,
            // A sender that fills a frame faster than it can be written would only wait for another thread. One that
            // takes longer is the bottleneck itself, and gains by leaving the write to the event loop.
            (Urgency::Full, _) => self.connection.is_local || now < self.rested_at.get(),
            (Urgency::Overdue, _) => this_thread::has_time_to_write(now),
            (Urgency::Soon, Before::SomethingElse) => link_is_quiet,
            (Urgency::Soon, Before::Sending) | (Urgency::Planned, _) => false,
        };
        if writes_itself {
            wakes.wake(&self.clone().into());
        } else if urgency != Urgency::Planned {
            wakes.wake(&self.connection.write_soon);
        }
        if !writes_itself || urgency >= Urgency::Overdue {
            this_thread::note_unwritten(self);
        }
        outcome
    }

    /// Like [`call`](Self::call), for a caller that holds no lock.
    pub fn with<T>(self: &Arc<Self>, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        self.call(&mut Wakes::default(), act)
    }

    /// Calls the sender for its own connection, which fills a frame afterwards in any case.
    pub fn in_turn<T>(&self, now: Instant, wakes: &mut Wakes, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        self.lock(&mut Call { now, link_is_quiet: false, wakes }, act).0
    }

    /// For a call that needs neither the time nor a write.
    pub fn look<T>(&self, act: impl FnOnce(&mut Sender) -> T) -> T {
        act(&mut self.sender.lock())
    }

    fn lock<T>(&self, call: &mut Call<'_>, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> (T, Option<Urgency>) {
        let mut sender = self.sender.lock();
        let outcome = act(&mut sender, call);
        for (copy, value) in
            [(&self.is_all_available, sender.is_all_available()), (&self.is_behind, sender.is_behind())]
        {
            // A store would take the cache line from every thread that reads it.
            if copy.load(Ordering::Relaxed) != value {
                copy.store(value, Ordering::Relaxed);
            }
        }
        (outcome, sender.take_urgency())
    }

    /// The connection has data and is about to write it. Returns the time, for [`end_write`](Self::end_write).
    pub fn begin_write(&self) -> Instant {
        let now = self.clock.now();
        self.quiet_at.set(now + Duration::from_secs(1));
        now
    }

    pub fn end_write(&self, began: Instant) {
        let now = self.clock.now();
        self.rested_at.set(now + (now - began));
        self.quiet_at.set(now + (now - began).clamp(*QUIET_AFTER.start(), *QUIET_AFTER.end()));
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind.load(Ordering::Relaxed) && self.needs_checksums()
    }

    pub(super) fn needs_checksums(&self) -> bool {
        self.connection.has_checksums
    }

    pub fn is_available(&self, task: TaskId) -> bool {
        self.is_all_available.load(Ordering::Relaxed) || self.look(|sender| sender.is_available(task))
    }

    /// Ready once the server holds all that `marks` cover, or never will.
    pub fn poll_confirmed(&self, marks: &mut Vec<Mark>, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        self.look(|sender| {
            ready!(sender.poll_all_confirmed(marks, wait))?;
            // Without acknowledgements, a loss takes back what had been confirmed, and on no channel in particular.
            Poll::Ready(sender.first_loss().filter(|_| !self.protocol.is_native()).map_or(Ok(()), Err))
        })
    }

    /// Why the channel's messages are known not all to arrive.
    pub fn loss_on(&self, name: &ChannelRef) -> Option<Error> {
        let own = name.loss().filter(|loss| loss.confirmed < loss.last).map(|loss| Error::Lost(loss.reason.clone()));
        own.or_else(|| self.look(|sender| sender.first_loss().filter(|_| !self.protocol.is_native())))
    }

    /// Takes nothing more, and lets the connection deliver the rest. The channels that `send` opened end as `shared`.
    pub fn drain(&self, shared: &Ending) {
        self.end(|sender, call| sender.drain(shared, call));
    }

    /// Ends the session and fails every waiter.
    pub fn fail(&self, reason: &LostReason) {
        self.end(|sender, call| sender.fail(reason, call));
    }

    pub fn abort(&self) {
        self.end(Sender::abort);
    }

    pub fn wake_connection(&self) {
        self.connection.turn.wake_by_ref();
    }

    pub fn server(&self) -> &Peer {
        &self.connection.server
    }

    /// Adds where the message was going, unless the caller is only going to try again.
    pub fn explain<T>(&self, error: SendError<T>, task: Option<TaskId>) -> SendError<T> {
        if error.is_full() { error } else { error.at(self.look(|sender| sender.destination(task))) }
    }

    /// Starts to drain, and returns the attempt whose outcome goes to [`conclude_close`](Self::conclude_close).
    pub fn begin_close(&self) -> impl Fn(Wait<'_>) -> Poll<Result<(), Error>> {
        let was_aborted = self.look(|sender| sender.is_aborted());
        self.drain(&Ending::Finished);
        move |wait| self.look(|sender| sender.poll_hung_up(was_aborted, wait))
    }

    pub fn conclude_close(&self, waited: Result<(), Error>) -> Result<(), FlushError> {
        self.end(|sender, call| sender.conclude_close(waited, call))
    }

    /// Only a whole turn acts on a change of phase.
    fn end<T>(&self, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        self.in_turn(self.clock.now(), &mut Wakes::default(), |sender, call| {
            let before = (sender.is_open(), sender.is_alive(), sender.is_concluded());
            let outcome = act(sender, call);
            if before != (sender.is_open(), sender.is_alive(), sender.is_concluded()) {
                call.wakes.wake(&self.connection.turn);
            }
            outcome
        })
    }
}

/// Writes on this thread.
impl Wake for Outbox {
    fn wake(self: Arc<Self>) {
        self.connection.write_now.wake_by_ref();
        // The write, and the waking of whoever it was for, are no pause in the sending.
        let now = self.clock.now();
        self.quiet_at.raise(now + *QUIET_AFTER.start());
        this_thread::note_write(now);
    }
}

impl Gathering for Outbox {
    fn push_out(self: Arc<Self>) {
        let now = self.clock.now();
        let call = &mut Call { now, link_is_quiet: false, wakes: &mut Wakes::default() };
        if self.lock(call, |sender, _| sender.push_out()).1.is_some() {
            self.connection.write_now.wake_by_ref();
        }
    }
}

/// An outbox, as its connection holds it. Once this is dropped nothing will be sent, so nobody is left waiting.
pub(crate) struct Attached(pub Arc<Outbox>);

impl std::ops::Deref for Attached {
    type Target = Outbox;

    fn deref(&self) -> &Outbox {
        &self.0
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.in_turn(self.clock.now(), &mut Wakes::default(), |sender, call| {
            sender.fail(&LostReason::ReactorStopped, call);
            sender.hang_up(call);
        });
    }
}
