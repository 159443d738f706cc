//! Joins the rules to queues and a clock.

use super::state::State;
use super::{AlignerConfig, Barrier, Event, Input};
use crate::clock::Clock;
use crate::{RecvError, Selected, Selector, TaskId, TaskQueue};
use std::fmt;
use std::time::{Duration, Instant};

/// Reads a task's queues, and turns their deliveries into data, progress and checkpoints.
///
/// It has to be the only reader of its queues. Dropping it releases the channels that it holds. See the
/// [module's guide](super) for examples.
pub struct Aligner {
    queues: Selector,
    state: State,
    timeout: Option<Duration>,
    /// When the last checkpoint that started has to stop aligning.
    deadline: Option<(Barrier, Instant)>,
    /// That of its queues, which may be simulated. A caller's own timeout is always in real time.
    clock: Clock,
}

impl Aligner {
    /// An aligner with no queue yet.
    pub fn new(config: AlignerConfig) -> Self {
        Self {
            queues: Selector::new(),
            state: State::new(config.max_in_flight),
            timeout: config.timeout,
            deadline: None,
            clock: Clock::default(),
        }
    }

    /// Reads a clone of `queue`, and declares an input from each of `sources` to it.
    ///
    /// A queue is known by its task, so it replaces an earlier one of the same task.
    pub fn add_queue(&mut self, queue: &TaskQueue, sources: impl IntoIterator<Item = TaskId>) {
        self.clock = queue.clock();
        self.queues.insert(queue.task().0 as usize, queue);
        sources.into_iter().for_each(|source| self.add_input(Input::new(source, queue.task())));
    }

    /// Declares one more input of a queue. Checkpoints and progress wait for it from now on.
    ///
    /// For an input that has ended or is lost, it says that another channel follows. Call it on that very event: a
    /// checkpoint that completes while an input counts as ended has nothing of its next channel.
    pub fn add_input(&mut self, input: Input) {
        self.state.add_input(input);
    }

    /// Goes on without `input`, even if it is lost. Whatever it still delivers is [`Undeclared`](Event::Undeclared).
    pub fn remove_input(&mut self, input: Input) {
        self.state.remove_input(input);
    }

    /// Leaves `input` out of the least progress until its next message or progress. Checkpoints still wait for it.
    pub fn mark_idle(&mut self, input: Input) {
        self.state.mark_idle(input);
    }

    /// Takes the next event, and waits while there is none.
    ///
    /// It fails with [`RecvError::Closed`] once every queue has closed and is drained.
    pub fn recv(&mut self) -> Result<Event, RecvError> {
        self.recv_until(None)
    }

    /// Takes the next event if there is one now, or fails with [`RecvError::Empty`].
    pub fn try_recv(&mut self) -> Result<Event, RecvError> {
        loop {
            if let Some(event) = self.next_event() {
                return Ok(event);
            }
            self.accept(self.queues.try_recv()?);
        }
    }

    /// Like [`recv`](Self::recv), for at most `timeout`.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Event, RecvError> {
        self.recv_until(Instant::now().checked_add(timeout))
    }

    /// Like [`recv`](Self::recv), on any executor. Cancelling it loses nothing.
    ///
    /// It has no timer, so while the queues are quiet it sleeps through the [`deadline`](Self::deadline). Cancel it at
    /// that time, and call [`stop_aligning`](Self::stop_aligning).
    pub async fn recv_async(&mut self) -> Result<Event, RecvError> {
        loop {
            if let Some(event) = self.next_event() {
                return Ok(event);
            }
            let selected = self.queues.recv_async().await?;
            self.accept(selected);
        }
    }

    /// When the [`timeout`](AlignerConfig::timeout) ends the alignment that is under way, if there are both.
    ///
    /// A new deadline always comes with an [`Event::Started`], so none can appear while a receive waits.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|&(barrier, _)| self.state.aligning() == Some(barrier)).map(|(_, deadline)| deadline)
    }

    /// Has the checkpoint that is being aligned go on unaligned, as its timeout would. Without one it does nothing.
    pub fn stop_aligning(&mut self) {
        self.state.stop_aligning();
    }

    /// Gives up the checkpoint of `barrier` and all earlier ones, whether or not they have started here. Their channels
    /// flow again, and their barriers are ignored from now on.
    pub fn abandon(&mut self, barrier: Barrier) {
        self.state.abandon(barrier);
    }

    fn recv_until(&mut self, until: Option<Instant>) -> Result<Event, RecvError> {
        let mut is_late = false;
        loop {
            if let Some(event) = self.next_event() {
                return Ok(event);
            }
            if is_late {
                return Err(RecvError::TimedOut);
            }
            let to_deadline = self.deadline().map(|deadline| deadline.saturating_duration_since(self.clock.now()));
            let to_timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
            let selected = match to_deadline.into_iter().chain(to_timeout).min() {
                Some(first) => self.queues.recv_timeout(first),
                None => self.queues.recv(),
            };
            match selected {
                Ok(selected) => self.accept(selected),
                Err(RecvError::TimedOut) => {}
                Err(error) => return Err(error),
            }
            // Checked after a delivery too, since those that yield no event could keep coming.
            is_late = until.is_some_and(|until| Instant::now() >= until);
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        if self.deadline().is_some_and(|deadline| self.clock.now() >= deadline) {
            self.state.stop_aligning();
        }
        let event = self.state.next_event()?;
        if let Event::Started(barrier) = event {
            self.deadline = self.timeout.and_then(|timeout| Some((barrier, self.clock.now().checked_add(timeout)?)));
        }
        Some(event)
    }

    fn accept(&mut self, (key, selected): (usize, Selected)) {
        let target = TaskId(key as u32);
        match selected {
            Selected::Delivery(delivery) => self.state.on_delivery(target, delivery),
            Selected::Closed => self.state.on_closed(target),
            Selected::Control(_) => unreachable!("the selector has no control queue"),
        }
    }
}

impl fmt::Debug for Aligner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aligner")
            .field("queues", &self.queues)
            .field("aligning", &self.state.aligning())
            .finish_non_exhaustive()
    }
}
