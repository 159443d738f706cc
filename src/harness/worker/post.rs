//! The supervisor's outgoing messages. It never waits for room, since it alone reads the control queue.

use crate::harness::control::Message;
use crate::harness::flow::links::Links;
use crate::{Outbound, TaskId};
use std::collections::{BTreeMap, HashMap};
use std::mem::{Discriminant, discriminant};

/// A message replaces an unsent one on the same subject, which bounds what gathers for a worker that is away.
type Subject = (Discriminant<Message>, Option<TaskId>);

#[derive(Default)]
pub struct Post(BTreeMap<usize, HashMap<Subject, Message>>);

impl Post {
    pub fn queue(&mut self, worker: usize, message: Message) {
        self.0.entry(worker).or_default().insert((discriminant(&message), message.task()), message);
    }

    pub fn take_for(&mut self, worker: usize) -> Vec<Message> {
        self.0.remove(&worker).into_iter().flat_map(HashMap::into_values).collect()
    }

    pub fn forget_attempt(&mut self) {
        self.0.values_mut().for_each(|unsent| unsent.retain(|_, message| !message.is_of_one_attempt()));
    }

    /// Sends what there is room for. Says whether anything is left. `is_current` is false for a worker that may be a
    /// released one.
    pub fn send(&mut self, links: &Links, attempt: u64, is_current: impl Fn(usize) -> bool) -> bool {
        self.0.retain(|worker, unsent| {
            let Some(link) = links.get(worker) else { return true };
            let client = link.session().client;
            unsent.retain(|_, message| {
                let readable = if is_current(*worker) { Some(message.clone()) } else { message.for_released_worker() };
                readable.is_some_and(|message| client.try_send(message.to_wire(attempt)).is_err())
            });
            !unsent.is_empty()
        });
        !self.0.is_empty()
    }
}
