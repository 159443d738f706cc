//! Gives columns the very types that their schema names.
//!
//! Arrow lets a batch's schema differ from its arrays in the names, nullability and metadata of nested fields, and in
//! the order and number of a union's variants.

use super::{child_types, with_columns};
use arrow_array::{Array, RecordBatch, make_array};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, UnionMode};
use std::borrow::Cow;

/// The same rows in the same buffers.
pub fn batch(batch: &RecordBatch) -> Result<Cow<'_, RecordBatch>, ArrowError> {
    let columns = batch.columns().iter().zip(batch.schema_ref().fields());
    if columns.clone().all(|(column, field)| column.data_type() == field.data_type()) {
        return Ok(Cow::Borrowed(batch));
    }
    let columns = columns.map(|(column, field)| retype(&column.to_data(), field.data_type()).map(make_array));
    Ok(Cow::Owned(with_columns(batch, columns.collect::<Result<_, _>>()?, batch.num_rows())?))
}

fn retype(data: &ArrayData, data_type: &DataType) -> Result<ArrayData, ArrowError> {
    let children: Result<_, _> = match (data.data_type(), data_type) {
        (old, new) if old == new => return Ok(data.clone()),
        (DataType::Union(old, _), DataType::Union(new, mode)) => {
            let ids = data.buffer::<i8>(0);
            if let Some(id) = ids.iter().find(|&&id| new.iter().all(|(new_id, _)| new_id != id)) {
                return Err(ArrowError::SchemaError(format!("the schema lacks the variant {id} of a union")));
            }
            let unused_len = if *mode == UnionMode::Sparse { data.len() } else { 0 };
            new.iter()
                .map(|(id, field)| match old.iter().position(|(old_id, _)| old_id == id) {
                    Some(index) => retype(&data.child_data()[index], field.data_type()),
                    None => Ok(ArrayData::new_null(field.data_type(), unused_len)),
                })
                .collect()
        }
        _ => data.child_data().iter().zip(child_types(data_type)).map(|(child, new)| retype(child, new)).collect(),
    };
    data.clone().into_builder().data_type(data_type.clone()).child_data(children?).build()
}
