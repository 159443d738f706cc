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
    /// A peer could not be reached, belongs to another job, or left.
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
    /// A peer has another number of processes or threads, another order of addresses, or another version of timely.
    #[error("process {process} takes this one for {theirs:?}, but it is {ours:?}")]
    #[non_exhaustive]
    Disagreement {
        /// The index that the peer gives itself.
        process: usize,
        /// This process, as the peer describes it.
        theirs: String,
        /// This process, as it describes itself.
        ours: String,
    },
    /// Two processes were started with this index.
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
