//! Points out groups that the user may not have meant. SQL groups by exact values, and so does this program.

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use icu_normalizer::ComposingNormalizer;
use std::collections::HashMap;

/// The first doubt about a column of keys.
pub fn about(keys: &ArrayRef) -> Result<Option<String>> {
    if !keys.data_type().is_string() {
        return Ok(None);
    }
    let (keys, mut spellings) = (cast(keys, &DataType::LargeUtf8)?, HashMap::new());
    Ok(keys.as_string::<i64>().iter().flatten().find_map(|key| {
        let plain = ComposingNormalizer::new_nfkc().normalize(key.trim().trim_end_matches('.')).to_lowercase();
        if plain == "total" {
            return Some(format!("{key:?} is counted as a group, and may be a row of totals"));
        }
        let other = *spellings.entry(plain).or_insert(key);
        (other != key).then(|| format!("{other:?} and {key:?} look alike, but are spelled differently and kept apart"))
    }))
}
