//! The mesh, with its workers in this process and in processes of their own.

#[cfg(feature = "tls")]
#[allow(dead_code)]
#[path = "../support/pki.rs"]
mod pki;
#[path = "../support/mod.rs"]
mod support;

mod block_on;
#[cfg(unix)]
mod child;
mod closing;
mod hooks;
mod kit;
mod losses;
mod outages;
#[cfg(unix)]
mod processes;
mod seeded;
mod settings;
mod starting;
mod updating;
mod waiting;
