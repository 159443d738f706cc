//! The two kinds of client.

use super::runtime::{Patience, Runtime};
use super::traits::Sealed;
use super::{Channel, IConnection, Outbound};
use crate::address::Address;
use crate::config::{ClientConfig, LinkConfig, Protocol};
use crate::endpoint::{ClientEndpoint, Endpoint, Host, LocalLink};
use crate::error::{Error, FlushError, SendError, Shortfall};
use crate::id::TaskId;
use crate::io::{Carrier, Dialler, client_layer};
use crate::message::TaskMessage;
use crate::pool::BufferPool;
use crate::queue::Wakes;
use crate::queue::outbound::{Flush, Outbox};
use crate::reason::LostReason;
use crate::stats::Stats;
use crate::wire::Ending;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

/// A client whose sends return once the message is queued. Messages are batched and pipelined by themselves.
///
/// Clones share one session. When the last clone and the last of its [`Channel`]s are dropped without `close`, what
/// is queued is still delivered, and then the channels end as lost.
#[derive(Clone)]
pub struct AsyncClient(pub(super) Arc<Core>, #[cfg(feature = "futures")] pub(super) super::sinks::SinkState);

/// A client whose sends return once the server holds the message, which takes a round trip each.
///
/// It clones and drops as an [`AsyncClient`] does.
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

    /// Leases the channel from `source` to `target`, for the fastest way to send.
    ///
    /// Until the [`Channel`] is finished or dropped, this pair is refused to anyone else with [`Error::Leased`]. If
    /// `send` has already used the pair, the lease continues that channel.
    pub fn channel(&self, source: TaskId, target: TaskId) -> Result<Channel, Error> {
        Ok(Channel::new(self.0.outbox.lease(source, target)?, self.0.clone()))
    }
}

/// What a send waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Success {
    Queued,
    Confirmed,
}

impl Success {
    fn confirmation(self) -> Option<Flush> {
        (self == Self::Confirmed).then(Flush::default)
    }
}

/// Takes what [`ClientEndpoint::new`] does.
type MakeEndpoint<E> = fn(ClientConfig, BufferPool, Waker, u64, Instant) -> (E, Arc<Outbox>);

/// One session, shared by all its handles.
pub(super) struct Core {
    pub outbox: Arc<Outbox>,
    pub runtime: Arc<Runtime>,
    /// `None` for a local client.
    address: Option<Address>,
}

impl Core {
    pub fn dial(runtime: &Arc<Runtime>, address: Address, config: ClientConfig) -> Result<Arc<Self>, Error> {
        config.check()?;
        if address.port()? == 0 {
            return Err(address.invalid("port 0 cannot be dialled"));
        }
        match config.protocol {
            Protocol::Native => Self::dial_with(runtime, address, config, ClientEndpoint::new),
            #[cfg(feature = "jstorm")]
            Protocol::JStorm => Self::dial_with(runtime, address, config, |config, pool, waker, seed, now| {
                crate::endpoint::JStormClient::new(config, pool, waker, seed, now, std::time::SystemTime::now)
            }),
        }
    }

