//! Makes tables of the user's files.

use crate::csv_file;
use anyhow::{Context as _, Result, ensure};
use datafusion::common::TableReference;
use datafusion::prelude::{ParquetReadOptions, SessionContext, ident};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use url::Url;

pub struct Table {
    pub name: String,
    /// Its bytes as Parquet.
    pub size: u64,
    /// What may not have been read as the user meant it.
    pub doubts: Vec<String>,
    given: PathBuf,
    parquet: PathBuf,
}

impl Table {
    /// `argument` is `FILE` or `NAME=FILE`. A CSV file is written to `copy` as Parquet, which workers can read in shares.
    pub fn open(argument: &Path, copy: &Path, sql: &str) -> Result<Self> {
        let named = argument.to_str().filter(|_| !argument.exists()).and_then(|text| text.split_once('='));
        let given = named.map_or(argument, |(_, file)| file.as_ref());
        let open = || {
            let path = given.canonicalize()?;
            let stem = given.file_stem().or(path.file_stem()).unwrap_or_default().to_string_lossy();
            let name = as_written(named.map_or(&stem, |(name, _)| name), sql);
            let (parquet, mut doubts) = match is_parquet(&path)? {
                true => (path, Vec::new()),
                false => (copy.into(), csv_file::convert(&path, copy, sql)?),
            };
            doubts.iter_mut().for_each(|doubt| *doubt = format!("{given:?}: {doubt}"));
            anyhow::Ok(Self { name, size: size_of(&parquet)?, doubts, given: given.into(), parquet })
        };
        open().with_context(|| format!("cannot read {given:?}"))
    }

    pub async fn register(&self, session: &SessionContext, sql: &str) -> Result<()> {
        let register = async {
            // As a URL, a name with `*` or `[` in it is not taken for a pattern.
            let (url, extension) = match self.parquet.is_dir() {
                true => (Url::from_directory_path(&self.parquet), ".parquet"),
                false => (Url::from_file_path(&self.parquet), ""),
            };
            let url = url.ok().context("its path is not valid")?;
            let frame = session.read_parquet(url.as_str(), ParquetReadOptions::new().file_extension(extension)).await?;
            let names: Vec<_> = frame.schema().fields().iter().map(|field| field.name().clone()).collect();
            ensure!(!names.is_empty(), "it has no file that ends in .parquet");
            let columns = names.iter().map(|name| {
                let is_ambiguous =
                    names.iter().any(|other| other != name && other.to_lowercase() == name.to_lowercase());
                ident(name).alias(if is_ambiguous { name.clone() } else { as_written(name, sql) })
            });
            let name = TableReference::bare(self.name.as_str());
            ensure!(!session.table_exist(name.clone())?, "another table is named {:?}; write NAME=FILE", self.name);
            session.register_table(name, frame.select(columns)?.into_view())?;
            Ok(())
        };
        register.await.with_context(|| format!("cannot read {:?}", self.given))
    }
}

/// SQL folds a name to lower case unless it is quoted. So does this, and either spelling finds the column.
fn as_written(name: &str, sql: &str) -> String {
    if sql.contains(&format!("\"{name}\"")) { name.into() } else { name.to_lowercase() }
}

fn is_parquet(path: &Path) -> Result<bool> {
    if path.is_dir() {
        return Ok(true);
    }
    ensure!(path.is_file(), "it is not a regular file");
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    Ok(start == b"PAR1")
}

fn size_of(path: &Path) -> Result<u64> {
    if !path.is_dir() {
        return Ok(path.metadata()?.len());
    }
    path.read_dir()?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}
