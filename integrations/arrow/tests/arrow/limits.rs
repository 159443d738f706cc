//! What a sender accepts is within each of the receiver's limits.

use crate::arbitrary::Arbitrary;
use crate::link::*;
use crate::values::rows;
use arrow_array::types::Int64Type;
use arrow_array::*;
use arrow_buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow_schema::{Field, FieldRef, Schema};
use arrow_select::nullif::nullif;
use std::collections::HashMap;
use taskwire_arrow::{Decoder, SendError};

fn count(batches: &[RecordBatch]) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}

fn field_of(array: &dyn Array) -> FieldRef {
    Field::new("item", array.data_type().clone(), true).into()
}

/// A dictionary of `values` numbers from `first` on, whose keys use them in turn.
fn coded(first: i64, values: i64, rows: i32) -> ArrayRef {
    let keys = Int32Array::from_iter_values((0..rows).map(|row| row % values as i32));
    shared(DictionaryArray::new(keys, shared(Int64Array::from_iter_values(first..first + values))))
}

#[test]
fn rows_that_take_no_memory_are_split_by_the_default_limit() {
    const ROWS: usize = 1 << 30;
    let options = RecordBatchOptions::new().with_row_count(Some(ROWS));
    let run = RunArray::<Int64Type>::try_new(&vec![ROWS as i64].into(), &Int8Array::from(vec![1])).unwrap();
    let text = Buffer::from_vec(vec![0_u8; 1 << 16]);
    let link = Link::new();
    for sent in [
        RecordBatch::try_new_with_options(Schema::empty().into(), Vec::new(), &options).unwrap(),
        batch_of(NullArray::new(ROWS)),
        batch_of(run),
        batch_of(BinaryViewArray::new(vec![1 << 16; 1 << 13].into(), vec![text], None)),
    ] {
        let (received, errors) = link.carry(Decoder::new(), std::slice::from_ref(&sent));
        assert!(errors.is_empty() && count(&received) == sent.num_rows(), "{errors:?}");
        assert!((2..20).contains(&received.len()), "{} pieces", received.len());
    }
}

#[test]
fn a_dictionary_that_describes_too_much_goes_in_parts_and_its_rows_stay_together() {
    let sent = batch_of(DictionaryArray::new(Int32Array::from_iter_values(0..100), shared(NullArray::new(1 << 30))));
    assert_eq!(Link::new().assert_carries(Decoder::new(), &[sent]).len(), 1);
}

#[test]
fn what_cannot_be_split_is_refused_and_the_channel_goes_on() {
    let nulls = NullArray::new(1 << 30);
    let long_list = ListArray::new(field_of(&nulls), OffsetBuffer::from_lengths([0, 1 << 30]), shared(nulls), None);
    let long_text = DictionaryArray::new(Int8Array::from(vec![0]), shared(StringArray::from(vec!["x".repeat(5000)])));
    let wordy = Schema::empty().with_metadata(HashMap::from([("note".to_owned(), "x".repeat(4 << 20))]));
    let endless = batch_of(NullArray::new(1 << 60));
    let sent = [batch_of(long_list), batch_of(long_text), RecordBatch::new_empty(wordy.into()), endless, numbers(0..3)];

    let link = Link::new();
    let (received, errors) = link.carry(Decoder::new().max_dictionary_bytes(4096), &sent);
    assert_eq!(received, [numbers(0..3)]);
    assert!(matches!(errors[0], SendError::RowAboveLimit { row: 1, setting: "max_expansion", .. }), "{errors:?}");
    assert!(matches!(errors[1], SendError::RowAboveLimit { setting: "max_dictionary_bytes", limit: 4096, .. }));
    assert!(matches!(errors[2], SendError::SchemaTooLarge { limit: 0x40_0000, .. }));
    assert!(errors[3].to_string().contains("max_expansion"));

    let (received, errors) = link.carry(Decoder::new().max_expansion(1 << 31).max_schema_bytes(5 << 20), &sent[..3]);
    assert!(errors.is_empty() && received.len() == 3, "{errors:?}");
}

#[test]
fn dictionaries_that_fit_only_one_by_one_go_in_parts() {
    let sent = table_of([coded(0, 4000, 4000), coded(1, 4000, 4000), coded(2, 4000, 4000), coded(3, 5, 4000)]);
    let received = Link::new().assert_carries(Decoder::new().max_dictionary_bytes(40_000), &[sent.clone(), sent]);
    assert!(received.len() <= 8, "{} pieces", received.len());
}

