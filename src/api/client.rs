//! The two kinds of client.

use super::blocking::Deadline;
use super::protocols::Randomness;
use super::runtime::Runtime;
use super::traits::Sealed;
use super::{Channel, IConnection, Outbound, protocols};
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
use crate::shared::{self, Inbox, Outbox, Pairs};
use crate::stats::Stats;
use crate::wake::Wait;
use crate::wire::Ending;
use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

/// A client whose sends return as soon as the message is queued. Most engines use this kind, with one for each other
/// worker.
///
/// "Async" means that a send does not wait for the server. The client needs no async runtime, and has blocking, `try_`
/// and `async` calls. It batches messages by itself. Send through a [`Channel`] for the most speed, or through
/// [`Outbound`] to share the client among threads.
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect_async(server.local_addr())?;
/// for word in ["one", "two", "three"] {
///     client.send(TaskMessage::new(TaskId(1), TaskId(7), word))?;
/// }
/// // Only `flush` or `close` tells that the messages have arrived.
/// client.close(Duration::from_secs(30))?;
/// assert_eq!(server.stats().messages, 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Clones share one [session](crate::Context#terms). If the last clone and the last of its channels are dropped without
/// `close`, the queued messages are still delivered, and then the consumers get [`Lost`](crate::Lost).
#[derive(Clone)]
pub struct AsyncClient(pub(super) Arc<Core>, #[cfg(feature = "futures")] pub(super) super::sinks::SinkState);

/// A client whose sends return only when the server holds the message, so that each send takes a round trip.
///
/// Use it for rare messages whose arrival the sender has to know of. Cloning and dropping work as for an
/// [`AsyncClient`].
///
/// ```
/// use std::time::Duration;
/// use taskwire::{Context, IConnection, Outbound, TaskId, TaskMessage};
///
/// let context = Context::new()?;
/// let server = context.bind("127.0.0.1:0")?;
/// let queue = server.register_queue(TaskId(7))?;
///
/// let client = context.connect(server.local_addr())?;
/// client.send(TaskMessage::new(TaskId(1), TaskId(7), "commit 12"))?;
/// assert_eq!(server.stats().messages, 1);
/// client.close(Duration::from_secs(30))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client(pub(super) Arc<Core>);

impl AsyncClient {
    pub(super) fn new(core: Arc<Core>) -> Self {
        Self(
            core,
            #[cfg(feature = "futures")]
            Default::default(),
        )
    }

    /// Opens the [`Channel`] from `source` to `target`.
    ///
    /// The channel has the sole use of this pair of tasks, which is called a *lease*. Until it is finished or dropped,
    /// any other use of the pair on this client fails with [`Error::Leased`]. If [`Outbound::send`] has already used
    /// the pair, the channel continues behind those messages.
    ///
    /// If the server is at its [channel limit](crate::ServerConfig::max_channels), the new channel's sends wait for a
    /// place, or fail if unfinished channels keep them all. The call itself waits only if tens of thousands of channels
    /// have ended with nothing in them, and their consumers have yet to take those ends.
    pub fn channel(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        let writer = self.0.runtime.wait(Deadline::Never, |wait| self.0.pairs.lease(source, target, wait))?;
        Ok(Channel::new(writer, self.0.clone()))
    }
}

/// What a send waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Success {
    Queued,
    Confirmed,
}

impl Success {
    fn confirmation(self) -> Option<Vec<Mark>> {
        (self == Self::Confirmed).then(Vec::new)
    }
}

