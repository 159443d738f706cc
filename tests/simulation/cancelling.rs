//! What an abort means to the calls that other threads are waiting in.

use crate::calls::{cause, once};
use crate::pair::{MOMENT, Pair, SOURCE, TARGET};
use std::fmt::Debug;
use std::pin::pin;
use std::task::Poll;
use taskwire::internals::network::confirming;
use taskwire::{Error, FlushError, LostReason, Outbound, TaskId, TaskMessage};

fn message(target: TaskId) -> TaskMessage {
    TaskMessage::new(SOURCE, target, "never sent")
}

#[track_caller]
fn assert_aborted(outcome: &Poll<Result<impl Debug, Error>>) {
    assert!(matches!(outcome, Poll::Ready(Err(Error::Lost(LostReason::Aborted)))), "{outcome:?}");
}

#[test]
fn a_confirmed_send_fails_if_its_pair_is_leased_and_aborted() {
    let pair = Pair::new();
    let client = confirming(&pair.client);
    let mut send = pin!(client.send_async(message(TARGET)));
    assert!(once(&mut send).is_pending());
    pair.client.channel(SOURCE, TARGET).unwrap().abort();
    assert_aborted(&once(send).map_err(cause));
    assert!(matches!(once(pair.client.flush_async()), Poll::Ready(Ok(()))));
}

#[test]
fn a_flush_and_a_close_that_an_abort_cuts_short_count_what_is_lost() {
    let mut pair = Pair::new();
    let client = pair.client.clone();
    client.try_send(message(TaskId(999))).unwrap();
    let (mut flush, mut close) = (pin!(client.flush_async()), pin!(client.close_async()));
    assert!(once(&mut flush).is_pending() && once(&mut close).is_pending());
    client.abort();
    assert!(client.take_loss().is_none());
    pair.network.run_for(MOMENT);
    for outcome in [once(close), once(flush)] {
        assert_aborted(&outcome.clone().map_err(|failure: FlushError| failure.error().clone()));
        assert!(matches!(outcome, Poll::Ready(Err(failure)) if failure.not_sent() == 1));
    }
    pair.close().0.unwrap();
}
