//! A reactor that the engine turns.

mod support;

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};
use support::proxy::Proxy;
use support::{DEADLINE, KIB, loopback, next, payload, serve, take_payloads};
use taskwire::{
    AsyncClient, Context, ContextConfig, Delivery, Error, IConnection, LostReason, Outbound, Reactor, RecvError,
    Server, ServerConfig, TaskId, TaskMessage, TaskQueue,
};

const SOURCE: TaskId = TaskId(1);
const TARGET: TaskId = TaskId(7);

struct Worker {
    context: Context,
    reactor: Reactor,
    server: Server,
    queue: TaskQueue,
}

impl Worker {
    fn new() -> Self {
        let (context, reactor) = Context::manual().unwrap();
        let server = context.bind(loopback()).unwrap();
        Self { queue: server.register_queue(TARGET).unwrap(), context, reactor, server }
    }

    fn client(&self) -> AsyncClient {
        self.context.connect_async(self.server.local_addr()).unwrap()
    }
}

/// Each turn may sleep for as long as the test has left, so a lost wake-up fails it.
#[track_caller]
fn turn_until<T>(reactor: &mut Reactor, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        let outcome = look();
        let left = deadline.checked_duration_since(Instant::now()).expect("timed out");
        match outcome {
            Some(outcome) => return outcome,
            None => _ = reactor.turn(Some(left)).unwrap(),
        }
    }
}

fn message(text: &'static str) -> TaskMessage {
    TaskMessage::new(SOURCE, TARGET, text)
}

#[test]
fn one_thread_moves_many_windows_through_cuts() {
    const COUNT: u64 = 20_000;
    let Worker { context, mut reactor, server, queue } = Worker::new();
    let proxy = Proxy::to(server.local_addr());
    let mut channel = context.connect_async(proxy.address()).unwrap().channel(SOURCE, TARGET).unwrap();
    let (mut sent, mut received) = (0, 0);
    turn_until(&mut reactor, || {
        while sent < COUNT && channel.try_send(&payload(0, sent, KIB)).is_ok() {
            sent += 1;
        }
        while let Ok(Delivery::Batch(batch)) = queue.try_recv() {
            for arrived in &batch {
                assert!(arrived == payload(0, received, KIB), "message {received} is wrong");
                received += 1;
                if received % 5000 == 1 {
                    proxy.cut();
                }
            }
        }
        (received == COUNT).then_some(())
    });
    assert!(server.stats().resumes > 0);
}

#[test]
fn nothing_moves_between_turns() {
    let mut worker = Worker::new();
    let client = worker.client();
    client.try_send(message("waits")).unwrap();
    thread::scope(|scope| {
        let outcome = scope.spawn(|| worker.queue.recv_timeout(Duration::from_millis(100)));
        assert!(matches!(outcome.join().unwrap(), Err(RecvError::TimedOut)));
    });
    assert_eq!(worker.server.stats().connections, 0);
    assert!(matches!(turn_until(&mut worker.reactor, || worker.queue.try_recv().ok()), Delivery::Batch(_)));
}

#[test]
fn a_call_that_would_wait_for_its_own_thread_fails_and_loses_nothing() {
    let mut worker = Worker::new();
    let (client, confirmed) = (worker.client(), worker.context.connect(worker.server.local_addr()).unwrap());
    let deadlocks = |error: &Error| assert!(matches!(error, Error::WouldDeadlock), "{error}");
    assert!(matches!(worker.queue.recv(), Err(RecvError::WouldDeadlock)));
    assert!(matches!(worker.server.control_queue().recv_timeout(DEADLINE), Err(RecvError::WouldDeadlock)));
    let refused = confirmed.send(message("never sent")).unwrap_err();
    deadlocks(refused.error());
    assert!(!refused.is_unconfirmed());

    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    let accepted = (0..1 << 20).take_while(|_| channel.send(&[0; KIB]).is_ok()).count();
    deadlocks(channel.send(&[0; KIB]).unwrap_err().error());
    deadlocks(channel.flush(DEADLINE).unwrap_err().error());
    deadlocks(client.flush(DEADLINE).unwrap_err().error());
    deadlocks(worker.context.shutdown(DEADLINE).unwrap_err().error());
    channel.finish().unwrap();
    deadlocks(client.close(DEADLINE).unwrap_err().error());

    let mut arrived = 0;
    let end = turn_until(&mut worker.reactor, || {
        std::iter::from_fn(|| worker.queue.try_recv().ok()).find(|delivery| match delivery {
            Delivery::Batch(batch) => {
                arrived += batch.len();
                false
            }
            _ => true,
        })
    });
    assert!(matches!(end, Delivery::End(_)), "{end:?}");
    assert_eq!(arrived, accepted);
    turn_until(&mut worker.reactor, || client.close(DEADLINE).ok());
}

