//! The fallible conversion of a schema, which Arrow 59 lacks. Its own panics on each thing that is checked here.

use arrow_ipc::{Field, Int, TimeUnit, Type};
use arrow_schema::{ArrowError, Schema};

/// `schema` is little-endian.
pub fn try_fb_to_schema(schema: arrow_ipc::Schema<'_>) -> Result<Schema, ArrowError> {
    let fields = schema.fields().ok_or_else(|| ArrowError::ParseError("the schema has no list of fields".into()))?;
    fields.iter().try_for_each(check)?;
    Ok(arrow_ipc::convert::fb_to_schema(schema))
}

fn check(field: Field<'_>) -> Result<(), ArrowError> {
    let has_keys = field.dictionary().is_none_or(|dictionary| dictionary.indexType().is_some_and(is_integer));
    if !has_keys || has_type(field) != Some(true) {
        let (name, kind) = (field.name().unwrap_or_default(), field.type_type());
        return Err(ArrowError::ParseError(format!("the field {name:?} is not a valid {kind:?}")));
    }
    field.children().into_iter().flatten().try_for_each(check)
}

/// `None` if the type's parameters are missing.
fn has_type(field: Field<'_>) -> Option<bool> {
    let children = field.children().map_or(0, |children| children.len());
    Some(match field.type_type() {
        Type::Null | Type::Bool | Type::Struct_ => true,
        Type::Binary | Type::LargeBinary | Type::BinaryView | Type::Utf8 | Type::LargeUtf8 | Type::Utf8View => true,
        Type::Int => is_integer(field.type_as_int()?),
        Type::FixedSizeBinary => field.type_as_fixed_size_binary().is_some(),
        Type::FloatingPoint => field.type_as_floating_point()?.precision().variant_name().is_some(),
        Type::Date => field.type_as_date()?.unit().variant_name().is_some(),
        Type::Timestamp => field.type_as_timestamp()?.unit().variant_name().is_some(),
        Type::Interval => field.type_as_interval()?.unit().variant_name().is_some(),
        Type::Duration => field.type_as_duration()?.unit().variant_name().is_some(),
        Type::Time => matches!(
            field.type_as_time().map(|time| (time.bitWidth(), time.unit()))?,
            (32, TimeUnit::SECOND | TimeUnit::MILLISECOND) | (64, TimeUnit::MICROSECOND | TimeUnit::NANOSECOND)
        ),
        Type::Decimal => {
            let decimal = field.type_as_decimal()?;
            matches!(
                (decimal.bitWidth(), decimal.precision(), decimal.scale()),
                (32 | 64 | 128 | 256, 0..256, -128..128)
            )
        }
        Type::List | Type::LargeList | Type::ListView | Type::LargeListView => children == 1,
        Type::FixedSizeList => field.type_as_fixed_size_list().is_some() && children == 1,
        Type::Map => field.type_as_map().is_some() && children == 1,
        Type::RunEndEncoded => children == 2,
        Type::Union => {
            let union = field.type_as_union()?;
            let has_ids = union.typeIds().is_none_or(|ids| ids.len() == children && are_distinct_ids(ids.iter()));
            union.mode().variant_name().is_some() && children <= 128 && has_ids
        }
        _ => false,
    })
}

fn is_integer(integer: Int<'_>) -> bool {
    matches!(integer.bitWidth(), 8 | 16 | 32 | 64)
}

fn are_distinct_ids(mut ids: impl Iterator<Item = i32>) -> bool {
    let mut is_taken = [false; 128];
    ids.all(|id| is_taken.get_mut(id as usize).is_some_and(|is_taken| !std::mem::replace(is_taken, true)))
}
