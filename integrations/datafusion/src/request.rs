//! A request for a task's partitions, as bytes. The engine's own codec for it is private.

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::execution::TaskContext;
use datafusion_distributed::{ExecuteTaskRequest, MaybeEncoded, ProducerHead, TaskKey};
use http::{HeaderMap, HeaderName, HeaderValue};
use prost::{Message, Oneof};
use std::fmt::Display;
use std::sync::Arc;

/// A request that has no task. A worker ends its streams at once.
pub(crate) const PROBE: &[u8] = b"";

#[derive(Message)]
struct Request {
    #[prost(bytes, tag = 1)]
    query: Vec<u8>,
    #[prost(uint64, tag = 2)]
    stage: u64,
    #[prost(uint64, tag = 3)]
    task: u64,
    /// The others follow, one for each stream.
    #[prost(uint64, tag = 4)]
    first_partition: u64,
    #[prost(message, repeated, tag = 5)]
    headers: Vec<Header>,
    #[prost(oneof = "Head", tags = "6, 7")]
    head: Option<Head>,
}

#[derive(Message)]
struct Header {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Oneof)]
enum Head {
    #[prost(uint64, tag = 6)]
    Broadcast(u64),
    #[prost(bytes, tag = 7)]
    Repartition(Vec<u8>),
}

pub(crate) fn encode(headers: &HeaderMap, request: &ExecuteTaskRequest, context: &Arc<TaskContext>) -> Result<Vec<u8>> {
    let head = match request.producer_head.clone() {
        ProducerHead::None => None,
        ProducerHead::BroadcastExec { output_partitions } => Some(Head::Broadcast(output_partitions as u64)),
        ProducerHead::RepartitionExec { partitioning } => Some(Head::Repartition(partitioning.encode(context)?)),
    };
    let headers = headers.iter().map(|(name, value)| Header { name: name.to_string(), value: value.as_bytes().into() });
    let request = Request {
        query: request.task_key.query_id.into(),
        stage: request.task_key.stage_id as u64,
        task: request.task_key.task_number as u64,
        first_partition: request.target_partition_start as u64,
        headers: headers.collect(),
        head,
    };
    Ok(request.encode_to_vec())
}

pub(crate) fn decode(bytes: &[u8], streams: usize) -> Result<(HeaderMap, ExecuteTaskRequest)> {
    let request = well_formed(Request::decode(bytes))?;
    let mut headers = HeaderMap::new();
    for Header { name, value } in request.headers {
        let (name, value) = (well_formed(HeaderName::try_from(name))?, well_formed(HeaderValue::try_from(value))?);
        well_formed(headers.try_append(name, value))?;
    }
    let number = |number: u64| well_formed(usize::try_from(number));
    let task_key = TaskKey {
        query_id: well_formed(request.query.try_into())?,
        stage_id: number(request.stage)?,
        task_number: number(request.task)?,
    };
    let producer_head = match request.head {
        None => ProducerHead::None,
        Some(Head::Broadcast(partitions)) => ProducerHead::BroadcastExec { output_partitions: number(partitions)? },
        Some(Head::Repartition(bytes)) => ProducerHead::RepartitionExec { partitioning: MaybeEncoded::Encoded(bytes) },
    };
    let target_partition_start = number(request.first_partition)?;
    let Some(target_partition_end) = target_partition_start.checked_add(streams) else {
        return exec_err!("malformed request: no task has partition {target_partition_start}");
    };
    Ok((headers, ExecuteTaskRequest { task_key, target_partition_start, target_partition_end, producer_head }))
}

fn well_formed<T>(outcome: Result<T, impl Display>) -> Result<T> {
    outcome.map_err(|error| exec_datafusion_err!("malformed request: {error}"))
}
