//! What an event loop runs, behind a lock that lets any thread write with it.

use crate::clock::Absence;
use crate::endpoint::{LocalLink, Next, Turn, Wakers};
use crate::shared::Connection;
use crate::sync::{AtomicBool, Mutex, Ordering, thread_local};
use crate::wake::Wakes;
use std::cell::Cell;
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};

/// A sender writes at most this many turns' worth, its own and others', before it leaves the rest to the event loop.
const MOST_WRITES: usize = 8;

thread_local! {
    /// Whether this thread is in a turn, or is firing a turn's wakers. One turn could otherwise start another, and so
    /// on until the stack ran out.
    static IS_IN_TURN: Cell<bool> = Cell::default();
}

/// What a socket has become ready for. It is only a hint: the socket may since have been replaced.
#[derive(Clone, Copy, Default)]
pub(crate) struct Readiness {
    pub readable: bool,
    pub writable: bool,
    /// An end or an error waits, perhaps behind data.
    pub hung_up: bool,
}

/// A listener, a connection or a local link.
pub(crate) trait Service: Send {
    /// In a turn that [only writes](Turn::is_write_only), [`Next::Again`] asks for another, and after a few for a
    /// whole one. Such a turn never ends a service.
    fn run(&mut self, ready: Readiness, turn: &mut Turn<'_>) -> Next;

    /// Puts off the deadlines by which it judges others. A whole turn follows.
    fn excuse(&mut self, _: Absence) {}
}

impl Service for LocalLink {
    fn run(&mut self, _: Readiness, turn: &mut Turn<'_>) -> Next {
        LocalLink::run(self, turn)
    }

    fn excuse(&mut self, absence: Absence) {
        LocalLink::excuse(self, absence);
    }
}

/// The event loop that a service belongs to.
pub(crate) trait Driver: Send + Sync {
    /// Gives the service a whole turn. See [`Wakers`] for the hurry.
    fn schedule(&self, is_in_a_hurry: bool);

    /// A hook is owed, and nobody may write until it has run.
    fn refuse_writers(&self) {}

    /// The time, if another thread may write with the service now.
    fn admit_writer(&self) -> Option<Instant>;
}

/// A service's place on an event loop. Its wakers exist before the service does.
pub(crate) struct Slot {
    state: Mutex<State>,
    /// Set by a thread that wanted to write, and may have found the lock taken.
    is_wanted: AtomicBool,
    driver: Box<dyn Driver>,
}

#[derive(Default)]
struct State {
    service: Option<Box<dyn Service>>,
    /// When the event loop's timer will run the service at the latest.
    deadline: Option<Instant>,
}

/// How much later than `due` an event loop may run a service: an eighth of the wait, and at most 256 ms.
pub(super) fn slack(due: Instant, now: Instant) -> Duration {
    Duration::from_millis((due.saturating_duration_since(now).as_millis() / 8).min(256) as u64)
}

/// Marks this thread as being in a turn.
struct InTurn {
    was_already: bool,
}

impl InTurn {
    fn enter() -> Self {
        Self { was_already: IS_IN_TURN.try_with(|it| it.replace(true)).unwrap_or(true) }
    }
}

impl Drop for InTurn {
    fn drop(&mut self) {
        _ = IS_IN_TURN.try_with(|it| it.set(self.was_already));
    }
}

impl Slot {
    pub fn new(driver: impl Driver + 'static) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), is_wanted: AtomicBool::new(false), driver: Box::new(driver) })
    }

    pub fn wakers(self: &Arc<Self>) -> Wakers {
        let waker = |call: fn(&Self)| Arc::new(Request { slot: self.clone(), call }).into();
        Wakers {
            turn: waker(|slot| slot.driver.schedule(true)),
            turn_unhurried: waker(|slot| slot.driver.schedule(false)),
            connection: self.clone(),
        }
    }

    pub fn fill(&self, service: Box<dyn Service>) {
        self.state.lock().service = Some(service);
    }

    /// The service's wakers lead back here, so this is the only way for it to be dropped.
    pub fn take(&self) -> Option<Box<dyn Service>> {
        self.state.lock().service.take()
    }

    /// Tells the service, before its next turn, of time in which its event loop did not run.
    pub fn excuse(&self, absence: Absence) {
        self.state.lock().service.iter_mut().for_each(|service| service.excuse(absence));
    }

    /// Gives the service a whole turn, and fires its wakers. Only its event loop calls this.
    pub fn run(&self, ready: Readiness, turn: &mut Turn<'_>) -> Next {
        let _in_turn = InTurn::enter();
        let mut state = self.state.lock();
        self.is_wanted.swap(false, Ordering::AcqRel);
        let next = state.service.as_mut().map_or(Next::Done, |service| service.run(ready, turn));
        if let Next::Wait(deadline) = next {
            state.deadline = deadline.map(|due| due + slack(due, turn.now));
        }
        if !turn.hooks.is_empty() {
            // Before the unlock, so that no sender gets in between.
            self.driver.refuse_writers();
        }
        drop(state);
        let was_wanted = self.was_wanted_meanwhile();
        turn.wakes.fire();
        match next {
            Next::Wait(_) if was_wanted => Next::Again,
            next => next,
        }
    }

    /// Call it after releasing the lock.
    fn was_wanted_meanwhile(&self) -> bool {
        self.is_wanted.fetch_or(false, Ordering::AcqRel)
    }
}

impl Connection for Slot {
    /// It never waits for the lock: whoever has that writes once more instead.
    fn write_here(&self) {
        let in_turn = InTurn::enter();
        for _ in 0..MOST_WRITES {
            let Some(now) = self.driver.admit_writer().filter(|_| !in_turn.was_already) else { break };
            // Every access to the flag changes it, which puts them in one order. So either the holder of the lock sees
            // the flag after it unlocks, or we see its unlock.
            self.is_wanted.swap(true, Ordering::AcqRel);
            let mut wakes = Wakes::default();
            let Some(mut guard) = self.state.try_lock() else { return };
            self.is_wanted.swap(false, Ordering::AcqRel);
            // A service that is yet to come gets a whole turn when it does.
            let State { service: Some(service), deadline } = &mut *guard else { return };
            let (wakes, hooks) = (&mut wakes, &mut Vec::new());
            let turn = &mut Turn { now, is_write_only: true, scratch: &mut [], wakes, hooks, watch: None };
            let has_more = match service.run(Readiness::default(), turn) {
                // The loop's timer would come too late for it.
                Next::Wait(Some(due)) if deadline.is_none_or(|known| due + slack(due, now) < known) => break,
                Next::Wait(_) => false,
                Next::Again | Next::Done => true,
            };
            drop(guard);
            if !(self.was_wanted_meanwhile() || has_more) {
                return;
            }
        }
        self.driver.schedule(true);
    }

    fn run_soon(&self) {
        self.driver.schedule(true);
    }
}

struct Request {
    slot: Arc<Slot>,
    call: fn(&Slot),
}

impl Wake for Request {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        (self.call)(&self.slot);
    }
}
