//! An event loop, and who turns it.
//!
//! Its *owner* is its I/O thread, or the engine's thread if it is manual. A thread that would block anyway may *borrow*
//! an I/O thread's loop, so that it finds its own message without being woken by another thread. When the borrower goes
//! back to its own code it leaves the loop lying, since it will probably be back at once. The owner stands by, and takes
//! the loop back when nobody has kept up with it for [`LEASE`].

use super::reactor::{Mail, Reactor, Stop};
use super::system::Process;
use crate::prune::push_pruning;
use crate::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Ordering, Poller, PollerWaker, spin_loop, thread_local};
use crate::wake::{Waiter, contain_panic};
use mio::{Registry, Token};
use std::cell::RefCell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

pub(super) const WAKER_TOKEN: Token = Token(0);
// No time passes in a model check, so there these have always run out.
/// The longest that heartbeats, acknowledgements and other tasks' data wait for a borrower's own code.
pub(super) const LEASE: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 1500 });
/// A thread that has waited for longer than this is idle, and leaves the loop to those who are not.
pub(super) const IDLE: Duration = Duration::from_millis(if cfg!(loom) { 0 } else { 10 });

thread_local! {
    /// The addresses of the loops that this thread owns or has borrowed. It must never wait for one of them.
    static TURNED: RefCell<Vec<usize>> = RefCell::default();
}

pub(crate) struct EventLoop {
    pub(super) state: Mutex<State>,
    /// Where the owner stands by.
    pub(super) standby: Condvar,
    pub(super) interrupt: Waker,
    registry: Arc<Registry>,
    pub(super) process: Arc<Process>,
    /// False for a manual loop, and while an event hook runs or is about to.
    pub(super) admits_writers: AtomicBool,
    is_manual: bool,
}

pub(super) struct State {
    pub mail: Mail,
    /// `None` while a thread has it.
    pub reactor: Option<Box<Reactor>>,
    /// When the loop was last left with nothing to do, or passed on.
    pub renewed: Instant,
    /// Whether the owner has to take the loop as soon as it lies free.
    pub is_recalled: bool,
    /// Whether the owner stands by without a timeout.
    pub owner_is_parked: bool,
    /// Whether a thread has wanted the loop, and found it taken.
    pub is_wanted: bool,
    /// Such threads, each with the start of its wait. The latest is last.
    followers: Vec<(Weak<Waiter>, Instant)>,
}

struct Interrupt(PollerWaker);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Err(error) = self.0.wake() {
            tracing::error!("cannot wake the reactor: {error}");
        }
    }
}

/// Keeps the current or the next turn from sleeping.
impl Wake for EventLoop {
    fn wake(self: Arc<Self>) {
        self.post(true, |mail| mail.is_interrupted = true);
    }
}

impl EventLoop {
    /// Also returns its reactor, which the owner starts out with.
    pub(super) fn new(is_manual: bool) -> io::Result<(Arc<Self>, Box<Reactor>)> {
        let poll = Poller::new()?;
        let interrupt = Arc::new(Interrupt(PollerWaker::new(poll.registry(), WAKER_TOKEN)?)).into();
        let state = Mutex::new(State {
            mail: Mail::default(),
            reactor: None,
            renewed: Instant::now(),
            is_recalled: false,
            owner_is_parked: false,
            is_wanted: false,
            followers: Vec::new(),
        });
        let (registry, admits_writers) = (poll.registry().try_clone()?.into(), AtomicBool::new(!is_manual));
        let (standby, process) = (Condvar::default(), Process::current().into());
        let event_loop = Self { state, standby, interrupt, registry, process, admits_writers, is_manual };
        Ok((Arc::new(event_loop), Box::new(Reactor::new(poll))))
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether this thread is the one that would have to turn it. In a forked child no other is left to.
    pub fn is_turned_by_this_thread(&self) -> bool {
        !self.process.is_current()
            || TURNED.try_with(|turned| turned.borrow().contains(&self.address())).unwrap_or(false)
    }

    pub(super) fn set_turned_by_this_thread(&self, is_turned: bool) {
        _ = TURNED.try_with(|turned| match turned.borrow_mut() {
            mut turned if is_turned => turned.push(self.address()),
            mut turned => turned.retain(|other| *other != self.address()),
        });
    }

    pub(super) fn post(&self, is_in_a_hurry: bool, add: impl FnOnce(&mut Mail)) {
        let mut state = self.state.lock();
        add(&mut state.mail);
        state.mail.is_urgent |= is_in_a_hurry;
        let was_asleep = std::mem::take(&mut state.mail.is_asleep);
        if is_in_a_hurry && state.reactor.is_some() {
            self.recall(&mut state);
        }
        drop(state);
        if was_asleep {
            self.interrupt.wake_by_ref();
        }
    }

    pub(super) fn recall(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_recalled, true) {
            self.standby.notify_one();
        }
    }

