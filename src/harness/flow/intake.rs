//! Turns what a task's queue in the transport delivers into batches and signals.

use super::bundle::{DONE, NOT_DONE, Signal};
use super::succession::Succession;
use crate::checkpoint::{Aligner, AlignerConfig, Event};
use crate::{Batch, Delivery, RecvError, TaskId, TaskQueue};
use parking_lot::Mutex;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

/// Clones take turns at one queue.
#[derive(Clone)]
pub enum Intake {
    Plain(TaskQueue, Arc<Mutex<Succession>>),
    /// With checkpoints. The id is that of the task itself.
    Aligned(TaskId, Arc<Mutex<NextEvent>>),
}

/// It owns the aligner and hands it back, since the aligner's own future would borrow it.
type NextEvent = Pin<Box<dyn Future<Output = (Result<Event, RecvError>, Aligner)> + Send>>;

fn next_event(mut aligner: Aligner) -> NextEvent {
    Box::pin(async move { (aligner.recv_async().await, aligner) })
}

pub enum Arrival {
    Batch(Batch),
    Signal(TaskId, Signal),
}

impl Intake {
    pub fn plain(queue: TaskQueue) -> Self {
        Self::Plain(queue, Arc::default())
    }

    pub fn aligned(task: TaskId, queue: &TaskQueue, sources: Vec<TaskId>) -> Self {
        let mut aligner = Aligner::new(AlignerConfig::new());
        aligner.add_queue(queue, sources);
        Self::Aligned(task, Arc::new(Mutex::new(next_event(aligner))))
    }

    /// A lost channel never counts as an end. Its worker has either gone, which the supervisor learns from its own
    /// client, or has opened a new channel long ago, while the old session was still lingering here.
    pub fn poll(&self, context: &mut Context) -> Poll<Arrival> {
        loop {
            let arrival = match self {
                Self::Plain(queue, succession) => {
                    ready!(queue.poll_recv(context)).map(|delivery| of_delivery(delivery, &mut succession.lock()))
                }
                Self::Aligned(task, next) => {
                    let mut next = next.lock();
                    let (event, aligner) = ready!(next.as_mut().poll(context));
                    *next = next_event(aligner);
                    event.map(|event| of_event(event, *task))
                }
            };
            match arrival {
                Ok(Some(arrival)) => return Poll::Ready(arrival),
                Ok(None) => {}
                // The server has closed. It does so only when the worker ends, which wakes every waiter.
                Err(_) => return Poll::Pending,
            }
        }
    }
}

fn of_delivery(delivery: Delivery, succession: &mut Succession) -> Option<Arrival> {
    let (source, is_current) = (delivery.source(), succession.admits(&delivery));
    let signal = match delivery {
        _ if !is_current => return None,
        Delivery::Batch(batch) => return Some(Arrival::Batch(batch)),
        Delivery::Progress(progress) => Signal::Progress(progress.time()),
        Delivery::Marker(marker) if marker.payload() == DONE => Signal::Done,
        // A source that is still done says so again on each new channel.
        Delivery::Marker(marker) if marker.payload() == NOT_DONE || Succession::is_opening(&marker) => Signal::NotDone,
        Delivery::End(_) => Signal::End,
        _ => return None,
    };
    Some(Arrival::Signal(source, signal))
}

/// The execute queue keeps the order, so the aligner can be read on before the snapshot is made.
fn of_event(event: Event, task: TaskId) -> Option<Arrival> {
    match event {
        Event::Batch(batch) => Some(Arrival::Batch(batch)),
        Event::Progress(time) => Some(Arrival::Signal(task, Signal::Progress(time))),
        Event::Snapshot { barrier, .. } => Some(Arrival::Signal(task, Signal::Barrier(barrier))),
        Event::Other(Delivery::Marker(marker)) if marker.payload() == DONE => {
            Some(Arrival::Signal(marker.source(), Signal::Done))
        }
        Event::End(end) => Some(Arrival::Signal(end.source(), Signal::End)),
        _ => None,
    }
}
