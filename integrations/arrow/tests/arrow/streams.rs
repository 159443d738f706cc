//! Batches over streams that the consumer opens.

use crate::arbitrary::Arbitrary;
use crate::link::*;
use crate::support::{DEADLINE, wait_until};
use crate::values::rows;
use arrow_array::{Array, Int8Array, Int64Array, NullArray, RecordBatch, StringArray};
use futures::FutureExt;
use futures::executor::block_on;
use std::thread;
use taskwire::streams::{Error, Receiver, Sender, Streams, StreamsConfig};
use taskwire::{Context, LinkConfig};
use taskwire_arrow::{Decoder, Problem, SendError, StreamError, StreamReceiver, StreamSender};

/// Only the consumer knows that messages end at [`LIMIT`].
struct Workers {
    producer: Streams,
    consumer: Streams,
}

impl Workers {
    fn new() -> Self {
        let bind = |config| Streams::bind(&Context::new().unwrap(), "127.0.0.1:0", config).unwrap();
        let narrow = StreamsConfig::new().link(LinkConfig::new().max_message_size(LIMIT));
        Self { producer: bind(StreamsConfig::new()), consumer: bind(narrow) }
    }

    fn stream(&self) -> (Sender, Receiver) {
        let receiver = self.consumer.open(self.producer.local_addr(), "rows", 1).unwrap().remove(0);
        (self.producer.accept().unwrap().senders.remove(0), receiver)
    }

    fn ends(&self) -> (StreamSender, StreamReceiver) {
        let (sender, receiver) = self.stream();
        (StreamSender::new(sender), StreamReceiver::new(receiver))
    }
}

fn read_all(mut receiver: StreamReceiver, is_async: bool) -> Vec<RecordBatch> {
    std::iter::from_fn(|| if is_async { block_on(receiver.recv_async()) } else { receiver.recv() }.unwrap()).collect()
}

#[test]
fn changing_schemas_arrive_whole_or_split_in_both_forms() {
    let (workers, mut split) = (Workers::new(), 0);
    for seed in 0..60 {
        let mut arbitrary = Arbitrary::new(seed);
        let sent = [arbitrary.stream(4, 40), arbitrary.stream(4, if seed < 16 { 3000 } else { 40 })].concat();
        let ((mut sender, receiver), is_async) = (workers.ends(), seed % 2 == 0);
        let received = thread::scope(|scope| {
            let received = scope.spawn(move || read_all(receiver, is_async));
            for batch in &sent {
                if is_async { block_on(sender.send_async(batch)) } else { sender.send(batch) }.unwrap();
            }
            if is_async { block_on(sender.finish_async()) } else { sender.finish() }.unwrap();
            received.join().unwrap()
        });
        assert!(rows(&received) == rows(&sent), "seed {seed}");
        split += usize::from(received.len() > sent.len());
    }
    assert!(split >= 3, "{split} split");
}

#[test]
fn a_cancelled_send_sends_all_of_its_batch_or_none() {
    let workers = Workers::new();
    let (mut sender, receiver) = workers.ends();
    let large = numbers(0..4_000_000);
    assert!(sender.send_async(&large).now_or_never().is_none());
    assert!(sender.send_async(&numbers(0..1)).now_or_never().is_none());
    thread::scope(|scope| {
        scope.spawn(|| sender.finish().unwrap());
        assert!(arrow_select::concat::concat_batches(&large.schema(), &read_all(receiver, false)).unwrap() == large);
    });
}

#[test]
fn the_producers_error_follows_its_rows_and_a_refused_batch_sends_none() {
    let workers = Workers::new();
    let (mut sender, mut receiver) = workers.ends();
    sender.send(&numbers(0..3)).unwrap();
    let error = sender.send(&batch_of(StringArray::from(vec!["short".to_owned(), "x".repeat(LIMIT)]))).unwrap_err();
    assert!(matches!(error, SendError::RowTooLarge { row: 1, limit: LIMIT, .. }), "{error}");
    sender.into_inner().fail(b"a row is too large").unwrap();

    assert_eq!(receiver.recv().unwrap(), Some(numbers(0..3)));
    for _ in 0..2 {
        assert!(
            matches!(receiver.recv(), Err(StreamError::Stream(Error::Failed(text))) if text == "a row is too large")
        );
    }
}

