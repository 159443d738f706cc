//! One client behind its lock, and the way from a caller's thread to its connection.

use crate::clock::{AtomicInstant, Clock};
use crate::config::{ClientConfig, Protocol};
use crate::error::{Error, FlushError, SendError};
use crate::id::TaskId;
use crate::peer::Peer;
use crate::pool::BufferPool;
use crate::proto::send::{Call, Caller, ChannelRef, Mark, Sender, Who, longest_in_chunk};
use crate::reason::LostReason;
use crate::sync::{AtomicBool, Mutex, Ordering, thread_local};
use crate::wake::{Wait, Wakes};
use crate::wire::Ending;
use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

/// About the time of a write. A thread that wrote messages that come more often would do little else.
const PAUSE: Duration = Duration::from_micros(10);
/// What a thread leaves on more connections than this is written by their event loops.
const MOST_REMEMBERED: usize = 16;

/// What carries a client's frames.
pub(crate) trait Connection: Send + Sync {
    /// Writes on this thread, or has whoever is writing go on.
    fn write_here(&self);

    /// Gives it a whole turn on its event loop.
    fn run_soon(&self);
}

pub(crate) struct Outbox {
    sender: Mutex<Sender>,
    connection: Arc<dyn Connection>,
    /// Whether a write is only a hand-over within this process, which costs less than waking another thread.
    is_local: bool,
    /// When the last write ended. While one is under way, that lies ahead.
    wrote_at: AtomicInstant,
    /// When the connection will have been idle for as long as that write took.
    rested_at: AtomicInstant,
    /// A copy of what the sender says, for those who ask too often to take its lock.
    is_all_available: AtomicBool,
    server: Peer,
    pub clock: Clock,
    pub pool: BufferPool,
    pub(super) protocol: Protocol,
    /// Whether its frames have checksums at present, which writers then help with.
    has_checksums: AtomicBool,
    pub(super) longest_in_chunk: usize,
}

/// What a thread has sent lately.
#[derive(Default)]
struct Sends {
    /// `None` if the thread has slept since, so that its next message is probably an answer.
    last: Option<Instant>,
    /// The clients where it has left data that it may be about to wait for the answer to.
    unwritten: Vec<Weak<Outbox>>,
}

thread_local! {
    static SENDS: RefCell<Sends> = RefCell::default();
}

/// A handle can be dropped by another thread-local's destructor, when this one is already gone.
fn this_thread<T>(access: impl FnOnce(&mut Sends) -> T) -> Option<T> {
    SENDS.try_with(|sends| access(&mut sends.borrow_mut())).ok()
}

/// Writes what this thread has left to the event loops, since it will add nothing more for now.
pub(crate) fn before_sleeping() {
    let unwritten = this_thread(|sends| std::mem::take(&mut sends.unwritten)).unwrap_or_default();
    unwritten.iter().filter_map(Weak::upgrade).for_each(|outbox| outbox.with(Sender::push_out));
    this_thread(std::mem::take);
}

/// Starts afresh, so that one simulation does not affect the next on the same thread.
#[cfg(feature = "testing")]
pub(crate) fn forget_sends() {
    this_thread(std::mem::take);
}

/// What a caller's calls on one client have set off. It happens when this is dropped, so declare it before any lock.
#[derive(Default)]
pub(crate) struct Followup {
    wakes: Wakes,
    write: Option<Arc<Outbox>>,
    turn: Option<Arc<Outbox>>,
}

impl Drop for Followup {
    #[inline]
    fn drop(&mut self) {
        self.write.iter().for_each(|outbox| outbox.write_here());
        self.turn.iter().for_each(|outbox| outbox.run_soon());
    }
}

impl Outbox {
    /// A stream may `gather` for this long.
    pub fn new(
        config: &ClientConfig,
        (connection, server, is_local): (Arc<dyn Connection>, Peer, bool),
        gather: Duration,
        pool: BufferPool,
        clock: Clock,
    ) -> Arc<Self> {
        Arc::new(Self {
            sender: Mutex::new(Sender::new(config, gather, server.clone())),
            connection,
            is_local,
            wrote_at: AtomicInstant::new(clock.now()),
            rested_at: AtomicInstant::new(clock.now()),
            is_all_available: AtomicBool::new(true),
            server,
            clock,
            pool,
            protocol: config.protocol,
            has_checksums: AtomicBool::new(false),
            longest_in_chunk: longest_in_chunk(config.guaranteed_buffer),
        })
    }

