//! Starts the workers, gathers their groups, and compares them with those of one process.

use crate::doubts;
use crate::exchange::Inbound;
use crate::query::Query;
use anyhow::{Context as _, Result, bail, ensure};
use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::csv;
use datafusion::arrow::datatypes::{Float64Type, SchemaRef};
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::{SessionContext, ident};
use futures::TryStreamExt;
use futures::future::select_all;
use std::io::{self, Write};
use std::process::Stdio;
use taskwire::Context;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

pub async fn run(query: &Query, workers: u32) -> Result<()> {
    let session = SessionContext::new();
    // This goes first, so that a fault in the file is reported once.
    let plan = query.frame(&session).await?.create_physical_plan().await?;
    let schema = plan.schema();
    let alone = datafusion::physical_plan::collect(plan, session.task_ctx()).await.with_context(|| query.reading())?;
    let together = run_workers(workers, schema.clone(), &session).await?;

    let alone = sorted(concat_batches(&schema, &alone)?, query.keys(), &session).await?;
    let together = sorted(concat_batches(&schema, &together)?, query.keys(), &session).await?;
    ensure!(agree(&together, &alone), "the result of {workers} workers differs from that of one process");

    for keys in &together.columns()[..query.keys()] {
        doubts::about(keys)?.inspect(|doubt| _ = writeln!(io::stderr(), "warning: {doubt}"));
    }
    let mut text = Vec::new();
    csv::Writer::new(&mut text).write(&together)?;
    match io::stdout().write_all(&text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            return Err(error).context("cannot print the result");
        }
        _ => _ = writeln!(io::stderr(), "{} groups from {workers} workers, as in one process", together.num_rows()),
    }
    Ok(())
}

async fn run_workers(count: u32, schema: SchemaRef, session: &SessionContext) -> Result<Vec<RecordBatch>> {
    let server = Context::new()?.bind("127.0.0.1:0")?;
    let results = Inbound::new(&server, schema, count as usize)?;

    let start = |number| {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(format!("--worker={number}")).args(std::env::args_os().skip(1));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
    };
    let mut workers = (0..count).map(start).collect::<Result<Vec<_>, _>>().context("cannot start a worker")?;
    let mut addresses = vec![server.local_addr().to_string()];
    for output in workers.iter_mut().filter_map(|worker| worker.stdout.take()) {
        addresses.push(BufReader::new(output).lines().next_line().await?.context("a worker has failed to start")?);
    }
    // They are taken because `wait` would close them, which tells a worker to exit.
    let mut inputs: Vec<_> = workers.iter_mut().filter_map(|worker| worker.stdin.take()).collect();
    for input in &mut inputs {
        input.write_all(format!("{}\n", addresses.join(" ")).as_bytes()).await?;
    }

    tokio::select! {
        batches = results.execute(session.task_ctx()).try_collect() => Ok(batches?),
        (status, number, _) = select_all(workers.iter_mut().map(|worker| Box::pin(worker.wait()))) => {
            bail!("worker {number} has stopped, with {}", status?)
        }
    }
}

async fn sorted(groups: RecordBatch, keys: usize, session: &SessionContext) -> Result<RecordBatch> {
    let schema = groups.schema();
    let order = schema.fields()[..keys].iter().map(|key| ident(key.name())).collect();
    Ok(concat_batches(&schema, &session.read_batch(groups)?.sort_by(order)?.collect().await?)?)
}

/// A sum of floats depends on the order of its terms, so those only have to agree to nine digits.
fn agree(left: &RecordBatch, right: &RecordBatch) -> bool {
    let is_close = |(left, right): (Option<f64>, Option<f64>)| match left.zip(right) {
        Some((left, right)) if left.is_finite() => (left - right).abs() <= 1e-9 * left.abs().max(1.0),
        Some((left, right)) => left == right || left.is_nan() && right.is_nan(),
        None => left == right,
    };
    left.num_rows() == right.num_rows()
        && left.columns().iter().zip(right.columns()).all(|(left, right)| {
            match left.as_primitive_opt::<Float64Type>().zip(right.as_primitive_opt::<Float64Type>()) {
                Some((left, right)) => left.iter().zip(right).all(is_close),
                None => left.to_data() == right.to_data(),
            }
        })
}

#[cfg(test)]
mod tests {
    use super::agree;
    use datafusion::arrow::array::record_batch;

    #[test]
    fn only_rounding_is_forgiven() {
        let groups =
            |key: &str, sum: Option<f64>| record_batch!(("key", Utf8, [key]), ("sum", Float64, [sum])).unwrap();
        let first = groups("a", Some(0.3));
        assert!(agree(&first, &groups("a", Some(0.1 + 0.2))));
        for other in [groups("b", Some(0.3)), groups("a", Some(0.3001)), groups("a", None), first.slice(0, 0)] {
            assert!(!agree(&first, &other));
        }
    }
}
