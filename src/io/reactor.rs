//! The event loop: waits for sockets, wakers and deadlines, and gives each service that is ready one turn.

use crate::endpoint::{LocalLink, SCRATCH_LEN, Turn};
use crate::id::IdMap;
use crate::queue::Wakes;
use crate::sync::{Mutex, Poller, PollerWaker};
use mio::event::Event;
use mio::{Events, Registry, Token};
use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

const WAKER_TOKEN: Token = Token(0);

/// A listener, a connection or a local link.
pub(crate) trait Service: Send {
    /// Notes what its socket is ready for. It is only a hint: the socket may since have been replaced.
    fn on_event(&mut self, _: &Event) {}

    fn run(&mut self, io: &Io<'_>, turn: &mut Turn<'_>) -> Next;
}

/// How a service registers its socket.
pub(crate) struct Io<'a> {
    pub registry: &'a Registry,
    pub token: Token,
}

pub(crate) enum Next {
    /// Its budget ran out. No event will announce the rest.
    Again,
    Wait(Option<Instant>),
    Done,
}

impl Service for LocalLink {
    fn run(&mut self, _: &Io<'_>, turn: &mut Turn<'_>) -> Next {
        match LocalLink::run(self, turn) {
            None => Next::Done,
            Some(due) if due <= turn.now => Next::Again,
            due => Next::Wait(due),
        }
    }
}

/// What other threads leave for a loop.
struct Mailbox {
    mail: Mutex<Mail>,
    poller: PollerWaker,
}

#[derive(Default)]
struct Mail {
    woken: Vec<Token>,
    spawned: Vec<(Token, Box<dyn Service>)>,
    /// Set by the loop before it sleeps, and cleared by the first to wake it: one system call however many do.
    asleep: bool,
    interrupted: bool,
    fate: Fate,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    #[default]
    Run,
    StopWhenIdle,
    Stop,
}

impl Mailbox {
    fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        add(&mut mail);
        let was_asleep = std::mem::take(&mut mail.asleep);
        drop(mail);
        if was_asleep && let Err(error) = self.poller.wake() {
            tracing::error!("cannot wake the reactor: {error}");
        }
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.post(|mail| mail.interrupted = true);
    }
}

struct ServiceWaker {
    mailbox: Arc<Mailbox>,
    token: Token,
}

impl Wake for ServiceWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.mailbox.post(|mail| {
            if mail.fate != Fate::Stop && mail.woken.last() != Some(&self.token) {
                mail.woken.push(self.token);
            }
        });
    }
}

/// Deals services to a context's loops in turn.
pub(crate) struct Spawner {
    mailboxes: Vec<Arc<Mailbox>>,
    /// Tokens are never reused, so a stale event or waker cannot reach another service.
    last_token: AtomicUsize,
}

/// A place on one loop, whose waker exists before its service does.
pub(crate) struct Seat(Arc<ServiceWaker>);

impl Spawner {
    pub fn new(loops: &[EventLoop]) -> Self {
        let mailboxes = loops.iter().map(|event_loop| event_loop.mailbox.clone()).collect();
        Self { mailboxes, last_token: AtomicUsize::new(WAKER_TOKEN.0) }
    }

    pub fn seat(&self) -> Seat {
        let token = Token(self.last_token.fetch_add(1, Ordering::Relaxed) + 1);
        Seat(Arc::new(ServiceWaker { mailbox: self.mailboxes[token.0 % self.mailboxes.len()].clone(), token }))
    }

    /// Has each loop end once its services have.
    pub fn stop_when_idle(&self) {
        self.seal(Fate::StopWhenIdle);
    }

    pub fn stop(&self) {
        self.seal(Fate::Stop);
    }

    fn seal(&self, fate: Fate) {
        for mailbox in &self.mailboxes {
            mailbox.post(|mail| (mail.fate, mail.interrupted) = (mail.fate.max(fate), true));
        }
    }

    /// Whether any loop has stopped, so that new services might never run.
    pub fn is_stopped(&self) -> bool {
        self.mailboxes.iter().any(|mailbox| mailbox.mail.lock().fate == Fate::Stop)
    }
}

impl Seat {
    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    /// Starts `service`, or drops it if the loop has stopped.
    pub fn spawn(self, service: impl Service + 'static) {
        let mut service = Some(Box::new(service) as Box<dyn Service>);
        self.0.mailbox.post(|mail| {
            if mail.fate != Fate::Stop {
                mail.spawned.extend(service.take().map(|service| (self.0.token, service)));
            }
        });
    }
}

pub(crate) struct EventLoop {
    poll: Poller,
    events: Events,
    /// Whether the last turn asked for events.
    has_polled: bool,
    mailbox: Arc<Mailbox>,
    services: IdMap<Token, Entry>,
    ready: Vec<Token>,
    /// Swapped with `ready` and with the mail's list, so that a turn allocates nothing.
    spare: Vec<Token>,
    timers: BTreeSet<(Instant, Token)>,
    started: Instant,
    scratch: Box<[u8]>,
    wakes: Wakes,
}

struct Entry {
    service: Box<dyn Service>,
    is_ready: bool,
    /// Its entry in `timers`. A deadline that moves later leaves it alone, which costs one idle run.
    timer: Option<Instant>,
}

impl EventLoop {
    pub fn new() -> io::Result<Self> {
        let poll = Poller::new()?;
        let poller = PollerWaker::new(poll.registry(), WAKER_TOKEN)?;
        Ok(Self {
            poll,
            events: Events::with_capacity(1024),
            has_polled: false,
            mailbox: Arc::new(Mailbox { mail: Mutex::default(), poller }),
            services: IdMap::default(),
            ready: Vec::new(),
            spare: Vec::new(),
            timers: BTreeSet::new(),
            started: Instant::now(),
            scratch: vec![0; SCRATCH_LEN].into(),
            wakes: Wakes::default(),
        })
    }

