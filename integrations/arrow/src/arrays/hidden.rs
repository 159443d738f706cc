//! Empties the values that no row shows: those behind a null, at any depth, and a union's other variants.
//!
//! Arrow leaves them in place, so a null can take as much room as the value that it replaced.

use super::{select, text_len, with_columns};
use arrow_array::cast::AsArray;
use arrow_array::{Array, OffsetSizeTrait, RecordBatch, downcast_run_array, make_array};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, UnionMode};
use std::ops::Range;

/// The same rows, with the same nulls. Only the arrays that hide something are copied.
pub fn strip(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let mut columns = batch.columns().to_vec();
    for column in &mut columns {
        if let Some(stripped) = array(&column.to_data(), None)? {
            *column = make_array(stripped);
        }
    }
    with_columns(batch, columns, batch.num_rows())
}

/// `shown` has the values that the array's parents do not hide. The result is `None` if nothing has to change.
fn array(data: &ArrayData, shown: Option<&NullBuffer>) -> Result<Option<ArrayData>, ArrowError> {
    let shown = NullBuffer::union(shown, data.nulls()).filter(|shown| shown.null_count() > 0);
    let emptied = shown.as_ref().map(|shown| empty(data, shown)).transpose()?.flatten();
    let data = emptied.as_ref().unwrap_or(data);

    let (mut children, mut has_changed) = (data.child_data().to_vec(), false);
    for (index, child) in children.iter_mut().enumerate().filter(|(_, child)| can_shrink(child.data_type())) {
        if let Some(stripped) = array(child, shown_of_child(data, index, shown.as_ref()).as_ref())? {
            (*child, has_changed) = (stripped, true);
        }
    }
    if has_changed { data.clone().into_builder().child_data(children).build().map(Some) } else { Ok(emptied) }
}

fn can_shrink(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Null | Boolean | FixedSizeBinary(_) => false,
        Struct(_) | FixedSizeList(..) | RunEndEncoded(..) => super::child_types(data_type).into_iter().any(can_shrink),
        other => !other.is_primitive(),
    }
}

/// Gives the length zero to each text or list that is not shown.
fn empty(data: &ArrayData, shown: &NullBuffer) -> Result<Option<ArrayData>, ArrowError> {
    match data.data_type() {
        DataType::Utf8 | DataType::Binary | DataType::List(_) | DataType::Map(..) => close_gaps::<i32>(data, shown),
        DataType::LargeUtf8 | DataType::LargeBinary | DataType::LargeList(_) => close_gaps::<i64>(data, shown),
        DataType::Utf8View | DataType::BinaryView => zero::<u128>(data, 0, shown, |view| text_len(&[view]) > 0),
        DataType::ListView(_) => zero::<i32>(data, 1, shown, |size| size > 0),
        DataType::LargeListView(_) => zero::<i64>(data, 1, shown, |size| size > 0),
        _ => Ok(None),
    }
}

fn close_gaps<O: OffsetSizeTrait>(data: &ArrayData, shown: &NullBuffer) -> Result<Option<ArrayData>, ArrowError> {
    let offsets = data.buffer::<O>(0);
    let span = |(start, end): (usize, usize)| offsets[start].as_usize()..offsets[end].as_usize();
    let kept = Vec::from_iter(shown.valid_slices().map(span));
    if kept.iter().map(Range::len).sum::<usize>() == span((0, data.len())).len() {
        return Ok(None);
    }
    let mut new_offsets = vec![O::usize_as(0); data.len() + 1];
    for (row, is_shown) in shown.iter().enumerate() {
        new_offsets[row + 1] =
            new_offsets[row] + if is_shown { offsets[row + 1] - offsets[row] } else { O::usize_as(0) };
    }
    let builder = data.clone().into_builder().buffers(vec![Buffer::from_vec(new_offsets)]);
    match data.child_data().first() {
        Some(items) => builder.child_data(vec![select::ranges(&make_array(items.clone()), &kept)?.to_data()]),
        None => {
            let texts = Vec::from_iter(kept.into_iter().map(|bytes| &data.buffers()[1][bytes]));
            builder.add_buffer(Buffer::from_vec(texts.concat()))
        }
    }
    .build()
    .map(Some)
}

/// Zeroes the entries of one buffer that are not shown, if any of them takes room elsewhere.
fn zero<T: ArrowNativeType>(
    data: &ArrayData,
    buffer: usize,
    shown: &NullBuffer,
    takes_room: impl Fn(T) -> bool,
) -> Result<Option<ArrayData>, ArrowError> {
    let entries = || data.buffer::<T>(buffer).iter().copied().zip(shown);
    if !entries().any(|(entry, is_shown)| !is_shown && takes_room(entry)) {
        return Ok(None);
    }
    let mut buffers = data.buffers().to_vec();
    buffers[buffer] = entries().map(|(entry, is_shown)| if is_shown { entry } else { T::default() }).collect();
    data.clone().into_builder().buffers(buffers).build().map(Some)
}

/// Which values of the child at `index` are shown, or `None` for all.
fn shown_of_child(data: &ArrayData, index: usize, shown: Option<&NullBuffer>) -> Option<NullBuffer> {
    let child_len = data.child_data()[index].len();
    match data.data_type() {
        DataType::Struct(_) => shown.cloned(),
        &DataType::FixedSizeList(_, size) => Some(shown?.expand(size as usize)),
        DataType::Union(fields, mode) => {
            let (ids, (id, _)) = (data.buffer::<i8>(0), fields.iter().nth(index)?);
            let is_shown = |row: usize| ids[row] == id && shown.is_none_or(|shown| shown.is_valid(row));
            if *mode == UnionMode::Sparse {
                return Some((0..data.len()).map(is_shown).collect());
            }
            let offsets = data.buffer::<i32>(1);
            let rows = (0..data.len()).filter(|&row| ids[row] == id);
            shown_through(rows.map(|row| (offsets[row] as usize, is_shown(row))), child_len)
        }
        DataType::Dictionary(..) if child_len > 0 => {
            let (shown, keys) = (shown?, make_array(data.clone()).as_any_dictionary().normalized_keys());
            let rows = (0..data.len()).filter(|&row| data.is_valid(row));
            shown_through(rows.map(|row| (keys[row], shown.is_valid(row))), child_len)
        }
        DataType::RunEndEncoded(..) => {
            let (shown, array) = (shown?, &*make_array(data.clone()));
            downcast_run_array! {
                array => shown_through((0..data.len()).map(|row| (array.get_physical_index(row), shown.is_valid(row))), child_len),
                _ => None,
            }
        }
        _ => None,
    }
}

/// `rows` has the value that each row points at, and whether the row is shown. A value that no row points at counts as
/// shown, so that a dictionary stays the same for the next batch.
fn shown_through(rows: impl Iterator<Item = (usize, bool)> + Clone, values: usize) -> Option<NullBuffer> {
    rows.clone().find(|&(_, is_shown)| !is_shown)?;
    let mut shown = vec![true; values];
    rows.clone().for_each(|(value, _)| shown[value] = false);
    rows.for_each(|(value, is_shown)| shown[value] |= is_shown);
    Some(shown.into())
}
