//! A session: the handshake, numbered frames, their replay after a break, and heartbeats.

mod backoff;
mod client;
mod link;
mod replay;
mod server;

pub(crate) use backoff::Backoff;
pub(crate) use client::{ClientEvent, ClientSession};
pub(crate) use link::{Link, Want, invalid_data};
pub(crate) use server::{ServerSession, Verdict, judge_hello, limits};

/// The features that one end can use. TLS already finds damage, so checksums under it would only cost time.
pub(crate) fn features(has_tls: bool) -> u64 {
    use crate::wire::{NO_BODY_CRC, PROGRESS, SIZED, URGENT};
    URGENT | PROGRESS | SIZED | if has_tls { NO_BODY_CRC } else { 0 }
}