    /// Calls the sender for a handle, and sees to it that what the call has queued gets written.
    pub fn call<T>(self: &Arc<Self>, then: &mut Followup, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        let now = self.clock.now();
        let (outcome, who, is_streaming) = self.in_turn(now, &mut then.wakes, |sender, call| {
            (act(sender, call), sender.decide(|| self.caller(now)), sender.is_streaming())
        });
        match who {
            Who::Caller => then.write = Some(self.clone()),
            Who::EventLoop if self.is_local => then.write = Some(self.clone()),
            Who::EventLoop => then.turn = Some(self.clone()),
            Who::Nobody | Who::Planned => {}
        }
        if who != Who::Nobody && (who != Who::Caller || is_streaming) {
            self.remember();
        }
        outcome
    }

    fn caller(&self, now: Instant) -> Caller {
        let last = this_thread(|sends| sends.last.replace(now)).unwrap_or(Some(now));
        // It takes a pause on the thread too, which may be sending to a thousand idle connections in turn.
        let has_paused = last.is_none_or(|last| now >= last.max(self.wrote_at.get()) + PAUSE);
        Caller { has_paused, is_quick: self.is_local || now < self.rested_at.get() }
    }

    fn remember(self: &Arc<Self>) {
        this_thread(|Sends { unwritten, .. }| {
            if !unwritten.iter().any(|known| known.as_ptr() == Arc::as_ptr(self)) {
                if unwritten.len() == MOST_REMEMBERED {
                    unwritten.remove(0);
                }
                unwritten.push(Arc::downgrade(self));
            }
        });
    }

    fn write_here(&self) {
        self.connection.write_here();
        // The write, and the waking of whoever it was for, are no pause in the sending.
        this_thread(|sends| sends.last = Some(self.clock.now()));
    }

    pub fn run_soon(&self) {
        self.connection.run_soon();
    }

    /// Like [`call`](Self::call), for a caller that holds no lock.
    pub fn with<T>(self: &Arc<Self>, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        self.call(&mut Followup::default(), act)
    }

    /// Calls the sender for its own connection, which fills a frame afterwards in any case.
    pub fn in_turn<T>(&self, now: Instant, wakes: &mut Wakes, act: impl FnOnce(&mut Sender, &mut Call<'_>) -> T) -> T {
        let mut sender = self.sender.lock();
        let outcome = act(&mut sender, &mut Call { now, wakes });
        sender.absorb();
        // A store would take the cache line from every thread that reads it.
        if self.is_all_available.load(Ordering::Relaxed) != sender.is_all_available() {
            self.is_all_available.store(sender.is_all_available(), Ordering::Relaxed);
        }
        outcome
    }

    /// For a call that needs neither the time nor a write.
    pub fn look<T>(&self, act: impl FnOnce(&mut Sender) -> T) -> T {
        act(&mut self.sender.lock())
    }

    /// The connection has data and is about to write it.
    pub fn begin_write(&self, now: Instant) {
        self.wrote_at.set(now + Duration::from_secs(1));
    }

    pub fn end_write(&self, began: Instant) {
        let now = self.clock.now();
        self.wrote_at.set(now);
        self.rested_at.set(now + now.saturating_duration_since(began));
    }

    pub fn has_checksums(&self) -> bool {
        self.has_checksums.load(Ordering::Relaxed)
    }

    pub fn set_has_checksums(&self, has_checksums: bool) {
        self.has_checksums.store(has_checksums, Ordering::Relaxed);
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
        name.known_loss().or_else(|| self.look(|sender| sender.first_loss().filter(|_| !self.protocol.is_native())))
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

    pub fn server(&self) -> &Peer {
        &self.server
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
        let phase = |sender: &Sender| (sender.is_open(), sender.is_alive(), sender.is_concluded());
        let (before, outcome, after) = self.in_turn(self.clock.now(), &mut Wakes::default(), |sender, call| {
            (phase(sender), act(sender, call), phase(sender))
        });
        if before != after {
            self.run_soon();
        }
        outcome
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
