//! A lock that a future can hold while it waits, handed on in the order of asking.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

pub(super) struct Turns<T>(Mutex<Line<T>>);

struct Line<T> {
    /// `None` while someone has the turn.
    value: Option<T>,
    waiting: BTreeMap<u64, Waker>,
    next_ticket: u64,
}

/// A place in the line. Dropping it hands the turn on.
pub(super) struct Turn<'a, T> {
    turns: &'a Turns<T>,
    ticket: u64,
    value: Option<T>,
}

impl<T> Turns<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Line { value: Some(value), waiting: BTreeMap::new(), next_ticket: 0 }))
    }

    pub fn join(&self) -> Turn<'_, T> {
        let mut line = self.0.lock();
        line.next_ticket += 1;
        Turn { turns: self, ticket: line.next_ticket, value: None }
    }
}

impl<T> Turn<'_, T> {
    /// Waits until all who are ahead have left. Call it once.
    pub async fn wait(&mut self) -> &mut T {
        let value = poll_fn(|context| {
            let mut line = self.turns.0.lock();
            let is_first = line.waiting.first_key_value().is_none_or(|(first, _)| self.ticket <= *first);
            let (outcome, _replaced) = match line.value.take_if(|_| is_first) {
                Some(value) => (Poll::Ready(value), line.waiting.remove(&self.ticket)),
                None => (Poll::Pending, line.waiting.insert(self.ticket, context.waker().clone())),
            };
            // A waker's destructor can drop a task that has a turn.
            drop(line);
            outcome
        });
        let value = value.await;
        self.value.insert(value)
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        let mut line = self.turns.0.lock();
        let _own = line.waiting.remove(&self.ticket);
        line.value = line.value.take().or(self.value.take());
        let next = line.waiting.values().next().filter(|_| line.value.is_some()).cloned();
        drop(line);
        next.into_iter().for_each(Waker::wake);
    }
}
