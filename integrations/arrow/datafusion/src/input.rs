//! Opens the user's file as a table.

use anyhow::{Context as _, Result, ensure};
use datafusion::arrow::array::{AsArray, StringArray};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use datafusion::prelude::{CsvReadOptions, DataFrame, Expr, ParquetReadOptions, SessionContext, ident};
use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

pub async fn open(path: &Path, session: &SessionContext) -> Result<DataFrame> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file, which every worker has to be able to open");
    let mut file = BufReader::new(File::open(path)?);
    // As a URL, a name with `*` or `[` in it is not taken for a pattern.
    let url = url::Url::from_file_path(path.canonicalize()?).ok().context("its path is not valid")?.to_string();
    let start = file.fill_buf()?;
    if start.starts_with(b"PAR1") {
        return Ok(session.read_parquet(url, ParquetReadOptions::new().file_extension("")).await?);
    }

    let separator = separator(start)?;
    let options = CsvReadOptions::new().file_extension("").schema_infer_max_records(usize::MAX).delimiter(separator);
    // The only short rows that pass the check are blank.
    let options = options.newlines_in_values(check_rows(file, separator)?).truncated_rows(true);
    let table = session.read_csv(url, options).await?;

    let (fields, trim) = (table.schema().fields().clone(), trim());
    let trimmed = |field: &FieldRef| match field.data_type() {
        DataType::Utf8 => trim.call(vec![ident(field.name())]).alias(field.name()),
        _ => ident(field.name()),
    };
    // Spreadsheets save an empty row as separators alone.
    let has_value = fields.iter().map(|field| ident(field.name()).is_not_null()).reduce(Expr::or);
    Ok(table.select(fields.iter().map(trimmed))?.filter(has_value.context("it has no columns")?)?)
}

/// The one that divides the first line into the most names.
fn separator(start: &[u8]) -> Result<u8> {
    let names = |&separator: &u8| {
        csv::ReaderBuilder::new().delimiter(separator).from_reader(start).byte_headers().map_or(0, |names| names.len())
    };
    b"|\t;,".iter().copied().max_by_key(names).filter(|separator| names(separator) > 0).context("it is empty")
}

/// Says whether any value has a line end in it. Such a file cannot be cut into shares.
fn check_rows(file: impl BufRead, separator: u8) -> Result<bool> {
    let mut rows = csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(file);
    let (mut columns, mut has_line_ends) = (None, false);
    for row in rows.records() {
        let row = row.context("it is neither Parquet nor text in UTF-8")?;
        if columns.is_none() {
            let names: HashSet<_> = row.iter().collect();
            ensure!(
                names.len() == row.len(),
                "the first line has to give each column a name of its own, and no title may precede it"
            );
        }
        let (line, columns) = (row.position().map_or(0, csv::Position::line), *columns.get_or_insert(row.len()));
        ensure!(
            row.len() == columns || row.len() == 1 && row[0].trim().is_empty(),
            "line {line} has {} values, but the first line, which has to name the columns, has {columns}",
            row.len(),
        );
        has_line_ends |= row.as_slice().contains(['\n', '\r']);
    }
    Ok(has_line_ends)
}

/// Removes the spaces around a text, and makes a blank one null.
fn trim() -> ScalarUDF {
    let trim = |arguments: &[ColumnarValue]| {
        let texts = arguments[0].to_array(1)?;
        let trimmed = texts.as_string::<i32>().iter().map(|text| text.map(str::trim).filter(|text| !text.is_empty()));
        Ok(ColumnarValue::Array(Arc::new(StringArray::from_iter(trimmed))))
    };
    create_udf("trim", vec![DataType::Utf8], DataType::Utf8, Volatility::Immutable, Arc::new(trim))
}
