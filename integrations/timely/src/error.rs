//! Why a job does not start.

use std::fmt;

/// Why a job did not start.
///
/// Timely's own error type is a `String`, so this converts into one. Its `Debug` form is the plain message, which reads
/// well from `unwrap` and from a `main` that returns it.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Timely's configuration or arguments make no sense.
    #[error("invalid configuration: {0}")]
    Config(String),
    /// taskwire refused a setting or an address, or could not listen.
    #[error(transparent)]
    Transport(#[from] taskwire::Error),
    /// A peer could not be reached, or has left. With [`WrongPeer`](taskwire::LostReason::WrongPeer) it belongs to another
    /// job, or has another number of processes or threads, another order of addresses, or another version of timely.
    #[error("cannot start with process {process} at {address}: {cause}")]
    #[non_exhaustive]
    Peer {
        /// The peer's index.
        process: usize,
        /// Its address, as given.
        address: String,
        /// What became of the link to it.
        cause: taskwire::Error,
    },
    /// Two processes were started with this index, or a job that has one is running already.
    #[error("two processes claim to be process {0}")]
    DuplicateProcess(usize),
    /// Timely could not start its threads.
    #[error("timely failed to start: {0}")]
    Timely(String),
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}
