//! Reads a CSV file as people save it. One pass finds the columns' types, and a second writes the rows as Parquet.

use crate::columns::Column;
use anyhow::{Context as _, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use datafusion::arrow::array::{RecordBatch, StringBuilder};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::Schema;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// A row group is the least that a worker can be given.
const GROUP_ROWS: usize = 16_384;

/// Returns its doubts, about columns only if `sql` names them.
pub fn convert(path: &Path, parquet: &Path, sql: &str) -> Result<Vec<String>> {
    let separator = separator(path)?;
    let mut survey = rows(path, separator)?;
    let header = survey.next().context("it is empty")??;
    let mut seen = HashSet::new();
    ensure!(
        header.iter().all(|name| name.is_empty() || seen.insert(name)),
        "line {} has to give each column a name of its own, and no title may precede it",
        line(&header)
    );
    let (mut columns, mut doubts) = (Vec::from_iter(header.iter().map(Column::new)), Vec::new());
    for row in survey {
        let row = row?;
        check(&row, &header)?;
        columns.iter_mut().zip(&row).for_each(|(column, value)| column.see(value, line(&row)));
        if doubts.is_empty() && row[0].trim_end_matches([':', '.']).eq_ignore_ascii_case("total") {
            doubts.push(format!("line {} counts as a row, and may be one of totals", line(&row)));
        }
    }
    for column in columns.iter().filter(|column| sql.to_lowercase().contains(&column.name.to_lowercase())) {
        doubts.extend(column.doubt()?);
    }
    write(rows(path, separator)?.skip(1), &columns, parquet)?;
    Ok(doubts)
}

fn line(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

fn check(row: &StringRecord, header: &StringRecord) -> Result<()> {
    let (at, first) = (line(row), line(header));
    // A separator at the end of a line makes a column with neither a name nor values.
    let width = header.iter().collect::<Vec<_>>().iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if row.len() < width || row.iter().skip(width).any(|value| !value.is_empty()) {
        bail!("line {at} has {} values, but line {first}, which has to name the columns, has {width}", row.len());
    }
    ensure!(!row.iter().take(width).eq(header.iter().take(width)), "line {at} repeats the names of the columns");
    Ok(())
}

/// The one that divides the first line into the most names.
fn separator(path: &Path) -> Result<u8> {
    let mut best = (0, b',');
    for separator in *b",;\t|" {
        let names = rows(path, separator)?.next().transpose()?.map_or(0, |names| names.len());
        best = if names > best.0 { (names, separator) } else { best };
    }
    Ok(best.1)
}

/// Without the spaces around values, and without empty rows, which spreadsheets save as separators alone.
fn rows(path: &Path, separator: u8) -> Result<impl Iterator<Item = Result<StringRecord>>> {
    let text: Box<dyn Read> =
        Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?));
    let reader =
        ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).trim(Trim::All).from_reader(text);
    let rows = reader.into_records().map(|row| {
        row.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { pos: Some(at), .. } => {
                anyhow!("it is not Parquet, and line {} is not text in UTF-8; save it as that", at.line())
            }
            _ => error.into(),
        })
    });
    Ok(rows.filter(|row| !row.as_ref().is_ok_and(|row| row.as_slice().is_empty())))
}

fn write(rows: impl Iterator<Item = Result<StringRecord>>, columns: &[Column], parquet: &Path) -> Result<()> {
    let (places, fields): (Vec<_>, Vec<_>) =
        columns.iter().enumerate().filter_map(|(place, column)| Some((place, column.field(place)?))).unzip();
    let schema = Arc::new(Schema::new(fields));
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(GROUP_ROWS)).build();
    let mut writer = ArrowWriter::try_new(File::create(parquet)?, schema.clone(), Some(properties))?;
    let (mut rows, strictly) = (rows.peekable(), CastOptions { safe: false, ..CastOptions::default() });
    while rows.peek().is_some() {
        let mut texts = Vec::from_iter(places.iter().map(|_| StringBuilder::new()));
        for row in rows.by_ref().take(GROUP_ROWS) {
            let row = row?;
            let values = places.iter().map(|&place| row.get(place).filter(|value| !value.is_empty()));
            texts.iter_mut().zip(values).for_each(|(text, value)| text.append_option(value));
        }
        let arrays = texts.iter_mut().zip(schema.fields());
        let arrays = arrays.map(|(text, field)| cast_with_options(&text.finish(), field.data_type(), &strictly));
        writer.write(&RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_, _>>()?)?)?;
    }
    writer.close()?;
    Ok(())
}