#[test]
fn other_threads_block_as_usual_and_can_shut_the_context_down() {
    let Worker { context, mut reactor, server, queue } = Worker::new();
    let user = thread::spawn(move || {
        context.connect(server.local_addr()).unwrap().send_timeout(message("confirmed"), DEADLINE).unwrap();
        assert_eq!(take_payloads(&queue, 1), [b"confirmed"]);
        context.shutdown(DEADLINE).unwrap();
        (context, server)
    });
    assert!(matches!(reactor.block_on(std::future::pending::<()>()), Err(Error::Closed)));
    let _still_alive = user.join().unwrap();
    assert!(matches!(reactor.turn(None), Err(Error::Closed)));
}

#[test]
fn turning_ends_once_dropped_handles_have_delivered_what_they_had() {
    let (_far, server) = serve(ServerConfig::new());
    let queue = server.register_queue(TARGET).unwrap();
    let (context, mut reactor) = Context::manual().unwrap();
    let mut channel = context.connect_async(server.local_addr()).unwrap().channel(SOURCE, TARGET).unwrap();
    channel.send(b"the tail").unwrap();
    channel.finish().unwrap();
    drop(context);
    assert!(matches!(reactor.block_on(std::future::pending::<()>()), Err(Error::Closed)));
    assert_eq!(take_payloads(&queue, 1), [b"the tail"]);
    assert!(matches!(next(&queue), Delivery::End(_)));
}

#[test]
fn the_waker_ends_the_next_turn_or_one_that_sleeps() {
    let (_context, mut reactor) = Context::manual().unwrap();
    let (waker, started) = (reactor.waker(), Instant::now());
    waker.wake_by_ref();
    assert!(!reactor.turn(Some(DEADLINE)).unwrap());
    let (ask, asked) = mpsc::channel();
    let waking = thread::spawn(move || asked.iter().for_each(|()| waker.wake_by_ref()));
    for _ in 0..1000 {
        ask.send(()).unwrap();
        reactor.turn(Some(DEADLINE)).unwrap();
        assert!(started.elapsed() < DEADLINE, "a wake-up was lost");
    }
    drop(ask);
    waking.join().unwrap();
}

#[test]
fn block_on_turns_until_the_future_is_ready() {
    let mut worker = Worker::new();
    let client = worker.client();
    client.try_send(message("awaited")).unwrap();
    let delivery = worker.reactor.block_on(worker.queue.recv_async()).unwrap().unwrap();
    assert!(matches!(delivery, Delivery::Batch(batch) if batch.iter().eq([b"awaited"])));
}

#[test]
fn dropping_the_reactor_fails_every_waiter() {
    let Worker { context, mut reactor, server, queue } = Worker::new();
    let (client, control) = (context.connect_async(server.local_addr()).unwrap(), server.control_queue());
    let unregistered = TaskId(8);
    let mut open = client.channel(SOURCE, TARGET).unwrap();
    open.send(b"held").unwrap();
    turn_until(&mut reactor, || queue.try_recv().ok());
    let mut stuck = client.channel(SOURCE, unregistered).unwrap();
    while stuck.try_send(&[0; KIB]).is_ok() {}
    let stopped = |error: &Error| assert!(matches!(error, Error::Lost(LostReason::ReactorStopped)), "{error}");
    thread::scope(|scope| {
        scope.spawn(|| stopped(stuck.send_timeout(&[0; KIB], DEADLINE).unwrap_err().error()));
        scope.spawn(|| stopped(client.flush(DEADLINE).unwrap_err().error()));
        scope.spawn(|| assert!(matches!(control.recv_timeout(DEADLINE), Err(RecvError::Closed))));
        scope.spawn(|| {
            assert!(matches!(next(&queue), Delivery::Lost(lost) if *lost.reason() == LostReason::ReactorStopped));
            assert!(matches!(queue.recv_timeout(DEADLINE), Err(RecvError::Closed)));
        });
        drop(reactor);
    });
    assert!(matches!(context.bind("127.0.0.1:0"), Err(Error::Closed)));
    stopped(context.shutdown(DEADLINE).unwrap_err().error());
}

#[test]
fn a_manual_context_refuses_io_threads() {
    let refused = Context::manual_with(ContextConfig::new().io_threads(2)).unwrap_err();
    assert!(matches!(refused, Error::InvalidSetting { setting: "io_threads", .. }));
}

