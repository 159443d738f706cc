//! Batches that Arrow finds valid and its own constructors or kernels do not take.

use crate::link::*;
use crate::values::rows;
use arrow_array::*;
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef, UnionMode};
use taskwire::checkpoint::Input;
use taskwire_arrow::{Decoder, Problem, partition};

const ROWS: usize = 12;

fn keys() -> ArrayRef {
    shared(Int32Array::from_iter_values(0..ROWS as i32))
}

fn field(name: &str, data_type: &DataType, is_nullable: bool) -> FieldRef {
    Field::new(name, data_type.clone(), is_nullable).into()
}

fn schema_with(data_type: DataType) -> SchemaRef {
    Schema::new(vec![Field::new("column", DataType::Int32, true), Field::new("column", data_type, true)]).into()
}

/// Each kind of parent of `items`, with one in each row, built as Arrow's reader of C data would.
fn parents(item: FieldRef, items: &ArrayRef) -> [ArrayRef; 4] {
    let offsets = Buffer::from_iter(0..=ROWS as i32);
    [
        (DataType::List(item.clone()), vec![offsets.clone()]),
        (DataType::ListView(item.clone()), vec![offsets, Buffer::from_vec(vec![1_i32; ROWS + 1])]),
        (DataType::FixedSizeList(item.clone(), 1), Vec::new()),
        (DataType::Struct([item].into()), Vec::new()),
    ]
    .map(|(data_type, buffers)| {
        let data = ArrayData::builder(data_type).len(ROWS).buffers(buffers).child_data(vec![items.to_data()]);
        let data = data.build().unwrap();
        data.validate_full().unwrap();
        make_array(data)
    })
}

/// Whole, and partitioned by each column.
#[track_caller]
fn assert_arrives(link: &Link, sent: RecordBatch) {
    assert_eq!(link.assert_carries(Decoder::new(), std::slice::from_ref(&sent))[0].schema(), sent.schema());
    for key in 0..sent.num_columns() {
        let parts = partition(&sent, &[key], 3).unwrap();
        assert!(parts.iter().all(|part| part.schema() == sent.schema()));
        let (mut arrived, sent) = (rows(&link.assert_carries(Decoder::new(), &parts)), rows([&sent]));
        arrived.sort_by_key(|row| sent.iter().position(|sent| sent == row));
        assert_eq!(arrived, sent);
    }
}

#[test]
fn a_schema_can_differ_from_its_arrays_in_nested_fields() {
    let link = Link::new();
    let of = |name, is_nullable| parents(field(name, &DataType::Int32, is_nullable), &keys());
    let any_names = RecordBatchOptions::new().with_match_field_names(false);
    for ((column, renamed), wider) in of("item", false).into_iter().zip(of("other", false)).zip(of("other", true)) {
        let schema = schema_with(renamed.data_type().clone());
        let renamed = RecordBatch::try_new_with_options(schema, vec![keys(), column], &any_names).unwrap();
        assert_arrives(&link, renamed.clone());
        assert_arrives(&link, renamed.with_schema(schema_with(wider.data_type().clone())).unwrap());
    }
}

#[test]
fn a_schema_can_list_other_variants_than_its_union() {
    let link = Link::new();
    let [a, b, c] = [(0, "a"), (1, "b"), (2, "c")].map(|(id, name)| (id, field(name, &DataType::Int32, true)));
    for mode in [UnionMode::Sparse, UnionMode::Dense] {
        let ids = (0..ROWS as i8).map(|row| row % 2).collect();
        let offsets = (mode == UnionMode::Dense).then(|| (0..ROWS as i32).collect());
        let children = vec![keys(), shared(Int32Array::from(vec![-1; ROWS]))];
        let union = UnionArray::try_new([a.clone(), b.clone()].into_iter().collect(), ids, offsets, children).unwrap();
        let with = |variants: &[&(i8, FieldRef)]| {
            let data_type = DataType::Union(variants.iter().copied().cloned().collect(), mode);
            table_of([keys(), shared(union.clone())]).with_schema(schema_with(data_type)).unwrap()
        };
        assert_arrives(&link, with(&[&b, &a]));
        // Arrow 60 lets the schema have more variants than the array, and Arrow 59 fewer.
        if cfg!(feature = "arrow-59") {
            assert!(link.carry(Decoder::new(), &[with(&[&a])]).1[0].to_string().contains("lacks the variant 1"));
        } else {
            assert_arrives(&link, with(&[&c, &b, &a]));
        }
    }
}

