//! The async and polled calls, and a manual context.

use crate::kit::*;
use crate::support::{DEADLINE, loopback, wait_until};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{self, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use taskwire::mesh::{Change, Error, Mesh};
use taskwire::{Context, IConnection, Reactor, RecvError};

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// Polls only when it is woken, so that a lost wake-up fails.
fn drive<T>(reactor: &mut Reactor, future: impl Future<Output = T> + Send) -> T {
    let (flag, mut future, deadline) = (Arc::new(Flag(true.into())), pin!(future), Instant::now() + DEADLINE);
    let waker = Waker::from(flag.clone());
    loop {
        if flag.0.swap(false, SeqCst)
            && let Poll::Ready(output) = future.as_mut().poll(&mut task::Context::from_waker(&waker))
        {
            return output;
        }
        assert!(Instant::now() < deadline, "the future was not woken");
        reactor.turn(Some(Duration::from_millis(10))).unwrap();
    }
}

#[test]
fn two_meshes_run_on_one_manual_context() {
    let (context, mut reactor) = Context::manual().unwrap();
    let [a, b] = ["a", "b"].map(|name| Mesh::bind(&context, name, [(name, loopback())], config()).unwrap());
    let table = [("a", a.server().local_addr()), ("b", b.server().local_addr())];
    [&a, &b].into_iter().for_each(|mesh| mesh.update(0, table).unwrap());

    assert!(matches!(a.try_wait(), Err(Error::Waiting(_))));
    assert!(matches!(a.wait(DEADLINE), Err(Error::Transport(taskwire::Error::WouldDeadlock))));
    assert_eq!(a.recv_timeout(DEADLINE), Err(RecvError::WouldDeadlock));
    drive(&mut reactor, a.wait_async()).unwrap();
    assert_eq!(drive(&mut reactor, b.recv_async()).unwrap().change(), &Change::Joined);

    assert!(matches!(a.close(DEADLINE), Err(Error::Transport(taskwire::Error::WouldDeadlock))));
    drive(&mut reactor, a.close_async()).unwrap();
    assert_eq!(drive(&mut reactor, b.recv_async()).unwrap().change(), &Change::Left);
    drop(reactor);
    assert_eq!(b.try_recv(), Err(RecvError::Closed));
}

#[test]
fn a_polled_receive_is_woken_by_an_event_and_by_the_end_of_the_server() {
    let ([a, b], flag) = (joined(["a", "b"]), Arc::new(Flag::default()));
    let waker = Waker::from(flag.clone());
    let after = |cause: &dyn Fn()| {
        let mut polled = a.poll_recv(&mut task::Context::from_waker(&waker));
        assert!(polled.is_pending());
        cause();
        while polled.is_pending() {
            wait_until("it is woken", || flag.0.swap(false, SeqCst));
            polled = a.poll_recv(&mut task::Context::from_waker(&waker));
        }
        polled.map(|event| event.map(|event| event.change().clone()))
    };
    assert_eq!(after(&|| b.close(DEADLINE).unwrap()), Poll::Ready(Ok(Change::Left)));
    assert_eq!(after(&|| a.server().close(DEADLINE).unwrap()), Poll::Ready(Err(RecvError::Closed)));
}

#[test]
fn a_dropped_future_leaves_no_waker_behind() {
    let (a, flag) = (Worker::new("a"), Arc::new(Flag::default()));
    assert!(pin!(a.recv_async()).poll(&mut task::Context::from_waker(&flag.clone().into())).is_pending());
    wait_until("the waker is dropped", || Arc::strong_count(&flag) == 1);
    assert_eq!(a.recv_timeout(Duration::from_millis(1)), Err(RecvError::TimedOut));
}
