//! Rows go where their keys say.

use crate::arbitrary::Arbitrary;
use crate::link::*;
use crate::values::rows;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type, Int64Type};
use arrow_array::*;
use futures::executor::block_on;
use std::collections::HashMap;
use std::sync::Arc;
use taskwire::TaskId;
use taskwire_arrow::{Backlog, BatchReceiver, BatchSender, Event, Partitioner, SendError, partition};

/// Each row's partition.
fn places(keys: impl Array + 'static, count: usize) -> Vec<usize> {
    let numbers = Arc::new(Int64Array::from_iter_values(0..keys.len() as i64)) as ArrayRef;
    let mut places = vec![usize::MAX; keys.len()];
    let batch = RecordBatch::try_from_iter([("key", Arc::new(keys) as ArrayRef), ("row", numbers)]).unwrap();
    for (place, part) in partition(&batch, &[0], count).unwrap().iter().enumerate() {
        part.column(1).as_primitive::<Int64Type>().values().iter().for_each(|&row| places[row as usize] = place);
    }
    places
}

fn fan_out(link: &Link, count: u32) -> (Partitioner, Vec<BatchReceiver>) {
    let outputs = (0..count).map(|task| BatchSender::new(link.client.channel(SOURCE, TaskId(task)).unwrap()));
    (Partitioner::new(outputs, [0]), (0..count).map(|task| BatchReceiver::new(link.queue(TaskId(task)))).collect())
}

#[test]
fn equal_keys_of_any_type_meet_and_rows_keep_their_order() {
    for seed in 0..300 {
        let mut arbitrary = Arbitrary::new(seed);
        let schema = arbitrary.schema(2);
        let whole = arbitrary.batch(&schema, 30);
        let mut places = HashMap::new();
        for batch in [whole.slice(7, 9), whole.slice(20, 0), arbitrary.batch(&schema, 10), whole] {
            let parts: Vec<_> = partition(&batch, &[0], 5).unwrap().iter().map(|part| rows([part])).collect();
            for (place, part) in parts.iter().enumerate() {
                part.iter()
                    .for_each(|row| assert_eq!(*places.entry(row[0].clone()).or_insert(place), place, "seed {seed}"));
            }
            let mut sorted = rows([&batch]);
            sorted.sort_by_key(|row| places[&row[0]]);
            assert!(parts.concat() == sorted, "seed {seed}");
        }
    }
}

#[test]
fn a_keys_partition_is_fixed_and_does_not_depend_on_its_encoding() {
    let texts = [Some("Oslo"), None, Some(""), Some("Santiago de Compostela"), Some("Oslo")];
    let expected = [915, 502, 466, 947, 915];
    assert_eq!(places(StringArray::from_iter(texts), 1000), expected);
    assert_eq!(places(LargeStringArray::from_iter(texts), 1000), expected);
    assert_eq!(places(StringViewArray::from_iter(texts), 1000), expected);
    assert_eq!(places(DictionaryArray::<Int8Type>::from_iter(texts), 1000), expected);
    assert_eq!(places(RunArray::<Int32Type>::from_iter(texts), 1000), expected);
    assert_eq!(places(Int64Array::from(vec![0, 1, -1]), 1000), [844, 547, 237]);
    assert_eq!(places(Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN]), 1000), [82, 82, 232, 232]);
}

#[test]
fn regular_keys_spread_evenly() {
    for step in [1, 8, 1 << 32] {
        let keys = batch_of(Int64Array::from_iter_values((0..8000).map(|key| key * step)));
        assert!(partition(&keys, &[0], 8).unwrap().iter().all(|part| (880..1120).contains(&part.num_rows())));
    }
}

#[test]
fn bad_keys_and_no_outputs_are_errors() {
    let problem = |keys: &[usize], count| partition(&numbers(0..3), keys, count).unwrap_err().to_string();
    assert!(problem(&[1], 2).contains("the key is column 1, but the batch has 1"));
    assert!(problem(&[], 2).contains("one key") && problem(&[0], 0).contains("one output"));
}

#[test]
fn each_channel_gets_its_part_in_every_form_of_send() {
    let link = Link::narrow();
    let (mut partitioner, receivers) = fan_out(&link, 3);
    let large = numbers(0..120_000);
    crate::support::wait_until("the batch is accepted", || partitioner.try_send(&large).is_ok());
    assert_eq!(partitioner.backlog(), Backlog::Waiting);
    assert!(partitioner.try_send(&large).unwrap_err().is_full());
    std::thread::scope(|scope| {
        for (mut receiver, part) in receivers.into_iter().zip(partition(&numbers(0..160_000), &[0], 3).unwrap()) {
            scope.spawn(move || {
                let (pieces, end) = batches(&mut receiver);
                assert!(arrow_select::concat::concat_batches(&part.schema(), &pieces).unwrap() == part);
                assert!(matches!(end, Event::End(_)));
            });
        }
        partitioner.send(&numbers(120_000..120_001)).unwrap();
        block_on(partitioner.send_async(&numbers(120_001..160_000))).unwrap();
        block_on(partitioner.finish_async()).unwrap();
    });
}

#[test]
fn a_row_above_the_limit_keeps_every_part_back() {
    let link = Link::narrow();
    let (mut partitioner, mut receivers) = fan_out(&link, 3);
    let texts = (0..100).map(|row| if row == 60 { "x".repeat(LIMIT) } else { row.to_string() });
    let error = partitioner.send(&batch_of(StringArray::from_iter_values(texts))).unwrap_err();
    assert!(matches!(error, SendError::RowTooLarge { row: 60, .. }), "{error}");
    partitioner.finish().unwrap();
    assert!(receivers.iter_mut().all(|receiver| matches!(event(receiver), Event::End(_))));
}
