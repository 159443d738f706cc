//! Looks names up off the I/O threads.

use crate::config::Resolve;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

/// Filled in once, before the waker that came with the question is woken.
pub(crate) type Answer = Arc<OnceLock<Result<Vec<SocketAddr>, String>>>;

/// Each name that is being looked up has one short-lived thread, so one that hangs delays no other.
#[derive(Clone)]
pub(crate) struct Resolver {
    resolve: Resolve,
    running: Arc<Mutex<HashMap<String, Lookup>>>,
}

#[derive(Default)]
struct Lookup {
    answer: Answer,
    askers: Vec<Waker>,
}

impl Resolver {
    pub fn new(resolve: Resolve) -> Self {
        Self { resolve, running: Arc::default() }
    }

    /// Looks `name` up on this thread. The list is never empty.
    pub fn resolve_now(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        match catch_unwind(AssertUnwindSafe(|| (self.resolve)(name))) {
            Ok(Ok(addresses)) if addresses.is_empty() => Err(io::Error::other("the name has no address")),
            Ok(outcome) => outcome,
            Err(_) => Err(io::Error::other("the resolver panicked")),
        }
    }

    pub fn ask(&self, name: &str, asker: &Waker) -> Answer {
        let mut running = self.running.lock();
        let is_first = !running.contains_key(name);
        let lookup = running.entry(name.to_owned()).or_default();
        lookup.askers.push(asker.clone());
        let answer = lookup.answer.clone();
        drop(running);
        if is_first {
            let (resolver, owned) = (self.clone(), name.to_owned());
            let thread = std::thread::Builder::new().name("taskwire-resolve".into());
            if let Err(error) = thread.spawn(move || resolver.answer(&owned, resolver.resolve_now(&owned))) {
                self.answer(name, Err(error));
            }
        }
        answer
    }

    fn answer(&self, name: &str, outcome: io::Result<Vec<SocketAddr>>) {
        let Some(Lookup { answer, askers }) = self.running.lock().remove(name) else { return };
        answer.get_or_init(|| outcome.map_err(|error| format!("cannot resolve {name}: {error}")));
        askers.into_iter().for_each(Waker::wake);
    }
}
