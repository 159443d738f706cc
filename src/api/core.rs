//! What all the handles of one client share.

use super::blocking::Deadline;
use super::protocols;
use super::protocols::Randomness;
use super::reading::lifting_targets;
use super::runtime::Runtime;
use crate::address::Address;
use crate::config::{ClientConfig, LinkConfig, Protocol};
use crate::endpoint::LocalLink;
use crate::error::{Error, FlushError, SendError, Shortfall};
use crate::id::TaskId;
use crate::io::{Connection, Tcp};
use crate::message::TaskMessage;
use crate::peer::{Facts, Peer};
use crate::proto::send::Mark;
use crate::reason::LostReason;
use crate::shared;
use crate::shared::{Inbox, Outbox, Pairs};
use crate::wake::Wait;
use crate::wire::Ending;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// What a send waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Success {
    Queued,
    Confirmed,
}

impl Success {
    fn confirmation(self) -> Option<Vec<Mark>> {
        (self == Self::Confirmed).then(Vec::new)
    }
}

/// Tells whether a task is the one whose queue `message` needs room in.
pub(super) fn is_queue_of(message: &TaskMessage) -> impl Fn(TaskId) -> bool + use<> {
    let target = (!message.is_control()).then(|| message.target());
    move |task| target == Some(task)
}

/// One session, shared by all its handles.
pub(super) struct Core {
    pub pairs: Pairs,
    pub runtime: Arc<Runtime>,
    /// `None` for a local client.
    pub address: Option<Address>,
}

impl Core {
    pub fn new(runtime: &Arc<Runtime>, outbox: Arc<Outbox>, address: Option<Address>) -> Arc<Self> {
        Arc::new(Self { pairs: Pairs::new(outbox), runtime: runtime.clone(), address })
    }

    pub fn dial(runtime: &Arc<Runtime>, address: Address, config: ClientConfig) -> Result<Arc<Self>, Error> {
        config.check()?;
        if address.port()? == 0 {
            return Err(address.invalid("port 0 cannot be dialled"));
        }
        if let Some(simulator) = &runtime.simulator {
            return Ok(Self::new(runtime, simulator.dial(runtime, &address, config)?, Some(address)));
        }
        let place = runtime.spawner.reserve();
        let wakers = place.wakers();
        let transport = Tcp::dialling(&address, &config, runtime.resolver()?, place.registrar(), wakers.turn.clone())?;
        let (outbox, endpoint) = protocols::client(runtime, Some(&address), config, wakers, Randomness::from_system()?);
        runtime.register(|registry| registry.add_client(&outbox))?;
        place.spawn(Connection { transport, endpoint });
        Ok(Self::new(runtime, outbox, Some(address)))
    }

    /// The caller has checked `config`.
    pub fn local(runtime: &Arc<Runtime>, inbox: &Arc<Inbox>, config: ClientConfig) -> Arc<Self> {
        let ((wakers, start), on_event) = (runtime.reserve_local(), config.link.on_event.clone());
        let config = config.link(inbox.config.link.clone()).protocol(Protocol::Native);
        let epoch = inbox.epoch();
        let named = |name: &Arc<str>| Peer::from(Facts { name: name.clone(), epoch, ..Facts::default() });
        let connection = (wakers.connection.clone(), named(&config.link.worker), true);
        let gather = if runtime.is_manual { Duration::ZERO } else { config.gather };
        let outbox = Outbox::new(&config, connection, gather, runtime.pool.clone(), runtime.clock.clone());
        if inbox.is_closing() || runtime.register(|registry| registry.add_client(&outbox)).is_err() {
            outbox.fail(&LostReason::ServerClosed);
            drop(shared::Attached(outbox.clone()));
        } else {
            match Randomness::from_system() {
                Ok(it) => {
                    start(LocalLink::new(outbox.clone(), inbox, (named(&config.name), it.secret), on_event, wakers))
                }
                Err(error) => {
                    outbox.fail(&LostReason::Other(error.to_string().into()));
                    drop(shared::Attached(outbox.clone()));
                }
            }
        }
        Self::new(runtime, outbox, None)
    }

    #[inline]
    pub fn outbox(&self) -> &Arc<Outbox> {
        &self.pairs.outbox
    }

    pub fn close(runtime: &Runtime, outbox: &Outbox, deadline: Deadline) -> Result<(), FlushError> {
        match runtime.wait(deadline, lifting_targets(outbox, |_| true, outbox.begin_close())) {
            // Nothing is given up: the client goes on draining, and a later call has the outcome.
            Err(Error::WouldDeadlock) => Err(FlushError::new(Error::WouldDeadlock, Shortfall::default())),
            waited => outbox.conclude_close(waited),
        }
    }

