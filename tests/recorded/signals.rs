//! Urgent markers and progress against the released server, which has neither.

use crate::client::{accept, connect, play_server};
use crate::recording;
use crate::scripts::{self, TARGET};
use crate::support::{DEADLINE, wait_until};
use std::pin::pin;
use std::task::{Context, Poll};
use std::thread;
use taskwire::internals::network::Signal;
use taskwire::{Channel, Error, Overtaken, SendError, TaskId, Unsupported};

const BARRIER: &[u8] = b"barrier";

type Outcome = Result<Overtaken, SendError<()>>;

#[track_caller]
fn assert_lacks<T: std::fmt::Debug>(outcome: Result<T, SendError<()>>, what: Unsupported) {
    let error = outcome.unwrap_err();
    assert!(matches!(error.error(), Error::Unsupported(it) if *it == what) && !error.is_unconfirmed(), "{error}");
}

/// The call has to wait until `greet` has let the server answer, and to be woken then.
fn poll_across(greet: impl FnOnce(), mut call: impl FnMut(&mut Context<'_>) -> Poll<Outcome>) -> Outcome {
    let signal = Signal::default();
    let context = &mut Context::from_waker(signal.waker());
    assert!(signal.take() && call(context).is_pending());
    greet();
    wait_until("the call is woken", || signal.is_raised());
    let Poll::Ready(outcome) = call(context) else { panic!("the call still waits") };
    outcome
}

fn try_every_call(channel: &mut Channel) {
    let signal = Signal::default();
    let Poll::Ready(polled) = channel.poll_send_urgent(&mut Context::from_waker(signal.waker()), BARRIER) else {
        panic!("the call waits")
    };
    let awaited = futures::executor::block_on(channel.send_urgent_async(BARRIER));
    for outcome in [polled, awaited, channel.try_send_urgent(BARRIER), channel.send_urgent(BARRIER)] {
        assert_lacks(outcome, Unsupported::Urgent);
    }
    assert_lacks(channel.send_progress(2), Unsupported::Progress);
}

/// `first` makes a call before the handshake. The server then has to get just what the released client sent it, and
/// the script's flushes and its close have to succeed.
fn check(first: fn(&mut Channel, Box<dyn FnOnce() + '_>) -> Outcome) {
    let (client, listener) = connect();
    let (greet, greeting) = std::sync::mpsc::channel();
    let script = thread::spawn(move || {
        let mut channel = client.channel(TaskId(1), TARGET).unwrap();
        channel.send_progress(1).unwrap();
        assert!(channel.try_send_urgent(BARRIER).unwrap_err().is_full());
        assert_lacks(first(&mut channel, Box::new(|| greet.send(()).unwrap())), Unsupported::Urgent);
        // It must not wait for the progress that was dropped.
        channel.flush(DEADLINE).unwrap();
        scripts::pause_on(&client, channel, try_every_call);
    });
    greeting.recv_timeout(DEADLINE).unwrap();
    play_server(recording::PAUSE, accept(&listener));
    script.join().unwrap();
}

#[test]
fn a_blocking_call_fails_with_the_handshake_and_nothing_is_sent() {
    check(|channel, greet| {
        greet();
        channel.send_urgent(BARRIER)
    });
}

#[test]
fn a_polled_call_fails_with_the_handshake_and_nothing_is_sent() {
    check(|channel, greet| poll_across(greet, |context| channel.poll_send_urgent(context, BARRIER)));
}

#[test]
fn an_async_call_fails_with_the_handshake_and_nothing_is_sent() {
    check(|channel, greet| {
        let mut call = pin!(channel.send_urgent_async(BARRIER));
        poll_across(greet, |context| call.as_mut().poll(context))
    });
}
