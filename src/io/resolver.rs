//! Looks names up off the I/O threads.

use super::system::interface_index;
use crate::address::{Address, Form};
use crate::config::Resolve;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV6};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

/// A look-up cannot be cancelled, so this bounds the threads that hang on one name at a time.
const MOST_THREADS_PER_NAME: usize = 4;

/// Filled in once, before the waker that came with the question is woken.
pub(crate) type Answer = Arc<OnceLock<Result<Vec<SocketAddr>, String>>>;

/// Each name that is being looked up has a short-lived thread of its own, so one that hangs delays no other.
#[derive(Clone)]
pub(crate) struct Resolver {
    resolve: Resolve,
    running: Arc<Mutex<HashMap<String, Lookup>>>,
}

#[derive(Default)]
struct Lookup {
    answer: Answer,
    askers: Vec<Waker>,
    /// When each of its threads began. The first to finish answers for all.
    threads: Vec<Instant>,
}

impl Resolver {
    pub fn new(resolve: Resolve) -> Self {
        Self { resolve, running: Arc::default() }
    }

    /// Looks `address` up on this thread, which only a name can block. The list is never empty.
    pub fn resolve_now(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        match &address.0 {
            Form::Literal(address) => Ok(vec![*address]),
            Form::Scoped(ip, name, port) => Ok(vec![SocketAddrV6::new(*ip, *port, 0, interface_index(name)?).into()]),
            Form::Name(name) => self.look_up(name),
        }
    }

    fn look_up(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        match catch_unwind(AssertUnwindSafe(|| (self.resolve)(name))) {
            Ok(Ok(addresses)) if addresses.is_empty() => Err(io::Error::other("the name has no address")),
            Ok(outcome) => outcome,
            Err(_) => Err(io::Error::other("the resolver panicked")),
        }
    }

    /// Joins the look-up of `name` that is under way, and starts another if there is none younger than `patience`.
    pub fn ask(&self, name: &str, asker: &Waker, patience: Duration, now: Instant) -> Answer {
        let mut running = self.running.lock();
        let Lookup { answer, askers, threads } = running.entry(name.to_owned()).or_default();
        if !askers.iter().any(|other| other.will_wake(asker)) {
            askers.push(asker.clone());
        }
        let needs_thread =
            threads.len() < MOST_THREADS_PER_NAME && threads.last().is_none_or(|began| now >= *began + patience);
        threads.extend(needs_thread.then_some(now));
        let answer = answer.clone();
        drop(running);
        if needs_thread {
            let (resolver, owned, slot) = (self.clone(), name.to_owned(), answer.clone());
            let thread = std::thread::Builder::new().name("taskwire-resolve".into());
            if let Err(error) = thread.spawn(move || resolver.answer(&owned, &slot, resolver.look_up(&owned))) {
                self.answer(name, &answer, Err(error));
            }
        }
        answer
    }

    fn answer(&self, name: &str, answer: &Answer, outcome: io::Result<Vec<SocketAddr>>) {
        let outcome = outcome.map_err(|error| format!("cannot resolve {name}: {error}"));
        let mut running = self.running.lock();
        // A thread that was overtaken has an old answer, which must not end a later look-up.
        let lookup = answer.set(outcome).ok().and_then(|()| running.remove(name));
        drop(running);
        lookup.into_iter().flat_map(|lookup| lookup.askers).for_each(Waker::wake);
    }
}
