//! Picks the endpoints for a protocol. This is the one place that leads to JStorm's format.

use super::runtime::Runtime;
use crate::address::{Address, Form};
use crate::config::{ClientConfig, Protocol};
use crate::endpoint::{ClientEndpoint, Endpoint, ServerEndpoint, Wakers};
use crate::error::Error;
use crate::io::Accept;
use crate::peer::Facts;
use crate::shared::Outbox;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// What a client needs of chance.
pub(crate) struct Randomness {
    /// Its session's id.
    pub secret: u128,
    /// Drives the jitter of its redials.
    pub seed: u64,
}

impl Randomness {
    pub fn from_system() -> Result<Self, Error> {
        let next = || getrandom::u64().map_err(|error| Error::reactor(io::Error::other(error.to_string())));
        Ok(Self { secret: u128::from(next()?) << 64 | u128::from(next()?), seed: next()? })
    }

    #[cfg(feature = "testing")]
    pub fn from_seed(seed: u64) -> Self {
        Self { secret: fastrand::Rng::with_seed(seed).u128(..), seed }
    }
}

/// A client's outbox, and the endpoint that empties it.
pub(crate) fn client(
    runtime: &Runtime,
    address: Option<&Address>,
    config: ClientConfig,
    wakers: Wakers,
    Randomness { secret, seed }: Randomness,
) -> (Arc<Outbox>, Box<dyn Endpoint>) {
    let is_native = config.protocol.is_native();
    // A manual loop writes at every turn, and without credit a sender cannot know how much is ready to go.
    let gather = if is_native && !runtime.is_manual { config.gather } else { Duration::ZERO };
    let mut server = Facts { name: config.link.worker.clone(), epoch: config.link.epoch, ..Facts::default() };
    match address {
        Some(Address(Form::Literal(address))) => server.address = Some(*address),
        named => server.host = named.map(Address::to_string),
    }
    let connection = (wakers.connection, server.into(), false);
    let outbox = Outbox::new(&config, connection, gather, runtime.pool.clone(), runtime.clock.clone());
    let endpoint: Box<dyn Endpoint> = match config.protocol {
        Protocol::Native => Box::new(ClientEndpoint::new(config, outbox.clone(), runtime.pool.clone(), secret, seed)),
        #[cfg(feature = "jstorm")]
        Protocol::JStorm => Box::new(crate::jstorm::Client::new(config, outbox.clone(), seed)),
    };
    (outbox, endpoint)
}

pub(crate) fn server(protocol: Protocol) -> Accept {
    match protocol {
        Protocol::Native => {
            |inbox, peer, wakers, turn| Some(Box::new(ServerEndpoint::accept(inbox, peer, wakers, turn)?))
        }
        #[cfg(feature = "jstorm")]
        Protocol::JStorm => {
            |inbox, peer, wakers, turn| Some(Box::new(crate::jstorm::Server::accept(inbox, peer, wakers, turn)?))
        }
    }
}