/// One session, shared by all its handles.
pub(super) struct Core {
    pub pairs: Pairs,
    pub runtime: Arc<Runtime>,
    /// `None` for a local client.
    address: Option<Address>,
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
        let connection = shared::Connection {
            server: named(&config.link.worker),
            turn: wakers.turn.clone(),
            // Handing a message over costs less than waking another thread to do so.
            write_soon: wakers.write_now.clone(),
            write_now: wakers.write_now.clone(),
            gather: if runtime.is_manual { Duration::ZERO } else { config.gather },
            has_checksums: false,
            is_local: true,
        };
        let outbox = Outbox::new(&config, connection, runtime.pool.clone(), runtime.clock.clone());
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
        match runtime.wait(deadline, outbox.begin_close()) {
            // Nothing is given up: the client goes on draining, and a later call has the outcome.
            Err(Error::WouldDeadlock) => Err(FlushError::new(Error::WouldDeadlock, Shortfall::default())),
            waited => outbox.conclude_close(waited),
        }
    }

    /// Repeats `push` until a message of `len` bytes is queued.
    pub fn wait_for_room(
        &self,
        len: usize,
        deadline: Deadline,
        mut push: impl FnMut(Wait<'_>) -> Poll<Result<(), Error>>,
    ) -> Result<(), Error> {
        let outcome = self.runtime.wait(deadline, &mut push);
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
    fn send(&self, message: TaskMessage, success: Success, deadline: Deadline) -> Result<(), SendError> {
        if success == Success::Queued && self.pairs.append(&message) {
            return Ok(());
        }
        self.send_slowly(message, success, deadline)
    }

    #[inline(never)]
    fn send_slowly(&self, message: TaskMessage, success: Success, deadline: Deadline) -> Result<(), SendError> {
        let mut confirm = success.confirmation();
        match self.queue(&message, &mut confirm, deadline) {
            Ok(()) => self.await_confirmation(confirm, Some(message.target()), deadline),
            Err(error) => Err(self.not_sent(error, message)),
        }
    }

    fn send_batch(&self, mut messages: Vec<TaskMessage>, success: Success) -> Result<(), SendError<Vec<TaskMessage>>> {
        let mut confirm = success.confirmation();
        for (index, message) in messages.iter().enumerate() {
            if let Err(error) = self.queue(message, &mut confirm, Deadline::Never) {
                let task = Some(message.target());
                return Err(self.outbox().explain(SendError::not_sent(error, messages.split_off(index)), task));
            }
        }
        self.await_confirmation(confirm, None, Deadline::Never)
    }

    fn queue(&self, message: &TaskMessage, confirm: &mut Option<Vec<Mark>>, deadline: Deadline) -> Result<(), Error> {
        if confirm.is_some() && self.runtime.is_driven_by_this_thread() {
            return Err(Error::WouldDeadlock);
        }
        self.wait_for_room(message.payload().len(), deadline, |wait| self.pairs.push(message, confirm.as_mut(), wait))
    }

    fn await_confirmation<T>(
        &self,
        confirm: Option<Vec<Mark>>,
        task: Option<TaskId>,
        deadline: Deadline,
    ) -> Result<(), SendError<T>> {
        let Some(mut marks) = confirm else { return Ok(()) };
        self.runtime
            .wait(deadline, |wait| self.outbox().poll_confirmed(&mut marks, wait))
            .map_err(|error| self.unconfirmed(error, task))
    }

    pub fn not_sent(&self, error: Error, message: TaskMessage) -> SendError {
        let task = Some(message.target());
        self.outbox().explain(SendError::not_sent(error, message), task)
    }

    pub fn unconfirmed<T>(&self, error: Error, task: Option<TaskId>) -> SendError<T> {
        self.outbox().explain(SendError::unconfirmed(error), task)
    }

    fn flush(&self, timeout: Duration) -> Result<(), FlushError> {
        let mut marks = self.outbox().with(|sender, _| sender.mark_all());
        let waited = self.runtime.wait(Deadline::after(timeout), |wait| self.outbox().poll_confirmed(&mut marks, wait));
        self.outbox().look(|sender| sender.conclude_flush(waited))
    }
}

/// A sender that panics drops its client too, and that must not look like a clean end.
impl Drop for Core {
    fn drop(&mut self) {
        self.outbox().drain(&Ending::Lost(LostReason::Abandoned));
    }
}

macro_rules! client {
    ($client:ident, $success:expr) => {
        impl Sealed for $client {}

        impl IConnection for $client {
            fn available(&self, task: TaskId) -> bool {
                self.0.outbox().is_available(task)
            }

            fn close(&self, timeout: Duration) -> Result<(), FlushError> {
                Core::close(&self.0.runtime, self.0.outbox(), Deadline::after(timeout))
            }

            fn is_closed(&self) -> bool {
                !self.0.outbox().look(|sender| sender.is_open())
            }

            fn stats(&self) -> Stats {
                self.0.outbox().look(|sender| sender.stats(self.0.runtime.clock.now()))
            }
        }

        impl Outbound for $client {
            #[inline]
            fn send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, $success, Deadline::Never)
            }

            #[inline]
            fn try_send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, Success::Queued, Deadline::Now)
            }

            fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError> {
                self.0.send(message, $success, Deadline::after(timeout))
            }

            fn send_batch(&self, messages: Vec<TaskMessage>) -> Result<(), SendError<Vec<TaskMessage>>> {
                self.0.send_batch(messages, $success)
            }

            fn flush(&self, timeout: Duration) -> Result<(), FlushError> {
                self.0.flush(timeout)
            }
        }

        impl fmt::Debug for $client {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let address = self.0.address.as_ref().map_or("local".into(), Address::to_string);
                f.debug_struct(stringify!($client)).field("server", &address).finish_non_exhaustive()
            }
        }
    };
}

client!(AsyncClient, Success::Queued);
client!(Client, Success::Confirmed);

/// For the simulation.
#[cfg(feature = "unstable-internals")]
impl AsyncClient {
    pub(crate) fn simulated(runtime: &Arc<Runtime>, outbox: Arc<Outbox>) -> Self {
        Self::new(Core::new(runtime, outbox, None))
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        self.0.outbox()
    }

    pub(crate) fn confirming(&self) -> Client {
        Client(self.0.clone())
    }
}