#[test]
fn each_end_learns_that_the_other_was_dropped() {
    let workers = Workers::new();
    let (mut sender, mut receiver) = workers.ends();
    sender.send(&numbers(0..3)).unwrap();
    receiver.recv().unwrap();
    drop(receiver);
    assert!(matches!(sender.get_ref().wait_closed(DEADLINE), Err(Error::Cancelled)));
    assert!(matches!(sender.send(&numbers(0..3)), Err(SendError::Stream(Error::Cancelled))));

    let (sender, mut receiver) = workers.ends();
    drop(sender);
    assert!(matches!(receiver.recv(), Err(StreamError::Stream(Error::Lost { .. }))));
}

#[test]
fn bad_data_never_turns_into_a_clean_end() {
    let workers = Workers::new();
    let (mut sender, receiver) = workers.stream();
    sender.send(b"not Arrow").and(sender.finish()).unwrap();
    let mut receiver = StreamReceiver::new(receiver);
    assert!(receiver.recv().unwrap_err().to_string().contains("does not start as"));
    assert!(receiver.recv().is_err() && block_on(receiver.recv_async()).is_err());
}

#[test]
fn a_decoders_limits_and_schema_hold_for_both_ends() {
    let (workers, nulls) = (Workers::new(), batch_of(NullArray::new(1000)));
    let decoder = Decoder::new().max_expansion(1000).expect_schema(nulls.schema());
    let (sender, receiver) = workers.stream();
    let (mut sender, mut receiver) =
        (StreamSender::new(sender).limits_of(&decoder), StreamReceiver::with_decoder(receiver, &decoder));
    sender.send(&nulls).and(sender.send(&batch_of(Int8Array::from(vec![1])))).unwrap();
    assert_eq!([(); 3].map(|()| receiver.recv().unwrap().unwrap().num_rows()), [334, 334, 332]);
    assert!(matches!(receiver.recv(), Err(StreamError::Decode(Problem::UnexpectedSchema(_)))));
}

#[test]
fn a_batch_is_decoded_in_place_with_the_default_settings() {
    let workers = Workers::new();
    let (mut sender, mut receiver) = workers.ends();
    for len in [64, 1000, 3000] {
        sender.send(&table_of([0, 1].map(|_| shared(Int64Array::from_iter_values(0..len))))).unwrap();
        let batch = receiver.recv().unwrap().unwrap();
        let [first, second] = [0, 1].map(|column| batch.column(column).to_data().buffers()[0].data_ptr());
        assert_eq!(first, second, "the columns do not lie in one message");
    }
}

#[test]
fn schemas_without_end_do_not_hold_the_executor() {
    let (workers, valid) = (Workers::new(), encode(&Link::new().server, &[numbers(0..3)]));
    let (mut sender, receiver) = workers.stream();
    let payloads = || std::iter::repeat_n(&valid[0], 100).chain([&valid[1]]);
    payloads().for_each(|payload| sender.send(payload).unwrap());
    let bytes = payloads().map(|payload| payload.len() as u64).sum();
    wait_until("all of it has arrived", || receiver.queued_bytes() >= bytes);
    let mut receiver = StreamReceiver::new(receiver);
    assert!(receiver.recv_async().now_or_never().is_none());
    assert_eq!(block_on(receiver.recv_async()).unwrap(), Some(numbers(0..3)));
}

#[test]
fn the_ends_and_their_futures_can_move_between_threads() {
    fn is_send(_: impl Send) {}
    let workers = Workers::new();
    let (mut sender, mut receiver) = workers.ends();
    is_send((sender.send_async(&numbers(0..1)), receiver.recv_async()));
    is_send((&sender, &receiver));
    is_send(sender.finish_async());
}
