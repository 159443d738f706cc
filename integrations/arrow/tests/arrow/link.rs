//! Two workers, and shorthands for what passes between them.

use crate::support::proxy::{Direction, Proxy};
use crate::support::{DEADLINE, KIB, next, serve};
use crate::values::rows;
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use taskwire::{
    AsyncClient, Bytes, Channel, ClientConfig, Context, Delivery, LinkConfig, QueueConfig, Server, ServerConfig,
    TaskId, TaskQueue,
};
use taskwire_arrow::{ALIGNMENT, BatchReceiver, BatchSender, Decoder, Event, SendError};

pub const LIMIT: usize = 64 * KIB;
pub const SOURCE: TaskId = TaskId(1);
pub const TARGET: TaskId = TaskId(7);

pub struct Link {
    pub server: Server,
    pub proxy: Proxy,
    pub client: AsyncClient,
    transfers: AtomicU32,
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
        Self { server, proxy, client, transfers: AtomicU32::new(0) }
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

    /// What arrives of `sent` when both ends have the limits of `decoder`, and the errors of the sends that fail.
    pub fn carry(&self, decoder: Decoder, sent: &[RecordBatch]) -> (Vec<RecordBatch>, Vec<SendError>) {
        let task = TaskId(100 + self.transfers.fetch_add(1, Ordering::Relaxed));
        let mut sender = BatchSender::new(self.client.channel(SOURCE, task).unwrap()).limits_of(&decoder);
        let mut receiver = BatchReceiver::with_decoder(self.queue(task), decoder);
        std::thread::scope(|scope| {
            let errors = scope.spawn(move || {
                let errors = sent.iter().filter_map(|batch| sender.send(batch).err()).collect();
                sender.send_marker(b"").and(sender.finish()).unwrap();
                errors
            });
            let (received, last) = batches(&mut receiver);
            assert!(matches!(last, Event::Marker(_)), "{last:?}");
            let errors = errors.join().unwrap();
            drop(receiver);
            (received, errors)
        })
    }

    /// Asserts that the rows of `sent` arrive, and returns their batches.
    #[track_caller]
    pub fn assert_carries(&self, decoder: Decoder, sent: &[RecordBatch]) -> Vec<RecordBatch> {
        let (received, errors) = self.carry(decoder, sent);
        assert!(errors.is_empty() && rows(&received) == rows(sent), "{errors:?} for {:?}", sent[0].schema());
        received
    }

    pub fn bytes_sent(&self) -> usize {
        self.proxy.bytes_read(Direction::ToServer) as usize
    }
}

pub fn batch_of(column: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("column", Arc::new(column) as ArrayRef, true)]).unwrap()
}

pub fn shared(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}

pub fn table_of(columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|column| ("column", column, true))).unwrap()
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

/// The messages that a sender makes of `batches`, for a receiver without limits.
pub fn encode(server: &Server, batches: &[RecordBatch]) -> Vec<Bytes> {
    let queue = server.register_queue(TaskId(99)).unwrap();
    let unlimited = Decoder::new().max_dictionary_bytes(usize::MAX).max_expansion(usize::MAX);
    let mut sender =
        BatchSender::new(server.local_client().channel(SOURCE, queue.task()).unwrap()).limits_of(&unlimited);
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
