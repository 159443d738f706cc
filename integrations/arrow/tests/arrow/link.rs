//! Two workers, and shorthands for what passes between them.

use crate::support::proxy::{Direction, Proxy};
use crate::support::{DEADLINE, KIB, next, serve};
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch};
use std::sync::Arc;
use std::time::Duration;
use taskwire::{
    AsyncClient, Bytes, Channel, ClientConfig, Context, Delivery, LinkConfig, QueueConfig, Server, ServerConfig,
    TaskId, TaskQueue,
};
use taskwire_arrow::{ALIGNMENT, BatchReceiver, BatchSender, Event};

pub const LIMIT: usize = 64 * KIB;
pub const SOURCE: TaskId = TaskId(1);
pub const TARGET: TaskId = TaskId(7);

pub struct Link {
    pub server: Server,
    pub proxy: Proxy,
    pub client: AsyncClient,
}

impl Link {
    pub fn new() -> Self {
        Self::with(ServerConfig::new(), ClientConfig::new())
    }

    /// Only the server knows that messages end at [`LIMIT`], and the client buffers little.
    pub fn narrow() -> Self {
        let server = ServerConfig::new().link(LinkConfig::new().max_message_size(LIMIT)).max_window(2 * LIMIT);
        Self::with(server, ClientConfig::new().max_buffer(2 * LIMIT))
    }

    pub fn with(server: ServerConfig, client: ClientConfig) -> Self {
        let (_, server) = serve(server);
        let proxy = Proxy::to(server.local_addr());
        let client = client.redial(Duration::from_millis(1), Duration::from_millis(5));
        let client = Context::new().unwrap().connect_async_with(proxy.address(), client).unwrap();
        Self { server, proxy, client }
    }

    pub fn queue(&self, target: TaskId) -> TaskQueue {
        self.server.register_queue_with(target, QueueConfig::new().align(ALIGNMENT)).unwrap()
    }

    pub fn channel(&self, source: TaskId) -> Channel {
        self.client.channel(source, TARGET).unwrap()
    }

    pub fn ends(&self) -> (BatchSender, BatchReceiver) {
        (BatchSender::new(self.channel(SOURCE)), BatchReceiver::new(self.queue(TARGET)))
    }

    pub fn bytes_sent(&self) -> usize {
        self.proxy.bytes_read(Direction::ToServer) as usize
    }
}

pub fn batch_of(column: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("column", Arc::new(column) as ArrayRef, true)]).unwrap()
}

pub fn numbers(range: std::ops::Range<i64>) -> RecordBatch {
    batch_of(Int64Array::from_iter_values(range))
}

#[track_caller]
pub fn event(receiver: &mut BatchReceiver) -> Event {
    receiver.recv_timeout(DEADLINE).unwrap()
}

#[track_caller]
pub fn batch(receiver: &mut BatchReceiver) -> RecordBatch {
    match event(receiver) {
        Event::Rows(rows) => rows.into_batch(),
        other => panic!("expected rows, got {other:?}"),
    }
}

/// The batches up to the next event that is not one.
pub fn batches(receiver: &mut BatchReceiver) -> (Vec<RecordBatch>, Event) {
    let mut batches = Vec::new();
    loop {
        match event(receiver) {
            Event::Rows(rows) => batches.push(rows.into_batch()),
            other => return (batches, other),
        }
    }
}

/// The messages that a sender makes of `batches`.
pub fn encode(server: &Server, batches: &[RecordBatch]) -> Vec<Bytes> {
    let queue = server.register_queue(TaskId(99)).unwrap();
    let mut sender = BatchSender::new(server.local_client().channel(SOURCE, queue.task()).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            batches.iter().for_each(|batch| sender.send(batch).unwrap());
            sender.finish().unwrap();
        });
        let mut payloads = Vec::new();
        while let Delivery::Batch(batch) = next(&queue) {
            payloads.extend(batch.into_iter().map(|message| message.into_payload()));
        }
        payloads
    })
}
