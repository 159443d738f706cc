//! Rows as plain values, to compare them whatever their encoding.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, downcast_dictionary_array, downcast_primitive_array, downcast_run_array};
use arrow_buffer::ToByteSlice;
use arrow_schema::DataType;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Null,
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Variant(i8, Box<Value>),
}

pub fn rows<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> Vec<Vec<Value>> {
    let row = |batch: &RecordBatch, row| batch.columns().iter().map(|column| value(column, row)).collect();
    batches.into_iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| row(batch, index))).collect()
}

fn value(array: &dyn Array, row: usize) -> Value {
    let bytes = |bytes: &[u8]| Value::Bytes(bytes.to_vec());
    let list = |items: &dyn Array| Value::List((0..items.len()).map(|item| value(items, item)).collect());
    match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        DataType::Null => Value::Null,
        DataType::Boolean => bytes(&[array.as_boolean().value(row).into()]),
        DataType::Utf8 => bytes(array.as_string::<i32>().value(row).as_bytes()),
        DataType::LargeUtf8 => bytes(array.as_string::<i64>().value(row).as_bytes()),
        DataType::Utf8View => bytes(array.as_string_view().value(row).as_bytes()),
        DataType::Binary => bytes(array.as_binary::<i32>().value(row)),
        DataType::LargeBinary => bytes(array.as_binary::<i64>().value(row)),
        DataType::BinaryView => bytes(array.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary().value(row)),
        DataType::List(_) => list(&array.as_list::<i32>().value(row)),
        DataType::LargeList(_) => list(&array.as_list::<i64>().value(row)),
        DataType::ListView(_) => list(&array.as_list_view::<i32>().value(row)),
        DataType::LargeListView(_) => list(&array.as_list_view::<i64>().value(row)),
        DataType::FixedSizeList(..) => list(&array.as_fixed_size_list().value(row)),
        DataType::Map(..) => list(&array.as_map().value(row)),
        DataType::Struct(_) => Value::List(array.as_struct().columns().iter().map(|field| value(field, row)).collect()),
        DataType::Union(..) => {
            Value::Variant(array.as_union().type_id(row), value(&array.as_union().value(row), 0).into())
        }
        DataType::Dictionary(..) => downcast_dictionary_array! {
            array => value(array.values(), array.key(row).unwrap()),
            _ => unreachable!(),
        },
        DataType::RunEndEncoded(..) => downcast_run_array! {
            array => value(array.values(), array.get_physical_index(row)),
            _ => unreachable!(),
        },
        _ => downcast_primitive_array! {
            array => bytes(array.values()[row..=row].to_byte_slice()),
            other => unreachable!("{other}"),
        },
    }
}
