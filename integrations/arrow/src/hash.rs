//! Hashes rows by their values, however those are encoded.
//!
//! Workers of different releases have to agree on where a key goes, so the results must never change.

use crate::arrays::trim::{self, Trim};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type, RunEndIndexType};
use arrow_array::{
    Array, ArrayAccessor, ArrayRef, ArrowPrimitiveType, GenericListViewArray, OffsetSizeTrait, RunArray, UnionArray,
    downcast_primitive_array, downcast_run_array,
};
use arrow_buffer::{ArrowNativeType, OffsetBuffer};
use arrow_schema::{ArrowError, DataType};

const NULL: u64 = 0x6a09_e667_f3bc_c908;
const SEED: u64 = 0xbb67_ae85_84ca_a73b;

/// Adds a word to a hash, with the finaliser of SplitMix64.
fn mix(hash: u64, word: u64) -> u64 {
    let x = (hash.rotate_left(23) ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[inline]
fn of_bytes(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let hash = words.iter().fold(SEED ^ bytes.len() as u64, |hash, word| mix(hash, u64::from_le_bytes(*word)));
    if rest.is_empty() { hash } else { mix(hash, rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))) }
}

fn of_sequence(hashes: &[u64]) -> u64 {
    hashes.iter().fold(SEED, |hash, &item| mix(hash, item))
}

/// One hash for each of the `len` rows of `columns`.
pub fn rows<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>, len: usize) -> Result<Vec<u64>, ArrowError> {
    let mut hashes = vec![SEED; len];
    for column in columns {
        hashes.iter_mut().zip(values(column)?).for_each(|(hash, value)| *hash = mix(*hash, value));
    }
    Ok(hashes)
}

fn values(array: &dyn Array) -> Result<Vec<u64>, ArrowError> {
    let mut hashes = match array.data_type() {
        DataType::Null => vec![NULL; array.len()],
        DataType::Boolean => array.as_boolean().values().iter().map(|value| mix(SEED, value.into())).collect(),
        DataType::Float16 => floats::<Float16Type>(array),
        DataType::Float32 => floats::<Float32Type>(array),
        DataType::Float64 => floats::<Float64Type>(array),
        DataType::Utf8 => bytes(array.as_string::<i32>()),
        DataType::LargeUtf8 => bytes(array.as_string::<i64>()),
        DataType::Utf8View => bytes(array.as_string_view()),
        DataType::Binary => bytes(array.as_binary::<i32>()),
        DataType::LargeBinary => bytes(array.as_binary::<i64>()),
        DataType::BinaryView => bytes(array.as_binary_view()),
        DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary()),
        DataType::Struct(_) => rows(array.as_struct().columns(), array.len())?,
        DataType::List(_) => lists(array.as_list::<i32>().offsets(), array.as_list::<i32>().values())?,
        DataType::LargeList(_) => lists(array.as_list::<i64>().offsets(), array.as_list::<i64>().values())?,
        DataType::Map(..) => lists(array.as_map().offsets(), array.as_map().entries())?,
        DataType::ListView(_) => list_views(array.as_list_view::<i32>())?,
        DataType::LargeListView(_) => list_views(array.as_list_view::<i64>())?,
        &DataType::FixedSizeList(_, size) => {
            let (items, size) = (values(array.as_fixed_size_list().values())?, size as usize);
            (0..array.len()).map(|row| of_sequence(&items[row * size..][..size])).collect()
        }
        DataType::Union(..) => unions(array.as_union())?,
        DataType::Dictionary(..) => dictionary(array)?,
        _ => downcast_primitive_array! {
            array => fixed(array.values()),
            _ => downcast_run_array! {
                array => runs(array)?,
                other => return Err(ArrowError::NotYetImplemented(format!("hashing an array of {other}"))),
            },
        },
    };
    if let Some(nulls) = array.nulls() {
        hashes.iter_mut().zip(nulls).filter(|(_, is_valid)| !is_valid).for_each(|(hash, _)| *hash = NULL);
    }
    Ok(hashes)
}

fn fixed<T: ArrowNativeType>(values: &[T]) -> Vec<u64> {
    use arrow_buffer::ToByteSlice;
    values.iter().map(|value| of_bytes(value.to_byte_slice())).collect()
}

/// SQL puts both zeros in one group, and every NaN in another.
fn floats<T: ArrowPrimitiveType<Native: Into<f64>>>(array: &dyn Array) -> Vec<u64> {
    let bits = |value: f64| if value.is_nan() { u64::MAX } else { (value + 0.0).to_bits() };
    array.as_primitive::<T>().values().iter().map(|&value| mix(SEED, bits(value.into()))).collect()
}

fn bytes(array: impl ArrayAccessor<Item: AsRef<[u8]>>) -> Vec<u64> {
    (0..array.len()).map(|row| of_bytes(array.value(row).as_ref())).collect()
}

fn lists<O: OffsetSizeTrait>(offsets: &OffsetBuffer<O>, items: &dyn Array) -> Result<Vec<u64>, ArrowError> {
    let first = offsets[0].as_usize();
    let items = values(&items.slice(first, offsets[offsets.len() - 1].as_usize() - first))?;
    Ok(offsets
        .windows(2)
        .map(|ends| of_sequence(&items[ends[0].as_usize() - first..ends[1].as_usize() - first]))
        .collect())
}

fn list_views<O: OffsetSizeTrait>(array: &GenericListViewArray<O>) -> Result<Vec<u64>, ArrowError> {
    let (offsets, sizes, items) = trim::list_view(array, Trim::IfWorthIt)?;
    let items = values(&items)?;
    Ok(offsets
        .iter()
        .zip(&sizes)
        .map(|(start, size)| of_sequence(&items[start.as_usize()..][..size.as_usize()]))
        .collect())
}

fn unions(array: &UnionArray) -> Result<Vec<u64>, ArrowError> {
    let array = trim::union(array, Trim::IfWorthIt)?;
    let mut children = vec![Vec::new(); 128];
    for (id, _) in array.fields().iter() {
        children[id as usize] = values(array.child(id))?;
    }
    Ok((0..array.len()).map(|row| children[array.type_id(row) as usize][array.value_offset(row)]).collect())
}

fn dictionary(array: &dyn Array) -> Result<Vec<u64>, ArrowError> {
    let is_sparse = array.as_any_dictionary().values().len() > array.len();
    let trimmed = is_sparse.then(|| trim::dictionary(array)).transpose()?;
    let array = trimmed.as_deref().unwrap_or(array).as_any_dictionary();
    if array.values().is_empty() {
        return Ok(vec![NULL; array.len()]);
    }
    let hashes = values(array.values())?;
    Ok(array.normalized_keys().into_iter().map(|key| hashes[key]).collect())
}

fn runs<R: RunEndIndexType>(array: &RunArray<R>) -> Result<Vec<u64>, ArrowError> {
    let mut hashes = Vec::with_capacity(array.len());
    for (end, hash) in array.run_ends().sliced_values().zip(values(&array.values_slice())?) {
        hashes.resize(end.as_usize(), hash);
    }
    Ok(hashes)
}
