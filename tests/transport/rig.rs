//! A connected pair, senders that number their messages, and a consumer that checks the numbers.

use crate::support::{DEADLINE, KIB, loopback, next, payload, serve, wait_until};
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;
use taskwire::{
    AsyncClient, Batch, Channel, ChannelStats, ClientConfig, Context, Delivery, Error, IConnection, LinkConfig,
    LostReason, Marker, QueueConfig, Server, ServerConfig, TaskId, TaskMessage, TaskQueue, TaskStats,
};

pub const SOURCE: TaskId = TaskId(1);
/// Above every id that a test counts up to.
pub const TARGET: TaskId = TaskId(7000);
/// A timeout for a wait that cannot succeed.
pub const BRIEF: Duration = Duration::from_millis(20);
/// The smallest legal window, buffer and queue.
pub const SMALLEST: usize = 4 * KIB;

/// A server whose channels all have exactly this window.
pub fn fixed_window(bytes: usize) -> ServerConfig {
    ServerConfig::new().guaranteed_window(bytes).max_window(bytes).budget(0)
}

/// A client whose channels all have this buffer. The last chunk can pass it, within the smallest legal budget.
pub fn fixed_buffer(bytes: usize) -> ClientConfig {
    ClientConfig::new().guaranteed_buffer(bytes).max_buffer(bytes).budget(SMALLEST)
}

/// A server with a queue for [`TARGET`], and a client of it.
pub struct Rig {
    pub context: Context,
    pub server: Server,
    pub queue: TaskQueue,
    pub client: AsyncClient,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(ServerConfig::new(), ClientConfig::new())
    }

    /// The smallest legal windows and budgets on both sides.
    pub fn cramped() -> Self {
        Self::with(fixed_window(SMALLEST), fixed_buffer(SMALLEST))
    }

    pub fn with(server: ServerConfig, client: ClientConfig) -> Self {
        Self::with_queue(server, client, QueueConfig::new())
    }

    pub fn with_queue(server: ServerConfig, client: ClientConfig, queue: QueueConfig) -> Self {
        let (context, server) = serve(server);
        let queue = server.register_queue_with(TARGET, queue).unwrap();
        let client = context.connect_async_with(server.local_addr(), client).unwrap();
        Self { context, server, queue, client }
    }

    pub fn another_client(&self) -> AsyncClient {
        self.context.connect_async(self.server.local_addr()).unwrap()
    }

    pub fn channel(&self) -> Channel {
        self.client.channel(SOURCE, TARGET).unwrap()
    }

    pub fn flow(&self, source: u32, len: usize) -> Flow {
        Flow::open(&self.client, TaskId(source), TARGET, len)
    }

    /// Stalls a channel to each of `count` new tasks, which nobody reads.
    pub fn stalled_tasks(&self, count: u32, len: usize) -> (Vec<Flow>, Vec<TaskQueue>) {
        let tasks = (100..100 + count).map(TaskId);
        let queues = tasks.clone().map(|task| self.server.register_queue(task).unwrap()).collect();
        let mut flows: Vec<_> = tasks.map(|task| Flow::open(&self.client, task, task, len)).collect();
        stall(&self.server, &mut flows);
        (flows, queues)
    }

    pub fn task_stats(&self) -> TaskStats {
        self.server.stats().tasks.into_iter().find(|task| task.task == TARGET).unwrap()
    }

    #[track_caller]
    pub fn assert_link_never_broke(&self) {
        let stats = self.client.stats();
        assert_eq!((stats.connections, stats.resumes), (1, 0));
    }
}

/// The message that a [`Tally`] expects at this place.
pub fn numbered(source: TaskId, target: TaskId, sequence: u64, len: usize) -> TaskMessage {
    TaskMessage::new(source, target, payload(source.0, sequence, len))
}

/// A channel that sends numbered payloads of one length.
pub struct Flow {
    pub channel: Channel,
    pub sent: u64,
    pub len: usize,
}

