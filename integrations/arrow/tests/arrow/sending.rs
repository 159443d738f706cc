//! What a sender sends, and in which order.

use crate::link::*;
use crate::support::{DEADLINE, serve};
use crate::values::rows;
use arrow_array::types::Int32Type;
use arrow_array::*;
use arrow_schema::{DataType, Field, Schema};
use futures::{FutureExt, StreamExt};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use taskwire::{Error, IConnection, LostReason, Outbound, ServerConfig, TaskId};
use taskwire_arrow::{Backlog, BatchReceiver, BatchSender, Event, SendError};

fn words(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|word| format!("the word with the number {word:07}"))
}

fn coded(values: &ArrayRef, keys: std::ops::Range<i32>) -> RecordBatch {
    batch_of(DictionaryArray::<Int32Type>::new(keys.collect(), values.clone()))
}

fn kinds(batches: &[RecordBatch]) -> String {
    let kind =
        |payload: &[u8]| arrow_ipc::root_as_message(&payload[8..]).unwrap().header_type().variant_name().unwrap();
    encode(&serve(ServerConfig::new()).1, batches).iter().map(|payload| &kind(payload)[..1]).collect()
}

fn size(batches: &[RecordBatch]) -> usize {
    encode(&serve(ServerConfig::new()).1, batches).iter().map(|payload| payload.len()).sum()
}

/// Sends a batch of many messages to a consumer that is not reading, so that most of it stays in the backlog.
pub fn start_backlog(sender: &mut BatchSender) -> RecordBatch {
    let large = numbers(0..100_000);
    crate::support::wait_until("the batch is accepted", || match sender.try_send(&large) {
        Ok(backlog) => backlog == Backlog::Waiting || panic!("all of it fitted"),
        Err(error) => !error.is_full() && panic!("{error}"),
    });
    large
}

#[test]
fn a_schema_and_a_dictionary_are_sent_only_when_they_change() {
    let [first, equal, other] =
        [4, 4, 5].map(|count| Arc::new(StringArray::from_iter_values(words(count))) as ArrayRef);
    let batches = [&first, &first, &equal, &other].map(|values| coded(values, 0..3));
    assert_eq!(kinds(&batches), "SDRRRDR");
    assert_eq!(kinds(&[batches[0].clone(), numbers(0..1), numbers(0..0), batches[0].clone()]), "SDRSRRSDR");
}

#[test]
fn a_slice_leaves_its_parents_data_behind() {
    let texts = || StringArray::from_iter_values(words(20_000));
    let item = Arc::new(Field::new("item", DataType::Utf8, true));
    let lists =
        ListViewArray::new(item.clone(), (0..20_000).collect(), vec![1; 20_000].into(), Arc::new(texts()), None);
    let variants = [(0, item)].into_iter().collect();
    let union =
        UnionArray::try_new(variants, vec![0; 20_000].into(), Some((0..20_000).collect()), vec![Arc::new(texts())]);
    let runs = RunArray::try_new(&Int32Array::from_iter_values(1..=20_000), &texts()).unwrap();
    for parent in [
        batch_of(texts()),
        batch_of(StringViewArray::from_iter_values(words(20_000))),
        coded(&(Arc::new(texts()) as ArrayRef), 0..20_000),
        batch_of(lists),
        batch_of(union.unwrap()),
        batch_of(runs),
    ] {
        let size = size(&[parent.slice(5000, 10)]);
        assert!(size < 1500, "{size} bytes for {:?}", parent.schema());
    }
}

#[test]
fn a_large_dictionary_is_sent_whole_once_that_pays() {
    let values: ArrayRef = Arc::new(StringArray::from_iter_values(words(1000)));
    let kinds = kinds(&vec![coded(&values, 0..100); 100]);
    assert_eq!(kinds, format!("S{}{}", "DR".repeat(9), "R".repeat(91)));
}

#[test]
fn a_dictionary_above_the_limit_goes_in_parts() {
    let sent = coded(&(Arc::new(StringArray::from_iter_values(words(5000))) as ArrayRef), 0..5000);
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.send(&sent).and(sender.send_marker(b"")).unwrap());
        assert!(rows(&batches(&mut receiver).0) == rows([&sent]));
    });
}

#[test]
fn a_row_above_the_limit_fails_its_whole_batch() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let texts = |last| words(5000).chain(["x".repeat(last)]);
    for sent in [
        batch_of(StringArray::from_iter_values(texts(LIMIT))),
        batch_of(StringViewArray::from_iter_values(texts(LIMIT))),
    ] {
        let error = sender.send(&sent).unwrap_err();
        assert!(
            matches!(error, SendError::RowTooLarge { row: 5000, size, limit: LIMIT, .. } if size > LIMIT),
            "{error}"
        );
    }
    let fits = batch_of(StringViewArray::from_iter_values(texts(LIMIT - 512))).slice(4999, 2);
    sender.send(&fits).and(sender.finish()).unwrap();
    assert_eq!(rows(&batches(&mut receiver).0), rows([&fits]));
}

