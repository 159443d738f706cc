//! Threads that send or wait do some of the I/O thread's work, and nobody else is the worse for it.

use crate::rig::*;
use crate::support::proxy::{Direction, Proxy};
use crate::support::{DEADLINE, KIB, loopback, next, serve, take_payloads, wait_until};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{self, Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use taskwire::{
    AsyncClient, ClientConfig, Context, ContextConfig, Delivery, IConnection, LinkChange, LinkConfig, Outbound,
    RecvError, Server, ServerConfig, TaskId, TaskMessage, TaskQueue,
};

const PROBE: TaskId = TaskId(8);
const OTHER: TaskId = TaskId(9);

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// Has `action` run by the thread that next delivers to `queue`, which is the one that turns its loop.
fn on_delivery(queue: &TaskQueue, action: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(OnWake(action)));
    assert!(queue.poll_recv(&mut task::Context::from_waker(&waker)).is_pending());
}

fn post(client: &AsyncClient, target: TaskId, text: &'static str) {
    client.send_timeout(TaskMessage::new(SOURCE, target, text), DEADLINE).unwrap();
}

/// A server whose loop a consumer can borrow. Its client has another context, so the test's thread never turns it.
struct Lender {
    context: Context,
    server: Server,
    far: Context,
    client: AsyncClient,
    probe: TaskQueue,
    consumer: JoinHandle<()>,
    has_left: mpsc::Receiver<()>,
    release: mpsc::Sender<()>,
}

impl Lender {
    fn new(config: ServerConfig) -> Self {
        let ((context, server), far) = (serve(config), Context::new().unwrap());
        let (queue, probe) = (server.register_queue(TARGET).unwrap(), server.register_queue(PROBE).unwrap());
        let ((left, has_left), (release, released)) = (mpsc::channel(), mpsc::channel());
        let consumer = thread::spawn(move || {
            while !next_batch(&queue).iter().any(|payload| payload == b"leave") {}
            left.send(()).unwrap();
            _ = released.recv();
        });
        let client = far.connect_async(server.local_addr()).unwrap();
        Self { context, server, far, client, probe, consumer, has_left, release }
    }

    /// Returns once the consumer has been seen to turn the loop, which it keeps while it waits.
    fn lend(&self) {
        wait_until("the consumer has the loop", || {
            let (tell, told) = mpsc::channel();
            on_delivery(&self.probe, move || _ = tell.send(thread::current().id()));
            post(&self.client, PROBE, "who turns?");
            let turner = told.recv_timeout(DEADLINE).unwrap();
            self.probe.try_recv().unwrap();
            let has_it = turner == self.consumer.thread().id();
            if !has_it {
                post(&self.client, TARGET, "wait anew");
            }
            has_it
        });
    }

    /// Has the consumer borrow the loop, and then stay in its own code.
    fn abandon(&self) {
        self.lend();
        post(&self.client, TARGET, "leave");
        self.has_left.recv_timeout(DEADLINE).unwrap();
    }

    fn end(self) {
        drop(self.release);
        self.consumer.join().unwrap();
    }
}