    /// Repeats an `attempt` that depends on the consumers of the tasks that are `awaited`.
    pub fn wait_for(
        &self,
        awaited: impl Fn(TaskId) -> bool,
        deadline: Deadline,
        attempt: impl FnMut(Wait<'_>) -> Poll<Result<(), Error>>,
    ) -> Result<(), Error> {
        self.runtime.wait(deadline, lifting_targets(self.outbox(), awaited, attempt))
    }

    /// Repeats `push` until a message of `len` bytes is queued.
    pub fn wait_for_room(
        &self,
        len: usize,
        awaited: impl Fn(TaskId) -> bool,
        deadline: Deadline,
        mut push: impl FnMut(Wait<'_>) -> Poll<Result<(), Error>>,
    ) -> Result<(), Error> {
        let outcome = self.wait_for(awaited, deadline, &mut push);
        // A caller that has waited only to learn the server's size limit does without, as a `try_` call would.
        if matches!(outcome, Err(Error::TimedOut | Error::WouldDeadlock))
            && len > LinkConfig::SMALLEST_MESSAGE_LIMIT
            && self.outbox().look(|sender| sender.is_awaiting_limits())
            && let Poll::Ready(pushed) = push(Wait::Never)
        {
            return pushed;
        }
        outcome
    }

    #[inline]
    pub fn send(&self, message: TaskMessage, success: Success, deadline: Deadline) -> Result<(), SendError> {
        if success == Success::Queued && self.pairs.append(&message) {
            return Ok(());
        }
        self.send_slowly(message, success, deadline)
    }

    #[inline(never)]
    fn send_slowly(&self, message: TaskMessage, success: Success, deadline: Deadline) -> Result<(), SendError> {
        let mut confirm = success.confirmation();
        match self.queue(&message, &mut confirm, deadline) {
            Ok(()) => self.await_confirmation(confirm, &[message], deadline),
            Err(error) => Err(self.not_sent(error, message)),
        }
    }

    pub fn send_batch(
        &self,
        mut messages: Vec<TaskMessage>,
        success: Success,
    ) -> Result<(), SendError<Vec<TaskMessage>>> {
        let mut confirm = success.confirmation();
        for (index, message) in messages.iter().enumerate() {
            if let Err(error) = self.queue(message, &mut confirm, Deadline::Never) {
                let task = Some(message.target());
                return Err(self.outbox().explain(SendError::not_sent(error, messages.split_off(index)), task));
            }
        }
        self.await_confirmation(confirm, &messages, Deadline::Never)
    }

    fn queue(&self, message: &TaskMessage, confirm: &mut Option<Vec<Mark>>, deadline: Deadline) -> Result<(), Error> {
        if confirm.is_some() && self.runtime.is_driven_by_this_thread() {
            return Err(Error::WouldDeadlock);
        }
        let (len, awaited) = (message.payload().len(), is_queue_of(message));
        self.wait_for_room(len, awaited, deadline, |wait| self.pairs.push(message, confirm.as_mut(), wait))
    }

    fn await_confirmation<T>(
        &self,
        confirm: Option<Vec<Mark>>,
        messages: &[TaskMessage],
        deadline: Deadline,
    ) -> Result<(), SendError<T>> {
        let Some(mut marks) = confirm else { return Ok(()) };
        let task = if let [only] = messages { Some(only.target()) } else { None };
        let awaited = |task| messages.iter().any(|message| is_queue_of(message)(task));
        self.wait_for(awaited, deadline, |wait| self.outbox().poll_confirmed(&mut marks, wait))
            .map_err(|error| self.unconfirmed(error, task))
    }

    pub fn not_sent(&self, error: Error, message: TaskMessage) -> SendError {
        let task = Some(message.target());
        self.outbox().explain(SendError::not_sent(error, message), task)
    }

    pub fn unconfirmed<T>(&self, error: Error, task: Option<TaskId>) -> SendError<T> {
        self.outbox().explain(SendError::unconfirmed(error), task)
    }

    pub fn flush(&self, timeout: Duration) -> Result<(), FlushError> {
        let mut marks = self.outbox().with(|sender, call| sender.mark_all(call));
        let waited =
            self.wait_for(|_| true, Deadline::after(timeout), |wait| self.outbox().poll_confirmed(&mut marks, wait));
        self.outbox().look(|sender| sender.conclude_flush(waited))
    }
}

/// A sender that panics drops its client too, and that must not look like a clean end.
impl Drop for Core {
    fn drop(&mut self) {
        self.outbox().drain(&Ending::Lost(LostReason::Abandoned));
    }
}
