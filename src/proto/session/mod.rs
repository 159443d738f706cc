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
pub(crate) use refusal::{Certainty, Refusal, wrong_epoch};
pub(crate) use server::{ServerSession, judge_hello, limits, read_hello};