#[test]
fn required_items_can_be_null_by_way_of_their_own_children() {
    let link = Link::new();
    let texts = shared(StringArray::from_iter((0..ROWS).map(|row| (row % 3 > 0).then(|| row.to_string()))));
    let variants = [(0, field("text", &DataType::Utf8, true))].into_iter().collect();
    for items in [
        shared(NullArray::new(ROWS)),
        shared(DictionaryArray::new(Int8Array::from_iter_values(0..ROWS as i8), texts.clone())),
        shared(DictionaryArray::new(Int8Array::from(vec![1; ROWS]), texts.clone())),
        shared(RunArray::try_new(&Int32Array::from_iter_values(1..=ROWS as i32), &texts).unwrap()),
        shared(UnionArray::try_new(variants, vec![0; ROWS].into(), None, vec![texts]).unwrap()),
    ] {
        for column in parents(field("item", items.data_type(), false), &items) {
            assert_arrives(&link, table_of([keys(), column]));
        }
    }
}

#[test]
fn a_dictionary_can_have_more_values_than_its_keys_reach() {
    let values = shared(Int64Array::from_iter_values(0..300));
    let items = shared(DictionaryArray::new(Int8Array::from_iter_values(0..ROWS as i8), values));
    let link = Link::new();
    for column in parents(field("item", items.data_type(), true), &items) {
        assert_arrives(&link, table_of([keys(), column]));
    }
}

#[test]
fn a_list_of_nulls_is_partitioned_without_a_look_at_each() {
    let (item, lengths) = (field("item", &DataType::Null, true), OffsetBuffer::from_lengths([1 << 40; ROWS]));
    let lists = LargeListArray::new(item, lengths, shared(NullArray::new(ROWS << 40)), None);
    let parts = partition(&table_of([keys(), shared(lists)]), &[0], 3).unwrap();
    assert_eq!(parts.iter().map(RecordBatch::num_rows).sum::<usize>(), ROWS);
}

/// A batch whose only dictionary is a column, or a list's items.
fn with_order(is_nested: bool, is_ordered: bool) -> RecordBatch {
    let column = shared(DictionaryArray::new(Int8Array::from_iter_values(0..ROWS as i8), keys()));
    let item = Field::new("item", column.data_type().clone(), true).with_dict_is_ordered(is_ordered);
    if is_nested {
        return table_of(parents(item.into(), &column).into_iter().take(1));
    }
    RecordBatch::try_new(Schema::new(vec![item]).into(), vec![column]).unwrap()
}

fn is_ordered(batch: &RecordBatch) -> bool {
    batch.schema().flattened_fields().iter().any(|field| field.dict_is_ordered() == Some(true))
}

#[test]
fn whether_a_dictionary_is_ordered_arrives_with_each_batch() {
    let (link, flags) = (Link::new(), [true, false, false, true]);
    for is_nested in [false, true] {
        let received = link.assert_carries(Decoder::new(), &flags.map(|flag| with_order(is_nested, flag)));
        assert_eq!(Vec::from_iter(received.iter().map(is_ordered)), flags);
    }
}

#[test]
fn an_expected_schema_cannot_call_an_unordered_dictionary_ordered() {
    let link = Link::new();
    for (is_nested, sent, expected) in
        [(false, false, true), (true, false, true), (true, true, true), (true, true, false)]
    {
        let schema = encode(&link.server, &[with_order(is_nested, sent)]).remove(0);
        let mut decoder = Decoder::new().expect_schema(with_order(is_nested, expected).schema());
        let error = decoder.replay(Input::new(SOURCE, TARGET), schema).err();
        assert_eq!(error.is_some_and(|error| matches!(error.problem(), Problem::UnexpectedSchema(_))), !sent);
    }
}
