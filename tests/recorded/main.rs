//! Today's client and server against bytes that version 0.1.0 (commit e0cc00a) put on the wire.
//!
//! Each `.hex` file is one connection between that version's client, running the function of the same name in
//! `scripts.rs`, and its server. A proxy between them wrote down each frame before passing it on, so a frame comes after
//! all that its sender had seen. A line is a frame: `>` from the client, `<` from the server. `6b*300` is a byte 300
//! times. The magic is left out.
//!
//! Never record these again from a later version: they stand for the peers that are already deployed.

#[path = "../support/mod.rs"]
mod support;

mod client;
mod codec;
mod decoder;
mod identity;
mod recording;
mod scripts;
mod server;
mod signals;
