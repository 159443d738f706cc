//! The bodies of the fuzz targets. Each takes any bytes, and panics if the library does wrong.

mod client;
pub mod codec;
pub mod invent;
#[cfg(feature = "jstorm")]
mod jstorm;
#[cfg(feature = "lz4")]
pub mod lz4;
mod ring;
mod server;

pub use client::client_session;
pub use codec::{decoder, round_trip};
#[cfg(feature = "jstorm")]
pub use jstorm::jstorm_decoder;
#[cfg(feature = "lz4")]
pub use lz4::decompressor;
pub use ring::ring;
pub use server::server_session;

use crate::dice::Dice;
use std::collections::BTreeSet;

/// What an input has got to, of the things that are hard to reach.
pub type Reached = BTreeSet<String>;

/// The name of a record or a notice.
fn name_of(it: &impl std::fmt::Debug) -> String {
    format!("{it:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

/// The simulation, with the input in place of its random choices.
pub fn operations(input: &[u8]) {
    crate::world::simulate(Dice::Scripted(input));
}
