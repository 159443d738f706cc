//! Leaves out what a slice or a selection of rows shares with its parent array but does not use.

use super::{select, text_len};
use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowDictionaryKeyType, ByteViewType};
use arrow_array::{
    Array, ArrayRef, DictionaryArray, GenericByteViewArray, GenericListViewArray, OffsetSizeTrait, PrimitiveArray,
    UInt64Array, UnionArray, downcast_dictionary_array,
};
use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use arrow_schema::ArrowError;
use std::sync::Arc;

/// When to copy the used part of an array, in place of sending all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trim {
    /// When the unused part is above a quarter of the used one. Sending a byte costs several times what copying does.
    IfWorthIt,
    /// Whenever anything is unused, because the message has to get smaller.
    Always,
}

impl Trim {
    fn applies(self, used: usize, total: usize) -> bool {
        total.saturating_sub(used) > if self == Self::Always { 0 } else { used / 4 }
    }
}

/// The views, their data buffers, and the [`text_len`] of the views.
pub fn views<T: ByteViewType>(
    array: &GenericByteViewArray<T>,
    trim: Trim,
) -> (ScalarBuffer<u128>, Arc<[Buffer]>, usize) {
    // Even an empty buffer takes room in the metadata.
    let total = array.data_buffers().iter().map(|buffer| buffer.len().max(1)).sum();
    let used = if total == 0 { 0 } else { text_len(array.views()) };
    if used == 0 {
        return (array.views().clone(), Arc::default(), 0);
    }
    let (views, data, _) = if trim.applies(used, total) { array.gc() } else { array.clone() }.into_parts();
    (views, data, used)
}

/// The offsets, the sizes and the items.
pub fn list_view<O: OffsetSizeTrait>(
    array: &GenericListViewArray<O>,
    trim: Trim,
) -> Result<(ScalarBuffer<O>, ScalarBuffer<O>, ArrayRef), ArrowError> {
    let used = array.sizes().iter().fold(0, |sum: usize, size| sum.saturating_add(size.as_usize()));
    if !trim.applies(used, array.values().len()) {
        return Ok((array.offsets().clone(), array.sizes().clone(), array.values().clone()));
    }
    let (mut offsets, mut kept, mut count) = (Vec::with_capacity(array.len()), Vec::with_capacity(array.len()), 0);
    for (offset, size) in array.offsets().iter().zip(array.sizes()) {
        offsets.push(O::from_usize(count).ok_or(ArrowError::OffsetOverflowError(count))?);
        kept.push(offset.as_usize()..offset.as_usize() + size.as_usize());
        count += size.as_usize();
    }
    Ok((offsets.into(), array.sizes().clone(), select::ranges(array.values(), &kept)?))
}

pub fn union(array: &UnionArray, trim: Trim) -> Result<UnionArray, ArrowError> {
    let total = array.fields().iter().map(|(id, _)| array.child(id).len()).sum();
    if array.offsets().is_none() || !trim.applies(array.len(), total) {
        return Ok(array.clone());
    }
    Ok(select::ranges(array, std::slice::from_ref(&(0..array.len())))?.as_union().clone())
}

/// The same rows with only the values that they use, in their old order. The time does not depend on the dictionary's size.
pub fn dictionary(array: &dyn Array) -> Result<ArrayRef, ArrowError> {
    fn typed<K: ArrowDictionaryKeyType>(array: &DictionaryArray<K>) -> Result<ArrayRef, ArrowError> {
        let mut used: Vec<u64> = array.keys_iter().flatten().map(|key| key as u64).collect();
        used.sort_unstable();
        used.dedup();
        let renumber = |key: K::Native| used.binary_search(&(key.as_usize() as u64)).unwrap_or(0);
        let keys: PrimitiveArray<K> = array.keys().unary(|key| K::Native::usize_as(renumber(key)));
        Ok(Arc::new(DictionaryArray::try_new(keys, select::rows(array.values(), &UInt64Array::from(used))?)?))
    }
    downcast_dictionary_array! {
        array => typed(array),
        other => Err(ArrowError::InvalidArgumentError(format!("{other} is not a dictionary"))),
    }
}
