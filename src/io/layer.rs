//! What may lie between a socket and its endpoint.

use super::socket::Socket;
use crate::endpoint::{Endpoint, Turn};
use std::io;

/// Changes the bytes of one socket after another.
pub(super) trait Layer: Send {
    /// Gives `endpoint` one turn, and shuts down writing if it asks. Says whether it could go on at once.
    fn transfer(&mut self, endpoint: &mut dyn Endpoint, socket: &mut Socket, turn: &mut Turn<'_>) -> io::Result<bool>;

    /// `socket` is about to be closed.
    fn close(&mut self, socket: &mut Socket);
}