    /// Polls, and runs what is ready until it has all had one turn or a hook is owed. Says whether any ran.
    ///
    /// `waiter` is the borrower, whose wake-up ends the poll.
    pub(super) fn turn(
        &self,
        mut state: MutexGuard<'_, State>,
        reactor: &mut Reactor,
        timeout: Option<Duration>,
        waiter: Option<&Waiter>,
    ) -> io::Result<bool> {
        let (timeout, has_mail) = (reactor.plan(&mut state.mail, timeout), state.mail.has_work());
        drop(state);
        let mut poll = |may_sleep| reactor.poll(if may_sleep { timeout } else { Some(Duration::ZERO) }, has_mail);
        let polled = match waiter {
            Some(waiter) => waiter.poll_with(poll),
            None => poll(true),
        };
        reactor.collect(&mut self.state.lock().mail);
        polled?;
        let now = Instant::now();
        let count = reactor.list_ready(now);
        for _ in 0..count {
            reactor.run_next(now);
            if !reactor.hooks.is_empty() {
                if waiter.is_some() {
                    break;
                }
                self.run_hooks(reactor);
            }
        }
        Ok(count > 0)
    }

    /// The owner has the loop meanwhile, so nobody can borrow it, and nobody writes.
    pub(super) fn run_hooks(&self, reactor: &mut Reactor) {
        reactor.hooks.drain(..).for_each(contain_panic);
        self.admits_writers.store(!self.is_manual, Ordering::SeqCst);
    }

    /// Leaves the loop lying, and has it picked up if it should not lie for long.
    pub(super) fn release(&self, mut state: MutexGuard<'_, State>, reactor: Box<Reactor>) {
        let (now, is_caught_up) = (Instant::now(), reactor.is_caught_up());
        let needs_owner = !reactor.hooks.is_empty() || state.mail.stop != Stop::Never && !reactor.has_services();
        let needs_owner = needs_owner || state.mail.stop == Stop::Now || !state.mail.spawned.is_empty();
        let follower = (!needs_owner).then(|| state.next_follower(is_caught_up, now)).flatten();
        if is_caught_up || follower.is_some() {
            state.renewed = now;
        }
        state.reactor = Some(reactor);
        if needs_owner || follower.is_none() && state.mail.is_urgent {
            self.recall(&mut state);
        } else if std::mem::take(&mut state.owner_is_parked) {
            self.standby.notify_one();
        }
        drop(state);
        follower.inspect(|follower| follower.wake());
    }
}

impl State {
    pub(super) fn follow(&mut self, waiter: &Arc<Waiter>, since: Instant) {
        push_pruning(&mut self.followers, (Arc::downgrade(waiter), since), |(other, _)| {
            other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(waiter)
        });
    }

    /// A sleeping thread to pass the loop on to. An idle one gets it only if there is work: it would keep the loop from
    /// the busy thread that has just left it, which would then have to be woken for each message.
    fn next_follower(&mut self, is_caught_up: bool, now: Instant) -> Option<Arc<Waiter>> {
        loop {
            let (follower, since) = self.followers.last()?;
            let follower = follower.upgrade().filter(|follower| !follower.is_woken());
            if follower.is_some() && is_caught_up && now >= *since + IDLE {
                return None;
            }
            self.followers.pop();
            if follower.is_some() {
                return follower;
            }
        }
    }
}

/// A poll cannot time out sooner.
const SHORTEST_POLL: Duration = Duration::from_millis(1);

