//! Operations on arrays of any type, which succeed for all that Arrow finds valid.

pub mod conform;
pub mod hidden;
pub mod select;
pub mod trim;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::{ArrayData, MAX_INLINE_VIEW_LEN};
use arrow_schema::{ArrowError, DataType, FieldRef};

/// Builds and validates a nested array.
///
/// The constructors of the typed arrays would refuse some that Arrow reads and writes, such as a list whose required
/// items come from a dictionary with a null.
pub fn assemble(
    data_type: &DataType,
    len: usize,
    nulls: Option<NullBuffer>,
    buffers: Vec<Buffer>,
    children: &[ArrayRef],
) -> Result<ArrayRef, ArrowError> {
    let data = ArrayData::builder(data_type.clone()).len(len).nulls(nulls).buffers(buffers);
    Ok(make_array(data.child_data(children.iter().map(Array::to_data).collect()).build()?))
}

/// A batch with the schema of `batch`.
pub fn with_columns(batch: &RecordBatch, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(batch.schema(), columns, &RecordBatchOptions::new().with_row_count(Some(rows)))
}

/// The bytes that `views` point at in their data buffers. What several share counts for each.
pub fn text_len(views: &[u128]) -> usize {
    let outside = |&view: &u128| if view as u32 > MAX_INLINE_VIEW_LEN { u64::from(view as u32) } else { 0 };
    usize::try_from(views.iter().map(outside).sum::<u64>()).unwrap_or(usize::MAX)
}

/// The fields directly inside a type. Those of a dictionary are those of its values.
pub fn child_fields(data_type: &DataType) -> Vec<&FieldRef> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) | Map(item, _) => {
            vec![item]
        }
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(ends, values) => vec![ends, values],
        Dictionary(_, values) => child_fields(values),
        _ => Vec::new(),
    }
}

/// The types of an array's children. A dictionary's only child is its values.
pub fn child_types(data_type: &DataType) -> Vec<&DataType> {
    match data_type {
        DataType::Dictionary(_, values) => vec![values],
        _ => child_fields(data_type).into_iter().map(|field| field.data_type()).collect(),
    }
}
