//! The futures that run on the hosts.

use super::Host;
use crate::sim::Signal;
use std::cell::RefCell;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

/// The outcome of a future that [`Network::spawn`](super::Network::spawn) has started.
///
/// Awaiting it gives the future's output, or `None` if its host was killed first. Dropping it lets the future run on.
pub struct Task<T>(Rc<RefCell<Outcome<T>>>);

struct Outcome<T> {
    output: Option<T>,
    is_finished: bool,
    waiter: Option<Waker>,
}

impl<T> Task<T> {
    /// Whether the future has completed or was killed.
    pub fn is_finished(&self) -> bool {
        self.0.borrow().is_finished
    }
}

impl<T> Future for Task<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut outcome = self.0.borrow_mut();
        if outcome.is_finished {
            return Poll::Ready(outcome.output.take());
        }
        outcome.waiter = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("is_finished", &self.is_finished()).finish()
    }
}

/// Finishes its task when it is dropped, which it is whether the future completes or is killed.
struct Finisher<T>(Rc<RefCell<Outcome<T>>>);

impl<T> Finisher<T> {
    fn complete(self, output: T) {
        self.0.borrow_mut().output = Some(output);
    }
}

impl<T> Drop for Finisher<T> {
    fn drop(&mut self) {
        self.0.borrow_mut().is_finished = true;
        let waiter = self.0.borrow_mut().waiter.take();
        waiter.into_iter().for_each(Waker::wake);
    }
}

struct Running {
    host: Host,
    signal: Signal,
    future: Pin<Box<dyn Future<Output = ()>>>,
}

#[derive(Default)]
pub(super) struct Tasks(Vec<Running>);

impl Tasks {
    pub fn spawn<F: Future + 'static>(&mut self, host: Host, future: F) -> Task<F::Output> {
        let outcome = Rc::new(RefCell::new(Outcome { output: None, is_finished: false, waiter: None }));
        let finisher = Finisher(outcome.clone());
        let future = Box::pin(async move { finisher.complete(future.await) });
        self.0.push(Running { host, signal: Signal::default(), future });
        Task(outcome)
    }

    pub fn kill(&mut self, host: Host) {
        self.0.retain(|task| task.host != host);
    }

    /// Polls one of those that were woken, on a host that runs. Says whether there was one.
    pub fn poll_one(&mut self, random: &mut fastrand::Rng, runs: impl Fn(Host) -> bool) -> bool {
        let first = random.usize(..self.0.len().max(1));
        let is_ready = |&index: &usize| runs(self.0[index].host) && self.0[index].signal.take();
        let Some(index) = (first..self.0.len()).chain(0..first).find(is_ready) else { return false };
        let Running { signal, future, .. } = &mut self.0[index];
        if future.as_mut().poll(&mut Context::from_waker(signal.waker())).is_ready() {
            self.0.remove(index);
        }
        true
    }
}