/// A reactor inside another event loop, which turns it only when its descriptor or its timeout says so.
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod nested {
    use super::*;
    use mio::{Events, Interest, Poll, Token, unix::SourceFd};
    use std::os::fd::{AsFd, AsRawFd};
    use support::proxy::Direction;
    use taskwire::{ClientConfig, LinkConfig};

    /// Edge-triggered, which forgives less.
    struct Outer(Poll);

    impl Outer {
        fn around(reactor: &Reactor) -> Self {
            let poll = Poll::new().unwrap();
            poll.registry()
                .register(&mut SourceFd(&reactor.as_fd().as_raw_fd()), Token(0), Interest::READABLE)
                .unwrap();
            Self(poll)
        }

        /// Says whether the descriptor became readable.
        fn wait(&mut self, timeout: Duration) -> bool {
            let mut events = Events::with_capacity(1);
            self.0.poll(&mut events, Some(timeout)).unwrap();
            !events.is_empty()
        }

        #[track_caller]
        fn drive_until(&mut self, reactor: &mut Reactor, mut is_done: impl FnMut() -> bool) {
            let deadline = Instant::now() + DEADLINE;
            while !is_done() {
                self.wait(reactor.next_timeout().map_or(DEADLINE, |timeout| timeout.min(DEADLINE)));
                assert!(Instant::now() < deadline, "timed out");
                reactor.turn(Some(Duration::ZERO)).unwrap();
            }
        }
    }

    /// No timer of this link makes up for a lost wake-up.
    fn without_timers() -> LinkConfig {
        let never = 100 * DEADLINE;
        LinkConfig::new().heartbeat(never).silence_timeout(never).handshake_timeout(never).session_timeout(never)
    }

    #[test]
    fn it_moves_many_windows() {
        const COUNT: u64 = 20_000;
        let (context, mut reactor) = Context::manual().unwrap();
        let server = context.bind_with(loopback(), ServerConfig::new().link(without_timers())).unwrap();
        let queue = server.register_queue(TARGET).unwrap();
        let client = context.connect_async_with(server.local_addr(), ClientConfig::new().link(without_timers()));
        let (mut channel, mut sent, mut received) = (client.unwrap().channel(SOURCE, TARGET).unwrap(), 0, 0);
        Outer::around(&reactor).drive_until(&mut reactor, || {
            while sent < COUNT && channel.try_send(&payload(0, sent, KIB)).is_ok() {
                sent += 1;
            }
            while let Ok(Delivery::Batch(batch)) = queue.try_recv() {
                for arrived in &batch {
                    assert!(arrived == payload(0, received, KIB), "message {received} is wrong");
                    received += 1;
                }
            }
            received == COUNT
        });
    }

    #[test]
    fn its_timeout_keeps_heartbeats_going() {
        let (_far, server) = serve(ServerConfig::new().link(without_timers()));
        let (proxy, (context, mut reactor)) = (Proxy::to(server.local_addr()), Context::manual().unwrap());
        let config = ClientConfig::new().link(without_timers().heartbeat(Duration::from_millis(5)));
        let (client, mut outer) =
            (context.connect_async_with(proxy.address(), config).unwrap(), Outer::around(&reactor));
        outer.drive_until(&mut reactor, || client.stats().sessions == 1);
        for _ in 0..10 {
            let before = proxy.bytes_read(Direction::ToServer);
            outer.drive_until(&mut reactor, || proxy.bytes_read(Direction::ToServer) > before);
        }
    }

    #[test]
    fn a_send_on_another_thread_makes_its_descriptor_readable() {
        let (_far, server) = serve(ServerConfig::new().link(without_timers()));
        let (queue, (context, mut reactor)) = (server.register_queue(TARGET).unwrap(), Context::manual().unwrap());
        let config = ClientConfig::new().link(without_timers());
        let (client, mut outer) =
            (context.connect_async_with(server.local_addr(), config).unwrap(), Outer::around(&reactor));
        outer.drive_until(&mut reactor, || client.stats().sessions == 1);
        for _ in 0..20 {
            let is_idle = (0..1000).any(|_| {
                reactor.turn(Some(Duration::ZERO)).unwrap();
                reactor.next_timeout() != Some(Duration::ZERO) && !outer.wait(Duration::ZERO)
            });
            assert!(is_idle, "a turn is always due");
            thread::scope(|scope| {
                scope.spawn(|| client.try_send(message("from afar")).unwrap());
                assert!(outer.wait(DEADLINE), "the descriptor never became readable");
            });
            reactor.block_on(client.flush_async()).unwrap().unwrap();
            assert_eq!(take_payloads(&queue, 1), [b"from afar"]);
        }
    }
}
