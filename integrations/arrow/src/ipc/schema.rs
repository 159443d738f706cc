//! Schemas, and the ids of their dictionaries.
//!
//! The dictionaries are numbered from 0 in the order of the fields. One that is nested in another's values comes first.

use super::message::{self, Message};
use super::metadata::{Header, Writer};
#[cfg(feature = "arrow-59")]
use super::schema_59::try_fb_to_schema;
use crate::arrays::{child_fields, child_types};
use crate::error::Problem;
use arrow_array::types::{
    Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, validate_decimal_precision_and_scale as check_decimal,
};
use arrow_ipc::Endianness;
#[cfg(not(feature = "arrow-59"))]
use arrow_ipc::convert::try_fb_to_schema;
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use std::sync::Arc;

/// Fails for a schema that a receiver would refuse or read differently, such as a dictionary of dictionaries.
pub fn encode(schema: &Schema) -> Result<Message, ArrowError> {
    let message = Message::new(&mut Writer::default(), Header::Schema(schema), Vec::new());
    let payload = message.to_bytes().into();
    let problem = match message::parse(&payload).and_then(|(metadata, _)| decode(metadata)) {
        Ok(decoded) if decoded == *schema => return Ok(message),
        Ok(_) => "it would arrive changed".into(),
        Err(problem) => problem.to_string(),
    };
    Err(ArrowError::SchemaError(format!("Arrow's stream format cannot carry this schema: {problem}")))
}

pub fn decode(metadata: arrow_ipc::Message<'_>) -> Result<Schema, Problem> {
    let encoded = metadata.header_as_schema().ok_or_else(|| Problem::invalid("the schema is missing"))?;
    if encoded.endianness() != Endianness::Little {
        return Err(Problem::invalid("the data is not little-endian"));
    }
    let mut next_id = 0;
    encoded.fields().into_iter().flatten().try_for_each(|field| check_ids(field, &mut next_id))?;
    let schema = try_fb_to_schema(encoded)?;
    schema.fields().iter().try_for_each(|field| check_type(field.data_type()))?;
    Ok(schema)
}

fn check_ids(field: arrow_ipc::Field<'_>, next_id: &mut i64) -> Result<(), Problem> {
    field.children().into_iter().flatten().try_for_each(|child| check_ids(child, next_id))?;
    match field.dictionary() {
        Some(dictionary) if dictionary.id() != *next_id => Err(Problem::invalid("the dictionary ids are out of order")),
        dictionary => {
            *next_id += i64::from(dictionary.is_some());
            Ok(())
        }
    }
}

/// Refuses the types that Arrow can name but has no array for. Its constructors or its kernels panic on them.
fn check_type(data_type: &DataType) -> Result<(), Problem> {
    let has_array = match data_type {
        &DataType::Decimal32(precision, scale) => check_decimal::<Decimal32Type>(precision, scale).is_ok(),
        &DataType::Decimal64(precision, scale) => check_decimal::<Decimal64Type>(precision, scale).is_ok(),
        &DataType::Decimal128(precision, scale) => check_decimal::<Decimal128Type>(precision, scale).is_ok(),
        &DataType::Decimal256(precision, scale) => check_decimal::<Decimal256Type>(precision, scale).is_ok(),
        DataType::FixedSizeBinary(size) | DataType::FixedSizeList(_, size) => *size >= 0,
        DataType::RunEndEncoded(ends, _) => ends.data_type().is_run_ends_type() && !ends.is_nullable(),
        DataType::Map(entries, _) => {
            !entries.is_nullable()
                && matches!(entries.data_type(), DataType::Struct(pair) if pair.len() == 2 && !pair[0].is_nullable())
        }
        _ => true,
    };
    if !has_array {
        return Err(Problem::invalid(format!("no array can have the type {data_type:?}")));
    }
    child_types(data_type).into_iter().try_for_each(check_type)
}

/// Whether `a` and `b` are equal, also in which dictionaries are ordered. Arrow's comparison leaves that out.
pub fn is_same(a: &SchemaRef, b: &SchemaRef) -> bool {
    Arc::ptr_eq(a, b) || a == b && ordered_flags(a) == ordered_flags(b)
}

/// Whether a dictionary is ordered in `expected` and not in `sent`, which has the same fields.
pub fn lacks_order(sent: &Schema, expected: &Schema) -> bool {
    ordered_flags(sent).into_iter().zip(ordered_flags(expected)).any(|(sent, expected)| expected && !sent)
}

fn ordered_flags(schema: &Schema) -> Vec<bool> {
    fn collect(field: &Field, flags: &mut Vec<bool>) {
        flags.extend(field.dict_is_ordered());
        child_fields(field.data_type()).into_iter().for_each(|child| collect(child, flags));
    }
    let mut flags = Vec::new();
    schema.fields().iter().for_each(|field| collect(field, &mut flags));
    flags
}

/// How many ids a type uses.
pub fn count_dictionaries(data_type: &DataType) -> usize {
    usize::from(matches!(data_type, DataType::Dictionary(..)))
        + child_types(data_type).into_iter().map(count_dictionaries).sum::<usize>()
}

/// The type of each dictionary's values, by id.
pub fn dictionary_types(schema: &Schema) -> Vec<DataType> {
    fn collect(data_type: &DataType, types: &mut Vec<DataType>) {
        child_types(data_type).into_iter().for_each(|child| collect(child, types));
        if let DataType::Dictionary(_, values) = data_type {
            types.push((**values).clone());
        }
    }
    let mut types = Vec::new();
    schema.fields().iter().for_each(|field| collect(field.data_type(), &mut types));
    types
}