#[test]
fn old_dictionaries_make_way_for_new_ones() {
    let sent = [[1, 1000], [1000, 1], [1, 1000]].map(|sizes| table_of(sizes.map(|size| coded(0, size, 1000))));
    assert_eq!(Link::new().assert_carries(Decoder::new().max_dictionary_bytes(12_000), &sent), sent);
}

#[test]
fn any_batch_arrives_or_is_refused_whole_under_any_limits() {
    let link = Link::new();
    let (mut split, mut refused) = (0, 0);
    for seed in 0..250 {
        let mut arbitrary = Arbitrary::new(seed);
        let sent = arbitrary.stream(3, 60);
        let (bytes, expansion) = (arbitrary.rng.usize(300..3000), arbitrary.rng.usize(..40));
        let (received, errors) = link.carry(Decoder::new().max_dictionary_bytes(bytes).max_expansion(expansion), &sent);
        assert!(errors.iter().all(|error| matches!(error, SendError::RowAboveLimit { .. })), "seed {seed}: {errors:?}");

        let (received_rows, mut missing) = (rows(&received), 0);
        let mut rest = &received_rows[..];
        for batch in &sent {
            match rest.strip_prefix(&rows([batch])[..]) {
                Some(after) => rest = after,
                None => missing += 1,
            }
        }
        assert!(rest.is_empty() && missing <= errors.len(), "seed {seed}");
        split += usize::from(received.len() > sent.len());
        refused += usize::from(!errors.is_empty());
    }
    assert!(split > 20 && (1..40).contains(&refused), "{split} split, {refused} refused");
}

/// Each kind of array that holds the three `values`, one in each row.
fn holders(values: &ArrayRef) -> Vec<ArrayRef> {
    let (field, values) = (|| field_of(values), || values.clone());
    let union =
        |offsets| UnionArray::try_new([(3, field())].into_iter().collect(), vec![3; 3].into(), offsets, vec![values()]);
    let key = Field::new("key", arrow_schema::DataType::Int8, false);
    let pairs = StructArray::from(vec![(key.into(), shared(Int8Array::from(vec![1; 3]))), (field(), values())]);
    let entries = Field::new("entries", pairs.data_type().clone(), false);
    let mut holders = vec![
        shared(ListArray::new(field(), OffsetBuffer::from_lengths([1; 3]), values(), None)),
        shared(LargeListArray::new(field(), OffsetBuffer::from_lengths([1; 3]), values(), None)),
        shared(ListViewArray::new(field(), vec![0, 1, 2].into(), vec![1; 3].into(), values(), None)),
        shared(LargeListViewArray::new(field(), vec![0, 1, 2].into(), vec![1; 3].into(), values(), None)),
        shared(FixedSizeListArray::new(field(), 1, values(), None)),
        shared(MapArray::new(entries.into(), OffsetBuffer::from_lengths([1; 3]), pairs.clone(), None, false)),
        shared(pairs),
        shared(union(None).unwrap()),
        shared(union(Some(vec![0, 1, 2].into())).unwrap()),
        shared(RunArray::try_new(&Int32Array::from(vec![1, 2, 3]), &values()).unwrap()),
    ];
    holders.push(shared(DictionaryArray::new(Int8Array::from(vec![0, 1, 2]), values())));
    holders
}

#[test]
fn bytes_behind_a_null_do_not_count_at_any_depth() {
    let texts = ["small".to_owned(), "x".repeat(2 * LIMIT), "the last of the three".to_owned()];
    let is_too_large = BooleanArray::from(vec![false, true, false]);
    let link = Link::narrow();
    for plain in [
        shared(StringArray::from_iter_values(&texts)),
        shared(LargeBinaryArray::from_iter_values(&texts)),
        shared(StringViewArray::from_iter_values(&texts)),
    ] {
        let replaced = nullif(&plain, &is_too_large).unwrap();
        let mut columns = holders(&replaced);
        for holder in holders(&plain) {
            let nulls = NullBuffer::from(vec![true, false, true]);
            columns.push(shared(StructArray::new([field_of(&holder)].into(), vec![holder], Some(nulls))));
        }
        let variants = [(0, field_of(&plain)), (1, field_of(&is_too_large))].into_iter().collect();
        let children = vec![plain, shared(is_too_large.clone())];
        columns
            .extend([replaced, shared(UnionArray::try_new(variants, vec![0, 1, 0].into(), None, children).unwrap())]);
        for column in columns {
            let sent = table_of([column]);
            assert_eq!(link.assert_carries(Decoder::new(), &[sent.slice(1, 2), sent]).len(), 2);
        }
    }
}
