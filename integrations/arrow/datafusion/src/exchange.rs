//! Joins DataFusion's streams to taskwire's channels. An engine would keep this file and replace the others.

use anyhow::Result;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{TryStreamExt, stream};
use std::sync::Arc;
use taskwire::{QueueConfig, Server, TaskId, TaskQueue};
use taskwire_arrow::{ALIGNMENT, BatchReceiver, Decoder, Event, Partitioner};

/// Every process has one queue, so one task id serves them all.
pub const INPUT: TaskId = TaskId(0);

/// Sends each row of `rows` to the output that its keys pick, and ends the channels. Returns how many there were.
pub async fn send(mut rows: SendableRecordBatchStream, mut outputs: Partitioner) -> Result<usize> {
    let mut count = 0;
    while let Some(batch) = rows.try_next().await? {
        outputs.send_async(&batch).await?;
        count += batch.num_rows();
    }
    outputs.finish_async().await?;
    Ok(count)
}

/// The rows that a number of senders send to this process, as a leaf of a plan.
#[derive(Debug)]
pub struct Inbound {
    queue: TaskQueue,
    schema: SchemaRef,
    senders: usize,
}

impl Inbound {
    pub fn new(server: &Server, schema: SchemaRef, senders: usize) -> Result<Self> {
        Ok(Self { queue: server.register_queue_with(INPUT, QueueConfig::new().align(ALIGNMENT))?, schema, senders })
    }
}

impl PartitionStream for Inbound {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let receiver =
            BatchReceiver::with_decoder(self.queue.clone(), Decoder::new().expect_schema(self.schema.clone()));
        let batches = stream::try_unfold((receiver, self.senders), |(mut receiver, mut open)| async move {
            while open > 0 {
                match receiver.recv_async().await.map_err(|error| DataFusionError::External(error.into()))? {
                    Event::Rows(rows) => return Ok(Some((rows.into_batch(), (receiver, open)))),
                    Event::End(_) => open -= 1,
                    Event::Lost(lost) => {
                        let problem = format!("lost the rows of worker {}: {}", lost.source(), lost.reason());
                        return Err(DataFusionError::Execution(problem));
                    }
                    _ => {}
                }
            }
            Ok(None)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
