//! Runs a SQL query over Parquet or CSV files on several processes, which exchange their rows over taskwire.

mod cluster;
mod columns;
mod csv_file;
mod tables;

use anyhow::{Context as _, Result, bail};
use clap::Parser;
use cluster::Cluster;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::csv::WriterBuilder;
use datafusion::physical_plan::SendableRecordBatchStream;
use datafusion::prelude::SQLOptions;
use futures::TryStreamExt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use tables::Table;

/// Runs a SQL query over Parquet or CSV files on several processes, which exchange their rows over taskwire.
///
/// It prints the result as CSV. The exit status is 1 if a file cannot be read or the query fails.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  taskwire-datafusion 'select city, sum(units) from sales group by city' sales.csv"
)]
struct Arguments {
    /// The query
    #[arg(required_unless_present = "worker")]
    sql: Option<String>,
    /// A Parquet file, a folder of them, or a CSV file whose first line names the columns. Its table is named after it,
    /// unless you write NAME=FILE
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How many worker processes to start
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=64))]
    workers: u8,
    /// Runs as a worker: prints its URL, and serves until its input ends
    #[arg(long, hide = true)]
    worker: bool,
}

fn main() -> ExitCode {
    let Arguments { sql, files, workers, worker } = Arguments::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = match sql {
            Some(sql) if !worker => runtime.block_on(run(sql, files, workers.into())),
            _ => runtime.block_on(cluster::work()),
        };
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // DataFusion's errors repeat their causes.
    let mut message = error.to_string();
    for cause in error.chain().map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    say(&format!("error: {message}"));
    ExitCode::FAILURE
}

fn say(message: &str) {
    _ = writeln!(io::stderr(), "{}", message.replace(char::is_control, " "));
}

async fn run(sql: String, files: Vec<PathBuf>, workers: usize) -> Result<()> {
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let query = tokio::spawn(query(sql, files, workers, scratch.path().into()));
    tokio::select! {
        outcome = query => outcome?,
        // So that the folder is removed.
        Ok(()) = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
}

async fn query(sql: String, files: Vec<PathBuf>, workers: usize, scratch: PathBuf) -> Result<()> {
    let open = |(number, file): (usize, &PathBuf)| Table::open(file, &scratch.join(number.to_string()), &sql);
    let tables = files.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
    tables.iter().flat_map(|table| &table.doubts).for_each(|doubt| say(&format!("warning: {doubt}")));

    let cluster = Cluster::start(workers).await?;
    let session = cluster.session(tables.iter().map(|table| table.size).max().unwrap_or(0))?;
    for table in &tables {
        table.register(&session, &sql).await?;
    }
    let only_reading = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let frame = session.sql_with_options(&sql, only_reading).await.with_context(|| {
        format!("cannot plan the query over {:?}", Vec::from_iter(tables.iter().map(|table| &table.name)))
    })?;
    match print(frame.execute_stream().await?).await {
        Ok(rows) if cluster.received() == 0 => say(&format!("{rows} rows; none came from a worker")),
        Ok(rows) => {
            say(&format!("{rows} rows; {} bytes came from {workers} workers over taskwire", cluster.received()))
        }
        Err(error) if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Returns the number of rows. A query that fails at once prints nothing.
async fn print(mut batches: SendableRecordBatchStream) -> Result<usize> {
    let first = batches.try_next().await?;
    let (mut rows, mut is_first) = (0, true);
    let mut next = Some(first.unwrap_or_else(|| RecordBatch::new_empty(batches.schema())));
    while let Some(batch) = next {
        let mut text = Vec::new();
        WriterBuilder::new().with_header(std::mem::take(&mut is_first)).build(&mut text).write(&batch)?;
        io::stdout().write_all(&text).context("cannot print the result")?;
        rows += batch.num_rows();
        next = batches.try_next().await?;
    }
    Ok(rows)
}
