//! How an error travels from a worker to the user.

use datafusion::error::DataFusionError;
use prost::Message;
use std::fmt::Display;
use taskwire::streams;
use taskwire_arrow::StreamError;
use url::Url;

/// A worker has failed or is lost. It is the [root](DataFusionError::find_root) of the query's error, as
/// [`External`](DataFusionError::External), however many stages lie in between.
#[derive(Clone, Debug, thiserror::Error)]
#[error("worker {worker}: {message}")]
#[non_exhaustive]
pub struct WorkerError {
    /// The worker's URL.
    pub worker: Url,
    /// The text of its error, or how it was lost.
    pub message: String,
}

/// What a failed stream ends with.
#[derive(Message)]
struct Failure {
    /// Empty if it is the sender itself that failed.
    #[prost(string, tag = 1)]
    worker: String,
    #[prost(string, tag = 2)]
    message: String,
}

pub(crate) fn at(worker: &Url, message: impl Display) -> DataFusionError {
    DataFusionError::External(Box::new(WorkerError { worker: worker.clone(), message: message.to_string() }))
}

pub(crate) fn encode(error: &DataFusionError) -> Vec<u8> {
    let failure = match error.find_root() {
        DataFusionError::External(root) => root.downcast_ref::<WorkerError>(),
        _ => None,
    };
    let failure = match failure {
        Some(upstream) => Failure { worker: upstream.worker.to_string(), message: upstream.message.clone() },
        None => Failure { worker: String::new(), message: error.to_string() },
    };
    failure.encode_to_vec()
}

/// For a stream from `worker`.
pub(crate) fn decode(worker: &Url, error: &StreamError) -> DataFusionError {
    let failure = match error {
        StreamError::Stream(streams::Error::Failed(bytes)) => Failure::decode(&bytes[..]).ok(),
        _ => None,
    };
    match failure {
        Some(failure) => at(failure.worker.parse().as_ref().unwrap_or(worker), failure.message),
        None => at(worker, error),
    }
}