    /// Turns until it is told to stop.
    pub fn run(mut self) {
        while !self.is_finished() {
            if let Err(error) = self.turn(None) {
                return tracing::error!("the reactor failed: {error}");
            }
        }
        self.finish();
    }

    /// Takes a last turn, since a shutdown that has run out of time has just queued its goodbyes.
    pub fn finish(mut self) {
        _ = self.turn(Some(Duration::ZERO));
    }

    /// A waker that keeps the current or the next turn from sleeping.
    pub fn interrupter(&self) -> Waker {
        self.mailbox.clone().into()
    }

    pub fn is_finished(&self) -> bool {
        let mail = self.mailbox.mail.lock();
        let is_idle = self.services.is_empty() && mail.spawned.is_empty();
        mail.fate == Fate::Stop || mail.fate == Fate::StopWhenIdle && is_idle
    }

    /// Waits up to `timeout` for work, and does one round of it. Says whether there was any.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let polled = self.poll(timeout);
        self.collect_mail();
        match polled {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            if let Some(entry) = self.services.get_mut(&event.token()) {
                entry.service.on_event(event);
                entry.make_ready(event.token(), &mut self.ready);
            }
        }
        let now = Instant::now();
        while let Some(&(_, token)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            if let Some(entry) = self.services.get_mut(&token) {
                entry.timer = None;
                entry.make_ready(token, &mut self.ready);
            }
        }
        let mut round = std::mem::replace(&mut self.ready, std::mem::take(&mut self.spare));
        let had_work = !round.is_empty();
        round.drain(..).for_each(|token| self.run_service(token, now));
        self.spare = round;
        Ok(had_work)
    }

    fn poll(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let until_timer = self.timers.first().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let mut mail = self.mailbox.mail.lock();
        let has_mail = !mail.woken.is_empty() || !mail.spawned.is_empty();
        let timeout = match timeout.into_iter().chain(until_timer).min() {
            _ if has_mail || mail.interrupted || !self.ready.is_empty() => Some(Duration::ZERO),
            timeout => timeout,
        };
        mail.asleep = timeout != Some(Duration::ZERO);
        drop(mail);
        // An answer to what the last turn brought leaves without this system call. A deadline is never judged so,
        // since the peer may have spoken meanwhile.
        self.has_polled =
            !(self.has_polled && has_mail && self.ready.is_empty() && until_timer != Some(Duration::ZERO));
        if !self.has_polled {
            self.events.clear();
            return Ok(());
        }
        self.poll.poll(&mut self.events, timeout)
    }

    fn collect_mail(&mut self) {
        let mut mail = self.mailbox.mail.lock();
        (mail.asleep, mail.interrupted) = (false, false);
        std::mem::swap(&mut mail.woken, &mut self.spare);
        let spawned = std::mem::take(&mut mail.spawned);
        drop(mail);
        for (token, service) in spawned {
            self.services.insert(token, Entry { service, is_ready: false, timer: None });
            self.spare.push(token);
        }
        for token in self.spare.drain(..) {
            if let Some(entry) = self.services.get_mut(&token) {
                entry.make_ready(token, &mut self.ready);
            }
        }
    }

    fn run_service(&mut self, token: Token, now: Instant) {
        let Some(entry) = self.services.get_mut(&token) else { return };
        entry.is_ready = false;
        let mut turn = Turn { now, scratch: &mut self.scratch, wakes: &mut self.wakes };
        let next = entry.service.run(&Io { registry: self.poll.registry(), token }, &mut turn);
        self.wakes.fire();
        match next {
            Next::Again => entry.make_ready(token, &mut self.ready),
            Next::Wait(Some(due)) if entry.timer.is_none_or(|timer| due < timer) => {
                let due = coarsen(due, now, self.started);
                if entry.timer.is_none_or(|timer| due < timer) {
                    entry.timer.replace(due).inspect(|&old| _ = self.timers.remove(&(old, token)));
                    self.timers.insert((due, token));
                }
            }
            Next::Wait(_) => {}
            Next::Done => {
                entry.timer.inspect(|&old| _ = self.timers.remove(&(old, token)));
                self.services.remove(&token);
            }
        }
    }
}

/// Puts `due` off by up to an eighth of the wait, and at most 256 ms, onto a grid that starts at `origin`. The
/// heartbeats of idle connections then share wake-ups, which cost far more than the heartbeats do.
fn coarsen(due: Instant, now: Instant, origin: Instant) -> Instant {
    let slack = (due.saturating_duration_since(now).as_millis() / 8).min(256);
    let Some(power) = slack.checked_ilog2() else { return due };
    let since_origin = due.saturating_duration_since(origin).as_millis() as u64 + 1;
    origin + Duration::from_millis(since_origin.next_multiple_of(1 << power))
}

impl Entry {
    fn make_ready(&mut self, token: Token, ready: &mut Vec<Token>) {
        if !std::mem::replace(&mut self.is_ready, true) {
            ready.push(token);
        }
    }
}

/// Dropping the services fails whoever waits on them, also when the loop's thread panics.
impl Drop for EventLoop {
    fn drop(&mut self) {
        let mut mail = self.mailbox.mail.lock();
        (mail.fate, mail.asleep) = (Fate::Stop, false);
        let never_started = std::mem::take(&mut mail.spawned);
        drop(mail);
        drop(never_started);
    }
}