#[test]
fn a_lone_message_is_written_by_its_sender() {
    let (rig, (near, server)) = (Rig::new(), serve(ServerConfig::new()));
    let client = near.connect_async(rig.server.local_addr()).unwrap();
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    // Not on this thread, which would remember the client and write for it before it next sleeps.
    thread::scope(|scope| {
        scope.spawn(|| {
            channel.send(b"opens").unwrap();
            channel.flush(DEADLINE).unwrap();
        });
    });
    assert_eq!(take_payloads(&rig.queue, 1), [b"opens"]);

    // A waker holds the I/O thread, since a hook would also keep senders from writing.
    let ((held, is_held), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let (probe, released) = (server.register_queue(PROBE).unwrap(), Mutex::new(released));
    on_delivery(&probe, move || {
        _ = held.send(thread::current());
        _ = released.lock().unwrap().recv();
    });
    let prober = rig.context.connect_async(server.local_addr()).unwrap();
    post(&prober, PROBE, "hold");
    assert_eq!(is_held.recv_timeout(DEADLINE).unwrap().name(), Some("taskwire-io-0"));

    // A new thread has sent nothing lately, however fast this one is.
    thread::scope(|scope| _ = scope.spawn(|| channel.send(b"alone").unwrap()));
    assert_eq!(take_payloads(&rig.queue, 1), [b"alone"]);
    drop(release);
}

#[test]
fn a_borrower_in_its_own_code_does_not_stop_an_async_waiter() {
    let lender = Lender::new(ServerConfig::new());
    let (queue, alarm) = (lender.server.register_queue(OTHER).unwrap(), Arc::new(Alarm::default()));
    assert!(queue.poll_recv(&mut task::Context::from_waker(&alarm.clone().into())).is_pending());
    lender.abandon();
    post(&lender.client, OTHER, "awaited");
    alarm.wait();
    assert!(matches!(queue.try_recv(), Ok(Delivery::Batch(batch)) if batch.iter().eq([b"awaited"])));
    lender.end();
}

#[test]
fn a_borrower_in_its_own_code_does_not_stop_another_task() {
    let lender = Lender::new(fixed_window(16 * KIB));
    let queue = lender.server.register_queue(OTHER).unwrap();
    lender.abandon();
    stream(&mut Flow::open(&lender.client, SOURCE, OTHER, KIB), &queue, 2000);
    lender.end();
}

#[test]
fn a_borrower_in_its_own_code_does_not_stop_heartbeats() {
    let lender = Lender::new(ServerConfig::new());
    let peer = lender.far.bind(loopback()).unwrap();
    let proxy = Proxy::to(peer.local_addr());
    let config = ClientConfig::new().link(LinkConfig::new().heartbeat(Duration::from_millis(5)));
    let client = lender.context.connect_async_with(proxy.address(), config).unwrap();
    wait_until("the link is up", || client.stats().sessions == 1);
    lender.abandon();
    for _ in 0..10 {
        let before = proxy.bytes_read(Direction::ToServer);
        wait_until("a heartbeat passes", || proxy.bytes_read(Direction::ToServer) > before);
    }
    lender.end();
}

#[test]
fn hooks_run_on_the_io_thread_while_the_loop_is_borrowed() {
    let (tell, told) = mpsc::channel();
    let link = LinkConfig::new().on_event(move |event| _ = tell.send((event.change().clone(), thread::current())));
    let lender = Lender::new(ServerConfig::new().link(link));
    let expect = |expected| {
        let (change, thread) = told.recv_timeout(DEADLINE).unwrap();
        assert_eq!((change, thread.name()), (expected, Some("taskwire-io-0")));
    };
    expect(LinkChange::Up);
    for _ in 0..5 {
        lender.lend();
        let client = lender.far.connect_async(lender.server.local_addr()).unwrap();
        expect(LinkChange::Up);
        lender.lend();
        client.close(DEADLINE).unwrap();
        expect(LinkChange::Closed);
    }
    lender.abandon();
    lender.end();
}

#[test]
fn a_destructor_can_block_during_a_panic() {
    struct Farewell<'a>(&'a Rig, &'a mut u32);

    impl Drop for Farewell<'_> {
        fn drop(&mut self) {
            let Rig { client, queue, .. } = self.0;
            // It counts, since a second panic would abort. Many rounds, so that some borrow the loop.
            let round = || {
                client.send_timeout(TaskMessage::new(SOURCE, TARGET, "bye"), DEADLINE).is_ok()
                    && client.flush(DEADLINE).is_ok()
                    && matches!(queue.recv_timeout(DEADLINE), Ok(Delivery::Batch(_)))
                    && matches!(queue.recv_timeout(Duration::from_millis(2)), Err(RecvError::TimedOut))
            };
            *self.1 = (0..50).take_while(|_| round()).count() as u32;
        }
    }

    let (rig, mut rounds) = (Rig::new(), 0);
    thread::scope(|scope| {
        let task = scope.spawn(|| {
            let _farewell = Farewell(&rig, &mut rounds);
            panic!("the task fails");
        });
        task.join().unwrap_err();
    });
    assert_eq!(rounds, 50);
    stream(&mut rig.flow(2, KIB), &rig.queue, 1000);
    rig.assert_link_never_broke();
    rig.client.close(DEADLINE).unwrap();
}

/// With one I/O thread a waiter polls the sockets, and with more it only watches for its wake-up.
fn busy_rigs(busy_poll: Duration) -> impl Iterator<Item = Rig> {
    [1, 2].into_iter().map(move |threads| {
        let context = Context::new_with(ContextConfig::new().io_threads(threads).busy_poll(busy_poll)).unwrap();
        let server = context.bind(loopback()).unwrap();
        let queue = server.register_queue(TARGET).unwrap();
        Rig { client: context.connect_async(server.local_addr()).unwrap(), context, server, queue }
    })
}

#[test]
fn busy_polling_delivers_during_the_spin_and_after_it() {
    for rig in [Duration::from_micros(1), Duration::from_secs(1)].into_iter().flat_map(busy_rigs) {
        let mut flow = rig.flow(1, KIB);
        for _ in 0..10 {
            stream(&mut flow, &rig.queue, 1);
        }
        stream(&mut flow, &rig.queue, 1000);
        flow.channel.finish().unwrap();
        assert_end(next(&rig.queue));
        rig.client.close(DEADLINE).unwrap();
    }
}

#[test]
fn busy_polling_ends_at_a_timeout() {
    for rig in busy_rigs(Duration::from_secs(1)) {
        // So many that waits which spun for their whole second would pass the deadline.
        let deadline = Instant::now() + DEADLINE;
        for timeout in [Duration::from_micros(100), Duration::from_millis(2)].repeat(DEADLINE.as_secs() as usize) {
            let started = Instant::now();
            assert!(matches!(rig.queue.recv_timeout(timeout), Err(RecvError::TimedOut)));
            assert!(started.elapsed() >= timeout, "it gave up early");
            assert!(Instant::now() < deadline, "it spins past its timeout");
        }
        stream(&mut rig.flow(1, KIB), &rig.queue, 10);
    }
}
