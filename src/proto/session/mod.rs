//! A session: the handshake, numbered frames, their replay after a break, and heartbeats.

mod backoff;
mod client;
mod compression;
mod link;
mod refusal;
mod replay;
mod server;

pub(crate) use backoff::Backoff;
pub(crate) use client::{ClientEvent, ClientSession};
pub(crate) use link::{Link, Want, invalid_data};
pub(crate) use refusal::{Certainty, wrong_epoch, wrong_identity};
pub(crate) use server::{ServerSession, Verdict, judge_hello, limits};

/// The features that one end can use. TLS already finds damage, so checksums under it would only cost time.
pub(crate) fn features(has_tls: bool) -> u64 {
    use crate::wire::{LZ4, NAMED, NO_BODY_CRC, PLACED, PROGRESS, SIZED, URGENT};
    let bit = |feature, is_on| if is_on { feature } else { 0 };
    URGENT | PROGRESS | SIZED | NAMED | PLACED | bit(NO_BODY_CRC, has_tls) | bit(LZ4, cfg!(feature = "lz4"))
}

/// A number that nobody can guess, unless the system fails to give one.
pub(crate) fn secret() -> Option<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).ok().map(|()| u128::from_le_bytes(bytes))
}
