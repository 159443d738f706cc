//! Joins the rules to queues and a clock.

use super::state::State;
use super::{AlignerConfig, Barrier, Event, Input};
use crate::api::{Reading, note_async_consumer};
use crate::clock::Clock;
use crate::{RecvError, Selected, Selector, TaskId, TaskQueue};
use std::fmt;
use std::time::{Duration, Instant};

/// Without a target, a barrier can wait for minutes behind a slow task's backlog.
const TARGET_DELAY: Duration = Duration::from_millis(100);

/// Reads a task's queues, and tells the task when to take its snapshot for a checkpoint.
///
/// A task with several inputs gets a checkpoint's [`Barrier`] on each of them at a different time. The aligner stops
/// reading each input at its barrier, and yields [`Event::Snapshot`] when the last one has arrived. It also handles
/// unaligned checkpoints, and combines the inputs' progress in event time. `docs/checkpoints.md` explains these.
///
/// ```
/// use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
/// use taskwire::{Context, TaskId};
///
/// let server = Context::new()?.bind("127.0.0.1:0")?;
/// let sources = [TaskId(1), TaskId(2)];
/// let mut aligner = Aligner::new(AlignerConfig::new());
/// aligner.add_queue(&server.register_queue(TaskId(7))?, sources);
///
/// let client = server.local_client();
/// for source in sources {
///     let mut channel = client.channel(source, TaskId(7))?;
///     channel.send(b"before")?;
///     channel.send_marker(&Barrier::new(1).encode())?;
///     channel.send(b"after")?;
///     channel.finish()?;
/// }
///
/// let (mut count, mut snapshot) = (0, None);
/// loop {
///     match aligner.recv()? {
///         Event::Batch(batch) => count += batch.len(),
///         Event::Snapshot { .. } => snapshot = Some(count),
///         Event::Lost(lost) => return Err(lost.reason().clone().into()),
///         Event::Finished => break,
///         _ => {}
///     }
/// }
/// assert_eq!((snapshot, count), (Some(2), 4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It has to be the only reader of its queues. Dropping it lets the inputs that it has stopped flow again.
pub struct Aligner {
    queues: Vec<Queue>,
    /// For the queue at index `i`, the key `2 * i` has its deliveries, and the next one the close of its server.
    selector: Selector,
    /// How many more deliveries to take before the next [`survey`](Self::survey).
    until_survey: usize,
    state: State,
    timeout: Option<Duration>,
    /// When the last checkpoint that started has to stop aligning.
    deadline: Option<(Barrier, Instant)>,
    /// That of its queues, which may be simulated. A caller's own timeout is always in real time.
    clock: Clock,
}

struct Queue {
    task: TaskId,
    /// `None` once it is closed and drained.
    handle: Option<TaskQueue>,
    reading: Reading,
    /// Whether its server has closed. A held marker keeps it from draining.
    is_closed: bool,
}

impl Aligner {
    /// An aligner with no queue yet.
    pub fn new(config: AlignerConfig) -> Self {
        Self {
            queues: Vec::new(),
            selector: Selector::new(),
            until_survey: 0,
            state: State::new(config.max_in_flight),
            timeout: config.timeout,
            deadline: None,
            clock: Clock::default(),
        }
    }

    /// Starts reading `queue`, of which it keeps a clone, and declares one input for each task in `sources`.
    ///
    /// A queue without a [target delay](crate::QueueConfig::target_delay) has one of 100 ms from the next receive on.
    ///
    /// If it already reads a queue of the same task, this one replaces it. An input whose channel in the old queue has
    /// not ended is then lost, with the checkpoint that is under way. Name it in `sources` to go on with a new channel.
    pub fn add_queue(&mut self, queue: &TaskQueue, sources: impl IntoIterator<Item = TaskId>) {
        self.clock = queue.clock();
        queue.default_target_delay(TARGET_DELAY);
        let task = queue.task();
        let index = self.queues.iter().position(|known| known.task == task).unwrap_or(self.queues.len());
        self.move_here();
        let new = Queue { task, handle: Some(queue.clone()), reading: queue.read_here(), is_closed: false };
        match self.queues.get_mut(index) {
            Some(old) => {
                if old.handle.as_ref().is_some_and(|old| !old.is_same_as(queue)) {
                    self.state.on_replaced(task);
                }
                *old = new;
            }
            None => self.queues.push(new),
        }
        self.selector.insert(2 * index, queue);
        self.selector.insert_closing(2 * index + 1, queue);
        sources.into_iter().for_each(|source| self.state.add_input(Input::new(source, task), false));
    }

