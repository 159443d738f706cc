//! DataFusion runs a grouped aggregate in several processes, and its repartition goes through taskwire.
//!
//! ```text
//! worker 0:  its share of the file → partial aggregate ─┐ hash ┌→ final aggregate ─┐
//! worker 1:  its share of the file → partial aggregate ─┘      └→ final aggregate ─┴→ coordinator
//! ```

mod coordinator;
mod doubts;
mod exchange;
mod input;
mod query;
mod worker;

use anyhow::Context as _;
use clap::Parser;
use std::io::{self, Write};
use std::process::ExitCode;

/// Groups the rows of a Parquet or CSV file in several processes, which exchange their rows through taskwire.
///
/// It prints each group's row count and aggregates as CSV, after checking that DataFusion gets the same result in one
/// process. The exit status is 1 if the file cannot be read or the results differ.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  taskwire-datafusion sales.csv --group-by city,item --sum units --avg price"
)]
struct Arguments {
    #[command(flatten)]
    query: query::Query,
    /// How many worker processes to start
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=64))]
    workers: u32,
    /// Has each worker say how much it sent
    #[arg(short, long)]
    verbose: bool,
    /// Runs as the worker with this number
    #[arg(long, hide = true)]
    worker: Option<u32>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Arguments { query, workers, verbose, worker } = Arguments::parse();
    let outcome = match worker {
        Some(number) => worker::run(&query, number, verbose).await.with_context(|| format!("worker {number}")),
        None => coordinator::run(&query, workers).await,
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // DataFusion's errors repeat their causes.
    let mut message = error.to_string();
    for cause in error.chain().map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    _ = writeln!(io::stderr(), "error: {}", message.replace(char::is_control, " "));
    ExitCode::FAILURE
}