impl Flow {
    pub fn open(client: &AsyncClient, source: TaskId, target: TaskId, len: usize) -> Self {
        Self { channel: client.channel(source, target).unwrap(), sent: 0, len }
    }

    pub fn source(&self) -> TaskId {
        self.channel.source()
    }

    fn next_payload(&self) -> Vec<u8> {
        payload(self.source().0, self.sent, self.len)
    }

    #[track_caller]
    pub fn send(&mut self, count: u64) {
        for _ in 0..count {
            self.channel.send_timeout(&self.next_payload(), DEADLINE).unwrap();
            self.sent += 1;
        }
    }

    /// Sends, and waits until the server holds it.
    #[track_caller]
    pub fn deposit(&mut self, count: u64) {
        self.send(count);
        self.channel.flush(DEADLINE).unwrap();
    }

    /// Sends until there is no room.
    #[track_caller]
    pub fn top_up(&mut self) {
        for _ in 0..1 << 20 {
            match self.channel.try_send(&self.next_payload()) {
                Ok(()) => self.sent += 1,
                Err(error) => return assert!(error.is_full(), "{error}"),
            }
        }
        panic!("the channel never filled up");
    }
}

/// Keeps the flows' buffers full until the server has data from each and credit for none.
pub fn stall(server: &Server, flows: &mut [Flow]) {
    wait_until("the channels are out of credit", || {
        flows.iter_mut().for_each(Flow::top_up);
        let channels: BTreeMap<_, _> = server.stats().channels.into_iter().map(|it| (it.source, it)).collect();
        let is_stalled = |it: &ChannelStats, len: usize| it.queued_bytes > 0 && it.credit < len as u64 + 5;
        flows.iter().all(|flow| channels.get(&flow.source()).is_some_and(|it| is_stalled(it, flow.len)))
    });
}

/// Tops stalled flows up until each has something that cannot leave, and is full for good. Until its acknowledgement,
/// what has left can fill a small buffer.
pub fn back_up(client: &AsyncClient, flows: &mut [Flow]) {
    wait_until("the senders have a backlog", || {
        flows.iter_mut().for_each(Flow::top_up);
        flows.iter_mut().all(|flow| {
            channel_stats(client, flow.source()).is_some_and(|it| it.queued_bytes > it.credit)
                && flow.channel.flush(Duration::ZERO).is_err_and(|error| error.unconfirmed() == 0)
        })
    });
    flows.iter_mut().for_each(Flow::top_up);
}

/// Sends `count` more messages while this thread takes and checks them. Nothing else may be deliverable.
pub fn stream(flow: &mut Flow, queue: &TaskQueue, count: u64) {
    let mut tally = Tally::new(flow.len);
    tally.counts.insert(flow.source(), flow.sent);
    let total = flow.sent + count;
    std::thread::scope(|scope| {
        scope.spawn(|| flow.send(count));
        tally.take(queue, total);
    });
}

/// Checks that each source's numbered payloads arrive whole, once and in order.
pub struct Tally {
    len: usize,
    counts: BTreeMap<TaskId, u64>,
}

impl Tally {
    pub fn new(len: usize) -> Self {
        Self { len, counts: BTreeMap::new() }
    }

    pub fn of(&self, source: TaskId) -> u64 {
        self.counts.get(&source).copied().unwrap_or(0)
    }

    pub fn total(&self) -> u64 {
        self.counts.values().sum()
    }

    #[track_caller]
    pub fn check(&mut self, batch: &Batch) {
        let source = batch.source();
        let count = self.counts.entry(source).or_default();
        for arrived in batch {
            assert!(arrived == payload(source.0, *count, self.len), "message {count} of task {source} is wrong");
            *count += 1;
        }
    }

    /// Takes batches until it has seen exactly `total` messages in all.
    #[track_caller]
    pub fn take(&mut self, queue: &TaskQueue, total: u64) {
        while self.total() < total {
            self.check(&next_batch(queue));
        }
        assert_eq!(self.total(), total);
    }