    /// Declares one more input of a queue. Checkpoints and progress wait for it from now on.
    ///
    /// For an input that has ended or is lost, this declares that a new channel will follow. Call it right after that
    /// [`End`](Event::End) or [`Lost`](Event::Lost), before the next receive. Otherwise a checkpoint can complete
    /// without waiting for the new channel.
    ///
    /// With unaligned checkpoints, also call it at the start for each input that may have more than one channel in turn.
    /// Such a checkpoint does not wait for the `End` of any other input that has finished.
    pub fn add_input(&mut self, input: Input) {
        self.state.add_input(input, true);
        self.until_survey = 0;
    }

    /// Goes on without `input`, even if it is lost. Whatever it still delivers is [`Undeclared`](Event::Undeclared).
    pub fn remove_input(&mut self, input: Input) {
        self.state.remove_input(input);
    }

    /// Lets [`Event::Progress`] advance without `input`, until that input's next message or progress. Checkpoints still
    /// wait for it.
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
            self.accept(self.selector.try_recv()?);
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
        note_async_consumer();
        loop {
            if let Some(event) = self.next_event() {
                return Ok(event);
            }
            let selected = self.selector.recv_async().await?;
            self.accept(selected);
        }
    }

    /// When the checkpoint that is being aligned reaches its [`timeout`](AlignerConfig::timeout). It is `None` if none
    /// is being aligned, or no timeout is set.
    ///
    /// A new deadline always comes with an [`Event::Started`], so none can appear while a receive waits.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|&(barrier, _)| self.state.aligning() == Some(barrier)).map(|(_, deadline)| deadline)
    }

    /// Turns the checkpoint that is being aligned into an unaligned one, as its timeout would. If none is being
    /// aligned, it does nothing.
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
                Some(first) => self.selector.recv_timeout(first),
                None => self.selector.recv(),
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

    /// All its queues have one thread, so the first tells.
    fn move_here(&mut self) {
        _ = self.queues.iter_mut().all(|queue| queue.reading.move_here());
    }

    fn next_event(&mut self) -> Option<Event> {
        self.move_here();
        if self.deadline().is_some_and(|deadline| self.clock.now() >= deadline) {
            self.state.stop_aligning();
        }
        let event = self.state.next_event().or_else(|| {
            self.survey();
            self.state.next_event()
        })?;
        match event {
            Event::Started(barrier) => {
                self.deadline =
                    self.timeout.and_then(|timeout| Some((barrier, self.clock.now().checked_add(timeout)?)));
            }
            Event::Snapshot { .. } => self.until_survey = 0,
            _ => {}
        }
        Some(event)
    }

    /// Looks into the queues for what no delivery would tell in time: that an input has finished, or will never come.
    /// That takes a step for each channel, so it is done once in as many deliveries.
    fn survey(&mut self) {
        if self.until_survey > 0 {
            return;
        }
        self.until_survey = if self.state.wants_backlogs() { self.queues.len() } else { usize::MAX };
        for queue in &self.queues {
            if queue.is_closed || self.state.wants_backlogs() {
                let backlogs = queue.handle.as_ref().map(TaskQueue::backlogs);
                // One that has just drained is left to its `Closed`.
                let is_closed = queue.is_closed && backlogs.as_ref().is_none_or(|backlogs| !backlogs.is_empty());
                let backlogs = backlogs.unwrap_or_default();
                self.until_survey = self.until_survey.saturating_add(backlogs.len().saturating_sub(1));
                self.state.on_backlogs(queue.task, backlogs, is_closed);
            }
        }
    }

    fn accept(&mut self, (key, selected): (usize, Selected)) {
        let queue = &mut self.queues[key / 2];
        self.until_survey = self.until_survey.saturating_sub(1);
        match selected {
            Selected::Delivery(delivery) => self.state.on_delivery(queue.task, delivery),
            Selected::Closed if key % 2 == 1 => (queue.is_closed, self.until_survey) = (true, 0),
            Selected::Closed => {
                (queue.handle, queue.is_closed) = (None, true);
                self.state.on_closed(queue.task);
            }
            Selected::Control(_) => unreachable!("the selector has no control queue"),
        }
    }
}

impl fmt::Debug for Aligner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Aligner")
            .field("queues", &Vec::from_iter(self.queues.iter().map(|queue| queue.task)))
            .field("aligning", &self.state.aligning())
            .finish_non_exhaustive()
    }
}
