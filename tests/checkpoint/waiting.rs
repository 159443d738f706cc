//! The blocking and async calls, and the timeout.

use crate::rig::{Rig, Source, TARGET, describe, input};
use crate::support::{DEADLINE, KIB, serve, wait_until};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use taskwire::checkpoint::{Aligner, AlignerConfig, Event};
use taskwire::{RecvError, ServerConfig, TaskId};

const SHORT: Duration = Duration::from_millis(20);

#[test]
fn a_blocked_call_ends_the_alignment_at_its_deadline() {
    for recv in [Aligner::recv, |aligner: &mut Aligner| aligner.recv_timeout(2 * DEADLINE)] {
        let (mut rig, [mut a, _late]) = Rig::with(AlignerConfig::new().timeout(SHORT));
        a.marker(1);
        let before = Instant::now();
        rig.take(&["started 1"]);
        assert!(rig.aligner.deadline().unwrap() >= before + SHORT);

        // On a thread, so that the test fails if the call never returns.
        let (mut aligner, (done, outcome)) = (rig.aligner, mpsc::channel());
        std::thread::spawn(move || done.send((describe(&recv(&mut aligner).unwrap()), aligner.deadline())));
        assert_eq!(outcome.recv_timeout(DEADLINE).unwrap(), (vec!["unaligned 1".into()], None));
        assert!(before.elapsed() >= SHORT);
    }
}

#[test]
fn a_call_that_does_not_wait_keeps_the_deadline_too() {
    let (mut rig, [mut a, _late]) = Rig::with(AlignerConfig::new().timeout(SHORT));
    a.marker(1);
    rig.take(&["started 1"]);
    wait_until("the snapshot", || matches!(rig.aligner.try_recv(), Ok(Event::Snapshot { aligned: false, .. })));
}

#[test]
fn the_callers_timeout_leaves_the_alignment_alone() {
    for timeout in [2 * DEADLINE, Duration::MAX] {
        let (mut rig, [mut a, mut b]) = Rig::with(AlignerConfig::new().timeout(timeout));
        a.marker(1);
        assert!(matches!(rig.aligner.recv_timeout(Duration::ZERO), Ok(Event::Started(_))));
        assert_eq!(rig.aligner.recv_timeout(SHORT).unwrap_err(), RecvError::TimedOut);
        b.marker(1);
        assert!(matches!(rig.aligner.recv_timeout(Duration::MAX), Ok(Event::Snapshot { aligned: true, .. })));
        assert_eq!(rig.aligner.deadline(), None);
    }
}

#[test]
fn a_checkpoint_that_waits_for_nothing_is_aligned_whatever_the_timeout() {
    let (mut rig, [mut only]) = Rig::with(AlignerConfig::new().timeout(Duration::ZERO));
    only.marker(1);
    rig.expect(&["started 1", "aligned 1", "complete 1"]);
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn a_future_is_woken_and_cancelling_it_loses_nothing() {
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    let (mut rig, [mut a, mut b, mut c]) = Rig::new();
    let flag = Arc::new(Flag::default());
    let waker = Waker::from(flag.clone());
    let mut context = Context::from_waker(&waker);
    a.marker(1);
    rig.take(&["started 1"]);
    b.marker(1);
    {
        // It takes the second barrier, which yields no event, before it is dropped.
        let mut future = pin!(sendable(rig.aligner.recv_async()));
        assert!(future.as_mut().poll(&mut context).is_pending());
        c.marker(1);
        wait_until("the wake-up", || flag.0.load(SeqCst));
    }
    let polled = pin!(rig.aligner.recv_async()).poll(&mut context);
    assert!(matches!(polled, Poll::Ready(Ok(Event::Snapshot { aligned: true, .. }))));
}

#[test]
fn by_default_little_lies_in_front_of_a_barrier_once_the_aligner_reads() {
    let (_context, server) = serve(ServerConfig::new());
    let mut aligner = Aligner::new(AlignerConfig::new());
    aligner.add_queue(&server.register_queue(TARGET).unwrap(), [TaskId(0)]);
    assert_eq!(aligner.try_recv().unwrap_err(), RecvError::Empty);
    let mut source = Source::open(&server.local_client(), input(0));
    // A flush on the aligner's own thread could lift the target.
    std::thread::scope(|scope| _ = scope.spawn(|| _ = source.progress(0)));
    let accepted = (0..1000).take_while(|_| source.channel.try_send(&[0; KIB]).is_ok()).count();
    assert!(accepted < 10, "{accepted} messages lie before a consumer that has taken none");
}
