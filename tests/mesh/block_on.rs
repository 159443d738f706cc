//! `Context::block_on`, which the mesh's blocking calls are made of.

use crate::support::{DEADLINE, next, serve, wait_until};
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use std::future::{pending, poll_fn, ready};
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use taskwire::{Context, Error, Outbound, ServerConfig, TaskId, TaskMessage};

const TASK: TaskId = TaskId(7);

fn message() -> TaskMessage {
    TaskMessage::new(TaskId(1), TASK, "hello")
}

#[test]
fn it_is_woken_by_a_queue_and_by_the_engines_own_channel() {
    let (context, server) = serve(ServerConfig::new());
    let queue = server.register_queue(TASK).unwrap();
    let client = Context::new().unwrap().connect_async(server.local_addr()).unwrap();
    let ((order, mut orders), (ask, asked)) = (mpsc::unbounded(), std::sync::mpsc::channel());
    let other = thread::spawn(move || {
        for wants_order in asked {
            if wants_order { order.unbounded_send(()).unwrap() } else { client.send(message()).unwrap() }
        }
    });
    for wants_order in [true, false].repeat(500) {
        ask.send(wants_order).unwrap();
        let is_order = poll_fn(|waker| match orders.poll_next_unpin(waker) {
            Poll::Ready(_) => Poll::Ready(true),
            Poll::Pending => queue.poll_recv(waker).map(|_| false),
        });
        assert_eq!(context.block_on(DEADLINE, is_order).unwrap(), wants_order);
    }
    drop(ask);
    other.join().unwrap();
}

#[test]
fn it_does_the_io_while_it_waits() {
    struct Witness(mpsc::UnboundedSender<ThreadId>);

    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            _ = self.0.unbounded_send(thread::current().id());
        }
    }

    let (context, server) = serve(ServerConfig::new());
    let queue = server.register_queue(TASK).unwrap();
    let client = Context::new().unwrap().connect_async(server.local_addr()).unwrap();
    wait_until("this thread has delivered a message", || {
        let (tell, mut told) = mpsc::unbounded();
        assert!(queue.poll_recv(&mut task::Context::from_waker(&Arc::new(Witness(tell)).into())).is_pending());
        client.send(message()).unwrap();
        let deliverer = context.block_on(DEADLINE, told.next()).unwrap();
        next(&queue);
        deliverer == Some(thread::current().id())
    });
}

#[test]
fn it_polls_once_unless_it_is_woken_and_leaves_the_park_token_alone() {
    let (context, mut polls) = (Context::new().unwrap(), 0);
    thread::current().unpark();
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        let never = poll_fn(|_| {
            polls += 1;
            Poll::<()>::Pending
        });
        assert!(matches!(context.block_on(timeout, never), Err(Error::TimedOut)));
    }
    assert_eq!(polls, 2);
    let start = Instant::now();
    thread::park_timeout(DEADLINE);
    assert!(start.elapsed() < DEADLINE, "the token was taken");
}

#[test]
fn a_future_that_keeps_waking_itself_still_times_out() {
    let restless = poll_fn(|context| {
        context.waker().wake_by_ref();
        Poll::<()>::Pending
    });
    assert!(matches!(Context::new().unwrap().block_on(Duration::from_millis(5), restless), Err(Error::TimedOut)));
}

#[test]
fn a_threads_calls_share_a_waker() {
    let context = Context::new().unwrap();
    let waker = || -> Waker { context.block_on(DEADLINE, poll_fn(|it| Poll::Ready(it.waker().clone()))).unwrap() };
    let first = waker();
    assert_eq!(first.data(), waker().data());
}

#[test]
fn a_nested_call_does_not_take_the_outer_ones_wake_up() {
    let (context, (done, mut is_done)) = (Context::new().unwrap(), oneshot::channel());
    let mut done = Some(done);
    let outer = poll_fn(|waker| {
        let polled = std::pin::Pin::new(&mut is_done).poll(waker);
        if let Some(done) = done.take() {
            done.send(()).unwrap();
            context.block_on(DEADLINE, ready(())).unwrap();
        }
        polled
    });
    context.block_on(DEADLINE, outer).unwrap().unwrap();
}

#[test]
fn it_reports_a_deadlock_on_a_manual_reactors_thread() {
    let (context, _reactor) = Context::manual().unwrap();
    assert_eq!(context.block_on(DEADLINE, ready(7)).unwrap(), 7);
    assert!(matches!(context.block_on(DEADLINE, pending::<()>()), Err(Error::WouldDeadlock)));
    let elsewhere = thread::spawn(move || context.block_on(Duration::from_millis(1), pending::<()>()));
    assert!(matches!(elsewhere.join().unwrap(), Err(Error::TimedOut)));
}
