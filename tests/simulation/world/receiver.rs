//! A worker with one server, and the tasks that consume from it.

use super::aligning::Aligning;
use super::ledger::Ledger;
use super::sessions::Sessions;
use super::settings::Settings;
use crate::calls::{context, once};
use std::task::Poll;
use taskwire::internals::network::{Network, Signal};
use taskwire::{ControlQueue, Delivery, IConnection, Marker, RecvError, Server, Stats, TaskId, TaskQueue};

/// The reader of one queue.
#[derive(Default)]
pub struct Reader {
    pub is_stalled: bool,
    has_seen_the_end: bool,
    signal: Signal,
}

impl Reader {
    fn is_ready(&self) -> bool {
        !self.is_stalled && !self.has_seen_the_end && self.signal.is_raised()
    }

    /// One that waits and has not been woken must find nothing.
    fn take<T>(&mut self, is_live: bool, recv: impl FnOnce(&Signal) -> Poll<Result<T, RecvError>>) -> Option<T> {
        let was_woken = self.signal.take();
        let Poll::Ready(taken) = recv(&self.signal) else { return None };
        assert!(was_woken, "a consumer had something to take and was not woken");
        self.signal.raise();
        self.has_seen_the_end = taken.is_err();
        assert!(!(self.has_seen_the_end && is_live), "a queue closed before its server");
        taken.ok()
    }
}

#[derive(Default)]
pub struct Consumer {
    pub reader: Reader,
    pub keeps_markers: bool,
    markers: Vec<Marker>,
    queue: Option<TaskQueue>,
    aligning: Option<Aligning>,
}

impl Consumer {
    pub fn is_consuming(&self) -> bool {
        self.queue.is_some() && !self.reader.is_stalled
    }

    pub fn release_markers(&mut self, ledger: &mut Ledger) {
        self.markers.drain(..).for_each(|marker| ledger[marker.source()].is_held = false);
    }
}

pub struct Receiver {
    /// By task.
    pub consumers: Vec<Consumer>,
    pub control: Reader,
    control_queue: ControlQueue,
    pub server: Server,
    pub sessions: Sessions,
    is_live: bool,
}

impl Receiver {
    pub fn start(network: &mut Network, settings: &Settings, epoch: u64) -> Self {
        let consumers = settings.tasks().map(|_| Consumer::default()).collect();
        let (sessions, control) = (Sessions::default(), Reader::default());
        let server = network.bind(settings.server(epoch, |link| link.on_event(sessions.hook()))).unwrap();
        Self { consumers, control, control_queue: server.control_queue(), server, sessions, is_live: true }
    }

    pub fn is_live(&self) -> bool {
        self.is_live
    }

    pub fn stats(&self) -> Stats {
        self.server.stats()
    }

    pub fn consumer(&mut self, task: TaskId) -> &mut Consumer {
        &mut self.consumers[task.0 as usize]
    }

    pub fn aligning(&self) -> Option<&Aligning> {
        self.consumers.iter().find_map(|consumer| consumer.aligning.as_ref())
    }

    pub fn aligning_mut(&mut self) -> Option<&mut Aligning> {
        self.consumers.iter_mut().find_map(|consumer| consumer.aligning.as_mut())
    }

    pub fn register(&mut self, task: TaskId, settings: &Settings) {
        if self.is_live && self.consumer(task).queue.is_none() {
            let queue = self.server.register_queue_with(task, settings.queue.clone()).unwrap();
            let consumer = self.consumer(task);
            let signal = consumer.reader.signal.clone();
            consumer.aligning = settings.aligner_of(task).map(|it| Aligning::new(&queue, it.max_in_flight, signal));
            consumer.queue = Some(queue);
            consumer.reader.signal.raise();
        }
    }

    /// Its markers are kept, and must do no harm when they are dropped later.
    pub fn drop_queue(&mut self, task: TaskId, ledger: &mut Ledger) {
        if self.consumer(task).queue.is_some() {
            self.discard(task, ledger);
            let consumer = self.consumer(task);
            (consumer.queue, consumer.aligning) = (None, None);
        }
    }

    fn discard(&self, task: TaskId, ledger: &mut Ledger) {
        for channel in self.stats().channels.iter().filter(|channel| channel.target == task) {
            ledger[channel.source].is_discarded = true;
        }
    }

    /// Closes the server, unless it has crashed already.
    pub fn close(&mut self, ledger: &mut Ledger) {
        _ = once(self.server.close_async());
        self.is_live = false;
        self.aligning_mut().into_iter().for_each(|aligning| aligning.is_closed = true);
        for (task, _) in (0..).zip(&self.consumers).filter(|(_, consumer)| consumer.queue.is_none()) {
            self.discard(TaskId(task), ledger);
        }
    }

    pub fn has_ended(&self) -> bool {
        !self.is_live
            && once(self.server.close_async()).is_ready()
            && self.control.has_seen_the_end
            && self.consumers.iter().all(|consumer| consumer.queue.is_none() || consumer.reader.has_seen_the_end)
    }

    /// Lets each reader that is ready receive once. Says whether there was one.
    pub fn act(&mut self, ledger: &mut Ledger) -> bool {
        let mut acted = self.control.is_ready();
        if acted
            && let Some(message) =
                self.control.take(self.is_live, |signal| self.control_queue.poll_recv(&mut context(signal)))
        {
            ledger.deliver_control(&message);
        }
        for task in 0..self.consumers.len() {
            if self.consumers[task].queue.is_some() && self.consumers[task].reader.is_ready() {
                self.receive(TaskId(task as u32), ledger);
                acted = true;
            }
        }
        acted
    }

    /// Receives once, whether or not the consumer is stalled or has been woken.
    pub fn receive(&mut self, task: TaskId, ledger: &mut Ledger) {
        let is_live = self.is_live;
        let Consumer { reader, keeps_markers, markers, queue: Some(queue), aligning } = self.consumer(task) else {
            return;
        };
        let taken = if let Some(aligning) = aligning {
            aligning.learn_inputs(ledger);
            reader.take(is_live, |_| aligning.poll_recv(ledger)).flatten()
        } else {
            reader.take(is_live, |signal| queue.poll_recv(&mut context(signal)))
        };
        let Some(delivery) = taken else { return };
        ledger.deliver(task, &delivery);
        if let (Delivery::Marker(marker), true) = (delivery, *keeps_markers) {
            ledger[marker.source()].is_held = true;
            markers.push(marker);
        }
    }

    pub fn describe(&self) -> String {
        let consuming: Vec<_> = self.consumers.iter().map(Consumer::is_consuming).collect();
        format!("server (live: {}, consuming: {consuming:?}): {:?}", self.is_live, self.stats())
    }
}
