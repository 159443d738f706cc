//! Copies some of an array's rows.
//!
//! Arrow's `take` does that for arrays without children. On nested ones it fails or panics for some that are valid, and
//! it loses the length of those whose rows have no width.

use super::assemble;
use arrow_array::cast::AsArray;
use arrow_array::types::RunEndIndexType;
use arrow_array::{
    Array, ArrayRef, NullArray, OffsetSizeTrait, PrimitiveArray, RunArray, UInt64Array, UnionArray, downcast_run_array,
};
use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_schema::{ArrowError, DataType};
use arrow_select::take::take;
use std::ops::Range;
use std::sync::Arc;

/// The rows at `indices`, which has no nulls.
pub fn rows(array: &dyn Array, indices: &UInt64Array) -> Result<ArrayRef, ArrowError> {
    if suits_take(array.data_type()) {
        return take(array, indices, None);
    }
    ranges(array, &Vec::from_iter(indices.values().iter().map(|&row| row as usize..row as usize + 1)))
}

/// The rows of each range in turn. Views, list views and dictionaries go on sharing what they point at.
pub fn ranges(array: &dyn Array, rows: &[Range<usize>]) -> Result<ArrayRef, ArrowError> {
    if suits_take(array.data_type()) {
        return take(array, &UInt64Array::from_iter_values(each(rows).map(|row| row as u64)), None);
    }
    let len = rows.iter().map(Range::len).sum();
    let (buffers, children) = match array.data_type() {
        DataType::Null => return Ok(Arc::new(NullArray::new(len))),
        DataType::FixedSizeBinary(0) => (vec![Buffer::default()], Vec::new()),
        DataType::Struct(_) => {
            let columns = array.as_struct().columns().iter().map(|column| ranges(column, rows));
            (Vec::new(), columns.collect::<Result<_, _>>()?)
        }
        &DataType::FixedSizeList(_, size) => {
            let items = Vec::from_iter(rows.iter().map(|rows| rows.start * size as usize..rows.end * size as usize));
            (Vec::new(), vec![ranges(array.as_fixed_size_list().values(), &items)?])
        }
        DataType::List(_) => list(array.as_list::<i32>().offsets(), array.as_list::<i32>().values(), rows)?,
        DataType::LargeList(_) => list(array.as_list::<i64>().offsets(), array.as_list::<i64>().values(), rows)?,
        DataType::Map(..) => list(array.as_map().offsets(), array.as_map().entries(), rows)?,
        DataType::Union(..) => union(array.as_union(), rows)?,
        _ => downcast_run_array! {
            array => (Vec::new(), runs(array, rows)?),
            other => return Err(ArrowError::NotYetImplemented(format!("selecting from an array of {other}"))),
        },
    };
    let nulls = array.nulls().map(|nulls| each(rows).map(|row| nulls.is_valid(row)).collect());
    assemble(array.data_type(), len, nulls, buffers, &children)
}

fn suits_take(data_type: &DataType) -> bool {
    use DataType::*;
    !matches!(data_type, Null | FixedSizeBinary(0) | Struct(_) | Union(..) | RunEndEncoded(..))
        && !matches!(data_type, List(_) | LargeList(_) | FixedSizeList(..) | Map(..))
}

fn each(rows: &[Range<usize>]) -> impl Iterator<Item = usize> {
    rows.iter().cloned().flatten()
}

/// An array's own buffers, and its children.
type Parts = (Vec<Buffer>, Vec<ArrayRef>);

fn list<O: OffsetSizeTrait>(offsets: &[O], items: &dyn Array, rows: &[Range<usize>]) -> Result<Parts, ArrowError> {
    let (mut new_offsets, mut end) = (vec![O::usize_as(0)], 0);
    for row in each(rows) {
        end += (offsets[row + 1] - offsets[row]).as_usize();
        new_offsets.push(O::from_usize(end).ok_or(ArrowError::OffsetOverflowError(end))?);
    }
    let kept = Vec::from_iter(rows.iter().map(|rows| offsets[rows.start].as_usize()..offsets[rows.end].as_usize()));
    Ok((vec![Buffer::from_vec(new_offsets)], vec![ranges(items, &kept)?]))
}

fn union(array: &UnionArray, rows: &[Range<usize>]) -> Result<Parts, ArrowError> {
    let mut buffers = vec![Buffer::from_vec(Vec::from_iter(each(rows).map(|row| array.type_id(row))))];
    let mut kept = vec![Vec::<Range<usize>>::new(); 128];
    if let Some(offsets) = array.offsets() {
        let new_offsets = each(rows).map(|row| {
            let (kept, offset) = (&mut kept[array.type_id(row) as usize], offsets[row] as usize);
            // Rows that share a value go on doing so.
            if kept.last().is_none_or(|last| last.start != offset) {
                kept.push(offset..offset + 1);
            }
            kept.len() as i32 - 1
        });
        buffers.push(Buffer::from_vec(Vec::from_iter(new_offsets)));
    }
    let child = |id: i8| ranges(array.child(id), if array.is_dense() { &kept[id as usize] } else { rows });
    Ok((buffers, array.fields().iter().map(|(id, _)| child(id)).collect::<Result<_, _>>()?))
}

fn runs<R: RunEndIndexType>(array: &RunArray<R>, rows: &[Range<usize>]) -> Result<Vec<ArrayRef>, ArrowError> {
    let (mut ends, mut kept, mut len) = (Vec::new(), Vec::new(), 0);
    for mut rows in rows.iter().cloned() {
        while !rows.is_empty() {
            let run = array.get_physical_index(rows.start);
            let run_end = array.run_ends().values()[run].as_usize() - array.run_ends().offset();
            let count = run_end.min(rows.end) - rows.start;
            (rows.start, len) = (rows.start + count, len + count);
            if kept.last() == Some(&(run..run + 1)) {
                ends.pop();
            } else {
                kept.push(run..run + 1);
            }
            ends.push(R::Native::from_usize(len).ok_or(ArrowError::RunEndIndexOverflowError)?);
        }
    }
    Ok(vec![Arc::new(PrimitiveArray::<R>::from_iter_values(ends)), ranges(array.values(), &kept)?])
}