impl EventLoop {
    /// A waiter that can [`wait`](Self::wait) here.
    pub fn waiter(&self) -> Waiter {
        Waiter::polling_with(self.interrupt.clone())
    }

    /// Blocks until `waiter` is woken or the deadline passes, and turns the loop meanwhile if it can be had.
    ///
    /// `since` is when the caller began to wait. It does not sleep before `spin_until`.
    pub fn wait(&self, waiter: &Arc<Waiter>, since: Instant, spin_until: Instant, deadline: Option<Instant>) {
        let mut state = self.state.lock();
        if deadline.is_some_and(|deadline| deadline < since + SHORTEST_POLL) {
            // It cannot poll for so short a time, so somebody else has to.
            if state.reactor.is_some() {
                self.recall(&mut state);
            }
        } else if let Some(mut borrowed) = Borrowed::take(self, &mut state) {
            borrowed.turn_until_woken(state, waiter, since, spin_until, deadline);
            drop(borrowed);
            if waiter.is_woken() {
                return;
            }
            state = self.state.lock();
            state.follow(waiter, since);
        } else {
            state.follow(waiter, since);
        }
        drop(state);
        sleep(waiter, spin_until, deadline);
    }
}

/// Blocks until `waiter` is woken or the deadline passes. It does not sleep before `spin_until`.
pub(crate) fn sleep(waiter: &Waiter, spin_until: Instant, deadline: Option<Instant>) {
    while !waiter.is_woken() && Instant::now() < spin_until {
        spin_loop();
    }
    waiter.sleep(deadline);
}

/// A borrowed loop, which goes back when this is dropped.
struct Borrowed<'a> {
    event_loop: &'a EventLoop,
    reactor: Option<Box<Reactor>>,
}

impl<'a> Borrowed<'a> {
    /// Takes the loop if it lies free, and otherwise asks for it.
    fn take(event_loop: &'a EventLoop, state: &mut State) -> Option<Self> {
        let is_free = !state.is_recalled;
        let reactor = state.reactor.take_if(|_| is_free);
        state.is_wanted = reactor.is_none();
        reactor.map(|reactor| {
            event_loop.set_turned_by_this_thread(true);
            Self { event_loop, reactor: Some(reactor) }
        })
    }

    /// It also stops at the deadline, and when the owner or a busier thread should have the loop.
    fn turn_until_woken(
        &mut self,
        mut state: MutexGuard<'a, State>,
        waiter: &Waiter,
        since: Instant,
        spin_until: Instant,
        deadline: Option<Instant>,
    ) {
        let mut now = Instant::now();
        loop {
            let timeout = if now < spin_until {
                Some(Duration::ZERO)
            } else {
                deadline.map(|it| it.saturating_duration_since(now))
            };
            self.turn(state, timeout, waiter);
            let Some(reactor) = &self.reactor else { return };
            if waiter.is_woken() || !reactor.hooks.is_empty() {
                return;
            }
            (now, state) = (Instant::now(), self.event_loop.state.lock());
            let is_over = state.mail.stop == Stop::Now || !reactor.has_services();
            let gives_way = now >= since + IDLE && std::mem::take(&mut state.is_wanted);
            if is_over || gives_way || deadline.is_some_and(|deadline| now >= deadline) {
                return;
            }
        }
    }

    /// A failure or a panic ends the loop, as it would on the I/O thread, and is not the borrower's to unwind with.
    fn turn(&mut self, state: MutexGuard<'a, State>, timeout: Option<Duration>, waiter: &Waiter) {
        let (event_loop, Some(reactor)) = (self.event_loop, &mut self.reactor) else { return };
        match catch_unwind(AssertUnwindSafe(|| event_loop.turn(state, reactor, timeout, Some(waiter)))) {
            Ok(Ok(_)) => return,
            Ok(Err(error)) => tracing::error!("the reactor failed: {error}"),
            Err(_) => tracing::error!("the reactor panicked"),
        }
        reactor.drop_services();
        event_loop.state.lock().mail.stop = Stop::Now;
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.event_loop.set_turned_by_this_thread(false);
        if let Some(reactor) = self.reactor.take() {
            self.event_loop.release(self.event_loop.state.lock(), reactor);
        }
    }
}
