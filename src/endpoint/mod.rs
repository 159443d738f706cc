//! Joins a session's state machine to a client's or a server's shared state. An endpoint is one whole side of a
//! session, short of a socket and a clock: TCP and the simulation drive the same ones.

mod client;
mod local;
mod server;
mod turn;

pub(crate) use client::ClientEndpoint;
pub(crate) use local::LocalLink;
pub(crate) use server::ServerEndpoint;
#[cfg(feature = "tls")]
pub(crate) use turn::TlsEvent;
pub(crate) use turn::{Dialled, Endpoint, Hook, Next, SCRATCH_LEN, Stream, Turn, Wakers, pump, repeat};