    fn dial_with<E: Endpoint + 'static>(
        runtime: &Arc<Runtime>,
        address: Address,
        config: ClientConfig,
        make: MakeEndpoint<E>,
    ) -> Result<Arc<Self>, Error> {
        let layer = client_layer(&config, &address)?;
        let (seat, link) = (runtime.spawner.seat(), config.link.clone());
        let (core, endpoint) = Self::new(runtime, Some(address.clone()), config, seat.waker(), make);
        runtime.enrol(|roster| roster.add_client(&core.outbox))?;
        let dialler = Dialler::new(address, link, runtime.resolver.clone(), seat.waker());
        seat.spawn(Carrier::dialling(endpoint, dialler).through(layer));
        Ok(core)
    }

    /// The caller has checked `config`.
    pub fn local(runtime: &Arc<Runtime>, host: &Arc<Host>, config: ClientConfig) -> Arc<Self> {
        let link = LinkConfig { on_event: config.link.on_event.clone(), ..host.config().link.clone() };
        // Both ends are on one thread, so silence only means that the thread was held up.
        let link = link.silence_timeout(Duration::MAX).handshake_timeout(Duration::MAX);
        let (seat, config) = (runtime.spawner.seat(), config.link(link).connect_timeout(Duration::MAX));
        let (core, endpoint) =
            Self::new(runtime, None, config.protocol(Protocol::Native), seat.waker(), ClientEndpoint::new);
        if host.is_closing() || runtime.enrol(|roster| roster.add_client(&core.outbox)).is_err() {
            core.outbox.fail(&LostReason::ServerClosed, &mut Wakes::default());
        } else {
            let link = LocalLink::new(endpoint, host.clone(), seat.waker());
            seat.spawn(link);
        }
        core
    }

    fn new<E>(
        runtime: &Arc<Runtime>,
        address: Option<Address>,
        config: ClientConfig,
        waker: Waker,
        make: MakeEndpoint<E>,
    ) -> (Arc<Self>, E) {
        // The fallback only makes the jitter of redials less even.
        let seed = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
        let (endpoint, outbox) = make(config, runtime.pool.clone(), waker, seed, Instant::now());
        (Arc::new(Self { outbox, runtime: runtime.clone(), address }), endpoint)
    }

    pub fn close(runtime: &Runtime, outbox: &Outbox, patience: Patience) -> Result<(), FlushError> {
        outbox.drain(&Ending::Finished);
        match runtime.wait(patience, |waiter| outbox.poll_hung_up(waiter).map(Ok)) {
            // Nothing is given up: the client goes on draining, and a later call has the outcome.
            Err(Error::WouldDeadlock) => Err(FlushError::new(Error::WouldDeadlock, Shortfall::default())),
            waited => outbox.conclude_close(waited),
        }
    }

    #[inline]
    fn send(&self, message: TaskMessage, success: Success, patience: Patience) -> Result<(), SendError> {
        if success == Success::Queued && self.outbox.append(&message) {
            return Ok(());
        }
        self.send_slowly(message, success, patience)
    }

    #[inline(never)]
    fn send_slowly(&self, message: TaskMessage, success: Success, patience: Patience) -> Result<(), SendError> {
        let mut confirm = success.confirmation();
        match self.queue(&message, &mut confirm, patience) {
            Ok(()) => self.await_confirmation(confirm, patience),
            Err(error) => Err(SendError::not_sent(error, message)),
        }
    }

    fn send_batch(&self, mut messages: Vec<TaskMessage>, success: Success) -> Result<(), SendError<Vec<TaskMessage>>> {
        let mut confirm = success.confirmation();
        for (index, message) in messages.iter().enumerate() {
            if let Err(error) = self.queue(message, &mut confirm, Patience::Endless) {
                return Err(SendError::not_sent(error, messages.split_off(index)));
            }
        }
        self.await_confirmation(confirm, Patience::Endless)
    }

    fn queue(&self, message: &TaskMessage, confirm: &mut Option<Flush>, patience: Patience) -> Result<(), Error> {
        if confirm.is_some() && self.runtime.is_driven_by_this_thread() {
            return Err(Error::WouldDeadlock);
        }
        self.runtime.wait(patience, |waiter| self.outbox.push(message, confirm.as_mut(), waiter))
    }

    fn await_confirmation<T>(&self, confirm: Option<Flush>, patience: Patience) -> Result<(), SendError<T>> {
        let Some(mut flush) = confirm else { return Ok(()) };
        self.runtime.wait(patience, |waiter| flush.poll(&self.outbox, waiter)).map_err(SendError::unconfirmed)
    }

    fn flush(&self, timeout: Duration) -> Result<(), FlushError> {
        let mut flush = self.outbox.flush();
        self.outbox.conclude_flush(self.runtime.wait(Patience::of(timeout), |waiter| flush.poll(&self.outbox, waiter)))
    }
}

/// A sender that panics drops its client too, and that must not look like a clean end.
impl Drop for Core {
    fn drop(&mut self) {
        self.outbox.drain(&Ending::Lost(LostReason::Abandoned));
    }
}

macro_rules! client {
    ($client:ident, $success:expr) => {
        impl Sealed for $client {}

        impl IConnection for $client {
            fn available(&self, task: TaskId) -> bool {
                self.0.outbox.is_available(task)
            }

            fn close(&self, timeout: Duration) -> Result<(), FlushError> {
                Core::close(&self.0.runtime, &self.0.outbox, Patience::of(timeout))
            }

            fn is_closed(&self) -> bool {
                self.0.outbox.is_closed()
            }

            fn stats(&self) -> Stats {
                self.0.outbox.stats()
            }
        }

        impl Outbound for $client {
            #[inline]
            fn send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, $success, Patience::Endless)
            }

            #[inline]
            fn try_send(&self, message: TaskMessage) -> Result<(), SendError> {
                self.0.send(message, Success::Queued, Patience::None)
            }

            fn send_timeout(&self, message: TaskMessage, timeout: Duration) -> Result<(), SendError> {
                self.0.send(message, $success, Patience::of(timeout))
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