#[test]
fn a_schema_that_cannot_be_sent_is_refused() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let wordy = Schema::empty().with_metadata(HashMap::from([("note".to_owned(), "x".repeat(LIMIT))]));
    let error = sender.send(&RecordBatch::new_empty(wordy.into())).unwrap_err();
    assert!(matches!(error, SendError::SchemaTooLarge { limit: LIMIT, .. }), "{error}");

    let coded = |values| DataType::Dictionary(DataType::Int8.into(), Box::new(values));
    let deep = (0..100).fold(DataType::Int8, |item, _| DataType::new_list(item, true));
    for data_type in [coded(coded(DataType::Utf8)), deep] {
        let error = sender.send(&batch_of(new_empty_array(&data_type))).unwrap_err();
        assert!(error.to_string().contains("cannot carry this schema"), "{error}");
    }
    sender.send(&numbers(0..3)).unwrap();
    assert_eq!(batch(&mut receiver), numbers(0..3));
}

#[test]
fn a_batch_that_found_no_room_leaves_the_dictionaries_right() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let batch =
        |turn: usize| coded(&(Arc::new(StringArray::from_iter_values(words(turn + 9).skip(turn))) as ArrayRef), 0..9);
    let accepted = (0..100_000).take_while(|&turn| sender.try_send(&batch(turn)).is_ok()).count();
    assert!(accepted < 100_000);
    // The receiver may have the refused batch's dictionary by now.
    let sent: Vec<_> = (0..accepted).chain([accepted - 1, accepted]).map(batch).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| sent[accepted..].iter().try_for_each(|batch| sender.send(batch)).and(sender.finish()).unwrap());
        assert!(batches(&mut receiver).0 == sent);
    });
}

#[test]
fn progress_markers_and_the_end_stay_behind_a_backlog() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let large = start_backlog(&mut sender);
    sender.send_progress(5).unwrap();
    assert!(sender.try_send_marker(b"early").unwrap_err().is_full());
    assert!(sender.try_send(&numbers(0..1)).unwrap_err().is_full());
    assert!(sender.send_async(&numbers(0..1)).now_or_never().is_none());
    std::thread::scope(|scope| {
        scope.spawn(|| sender.send_marker(b"barrier").and(sender.finish()).unwrap());
        let (pieces, next) = batches(&mut receiver);
        assert!(rows(&pieces) == rows([&large]));
        assert!(matches!(next, Event::Progress(progress) if progress.time() == 5));
        assert!(matches!(event(&mut receiver), Event::Marker(marker) if marker.payload() == b"barrier"));
        assert!(matches!(event(&mut receiver), Event::End(_)));
    });
}

#[test]
fn an_abort_is_a_loss_for_the_consumer_and_none_for_the_client() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let large = start_backlog(&mut sender);
    taskwire_arrow::Partitioner::new([sender], [0]).abort();
    let (pieces, last) = batches(&mut receiver);
    assert!(matches!(last, Event::Lost(lost) if *lost.reason() == LostReason::Aborted));
    assert!(pieces.iter().map(RecordBatch::num_rows).sum::<usize>() < large.num_rows());
    link.client.flush(DEADLINE).unwrap();
}

#[test]
fn an_idle_sender_learns_that_its_consumer_has_gone() {
    let link = Link::new();
    let (mut sender, mut receiver) = link.ends();
    let closed = sender.wait_closed_async();
    sender.send(&numbers(0..3)).unwrap();
    batch(&mut receiver);
    assert!(matches!(sender.wait_closed(Duration::ZERO), Err(Error::TimedOut)));
    drop(receiver);
    assert!(matches!(sender.wait_closed(DEADLINE), Err(Error::Lost { .. })));
    assert!(matches!(closed.now_or_never(), Some(Err(Error::Lost { .. }))));
}

#[test]
fn a_marker_holds_only_its_channel_and_a_loss_follows_the_rows() {
    let link = Link::new();
    let (mut held, mut receiver) = link.ends();
    held.send_marker(b"").and(held.send(&numbers(0..1))).and(held.flush(DEADLINE)).unwrap();
    let marker = event(&mut receiver);
    BatchSender::new(link.channel(TaskId(2))).send(&numbers(1..2)).unwrap();
    assert_eq!(batch(&mut receiver), numbers(1..2));
    assert!(matches!(event(&mut receiver), Event::Lost(lost) if lost.source() == TaskId(2)));
    assert_eq!(receiver.decoder().channels(), 0);
    drop(marker);
    assert_eq!(batch(&mut receiver), numbers(0..1));
}

#[test]
fn the_stream_ends_when_the_server_has_closed() {
    let (_, server) = serve(ServerConfig::new());
    let mut receiver = BatchReceiver::new(server.register_queue(TARGET).unwrap());
    assert!(receiver.next().now_or_never().is_none());
    assert!(receiver.try_recv().is_err() && receiver.recv_timeout(Duration::from_millis(1)).is_err());
    let mut sender = BatchSender::new(server.local_client().channel(SOURCE, TARGET).unwrap());
    sender.send(&numbers(0..3)).and(sender.flush(DEADLINE)).unwrap();
    server.close(DEADLINE).unwrap();
    let events: Vec<_> = futures::executor::block_on_stream(receiver).collect();
    assert!(matches!(events[..], [Ok(Event::Rows(_)), Ok(Event::Lost(_))]), "{events:?}");
}

#[test]
fn the_futures_can_move_between_threads() {
    fn is_send(_: impl Send) {}
    let (mut sender, mut receiver) = Link::new().ends();
    is_send((sender.send_async(&numbers(0..1)), receiver.recv_async()));
    is_send(taskwire_arrow::Partitioner::new([sender], [0]).send_async(&numbers(0..1)));
}