    /// Takes batches, and returns the first delivery that is none.
    #[track_caller]
    pub fn take_batches(&mut self, queue: &TaskQueue) -> Delivery {
        loop {
            match next(queue) {
                Delivery::Batch(batch) => self.check(&batch),
                other => return other,
            }
        }
    }

    /// Takes what is deliverable now, however its channels end.
    #[track_caller]
    pub fn take_all_that_is_held(&mut self, queue: &TaskQueue) {
        while let Ok(delivery) = queue.try_recv() {
            if let Delivery::Batch(batch) = delivery {
                self.check(&batch);
            }
        }
    }

    /// Takes batches until this many channels have ended cleanly.
    #[track_caller]
    pub fn take_to_end(&mut self, queue: &TaskQueue, channels: usize) {
        for _ in 0..channels {
            assert_end(self.take_batches(queue));
        }
    }
}

/// Takes all that the flows have sent to `queue`, none of which has been taken yet.
#[track_caller]
pub fn drain(queue: &TaskQueue, flows: &[Flow]) {
    Tally::new(flows[0].len).take(queue, flows.iter().map(|flow| flow.sent).sum());
}

#[track_caller]
pub fn next_batch(queue: &TaskQueue) -> Batch {
    match next(queue) {
        Delivery::Batch(batch) => batch,
        other => panic!("expected a batch, got {other:?}"),
    }
}

#[track_caller]
pub fn as_marker(delivery: Delivery) -> Marker {
    match delivery {
        Delivery::Marker(marker) => marker,
        other => panic!("expected a marker, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_end(delivery: Delivery) {
    assert!(matches!(delivery, Delivery::End(_)), "expected an end, got {delivery:?}");
}

#[track_caller]
pub fn assert_lost(delivery: Delivery, reason: LostReason) {
    assert!(matches!(&delivery, Delivery::Lost(lost) if *lost.reason() == reason), "not {reason:?}: {delivery:?}");
}

#[track_caller]
pub fn assert_failed_with(error: &Error, reason: LostReason) {
    assert!(matches!(error, Error::Lost(actual) if *actual == reason), "not {reason:?}: {error:?}");
}

pub fn channel_stats(connection: &dyn IConnection, source: TaskId) -> Option<ChannelStats> {
    connection.stats().channels.into_iter().find(|channel| channel.source == source)
}

/// Runs `action` while the context's only I/O thread is kept in an event hook.
pub fn while_io_is_frozen(context: &Context, action: impl FnOnce()) {
    let ((frozen, is_frozen), (thaw, thawed)) = (mpsc::channel(), mpsc::channel::<()>());
    let thawed = Mutex::new(thawed);
    let link = LinkConfig::new().on_event(move |_| {
        _ = frozen.send(());
        _ = thawed.lock().unwrap().recv();
    });
    let server = context.bind(loopback()).unwrap();
    let _client = server.local_client_with(ClientConfig::new().link(link)).unwrap();
    is_frozen.recv_timeout(DEADLINE).unwrap();
    action();
    drop(thaw);
}

/// Counts how often it is woken.
#[derive(Default)]
pub struct Alarm {
    rings: Mutex<u64>,
    rung: Condvar,
}

impl Alarm {
    #[track_caller]
    pub fn wait(&self) {
        let (mut rings, _) = self.rung.wait_timeout_while(self.rings.lock().unwrap(), DEADLINE, |it| *it == 0).unwrap();
        assert!(std::mem::take(&mut *rings) > 0, "the task was never woken");
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.rings.lock().unwrap() += 1;
        self.rung.notify_all();
    }
}

/// Polls again only when woken, so that a lost wake-up fails the test.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, alarm) = (std::pin::pin!(future), Arc::new(Alarm::default()));
    let waker = Waker::from(alarm.clone());
    loop {
        match future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => alarm.wait(),
        }
    }
}
