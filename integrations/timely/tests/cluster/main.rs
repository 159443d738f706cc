//! Whole timely jobs on taskwire.

#[allow(dead_code, reason = "one authority is enough here")]
#[path = "../../../../tests/support/pki.rs"]
mod pki;
#[path = "../../../../tests/support/mod.rs"]
mod support;

#[cfg(feature = "getopts")]
mod host_file;
mod job;
mod launch;
mod processes;
mod starting;
mod tls;
