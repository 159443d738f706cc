//! One worker process. It prints its address, and reads the coordinator's and every worker's from one line of input.

use crate::exchange::{self, INPUT, Inbound};
use crate::query::Query;
use anyhow::{Context as _, Result};
use datafusion::execution::session_state::SessionStateBuilder;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use std::io::{self, Write};
use std::sync::Arc;
use taskwire::{Context, TaskId};
use taskwire_arrow::{BatchSender, Partitioner};

pub async fn run(query: &Query, number: u32, verbose: bool) -> Result<()> {
    let context = Context::new()?;
    let server = context.bind("127.0.0.1:0")?;
    writeln!(io::stdout(), "{}", server.local_addr())?;
    let addresses = io::stdin().lines().next().context("the coordinator has gone")??;
    // The input ends when the coordinator does, however that happens.
    std::thread::spawn(|| {
        _ = io::stdin().lines().next();
        std::process::exit(1)
    });

    let clients = addresses.split(' ').map(|address| context.connect_async(address)).collect::<Result<Vec<_>, _>>()?;
    let outputs = clients.iter().map(|client| client.channel(TaskId(number), INPUT).map(BatchSender::new));
    let mut to_workers = outputs.collect::<Result<Vec<_>, _>>()?;
    let to_coordinator = to_workers.remove(0);
    let workers = to_workers.len();

    // Unoptimised, the plan is a final aggregate directly on a partial one. The exchange goes between the two.
    let session = session();
    let last = query.frame(&session).await?.create_physical_plan().await?;
    let partial = last.downcast_ref::<AggregateExec>().context("the plan does not end in an aggregate")?.input();
    let partial = split_scan(partial.clone(), workers, &session)?;

    let inbound = Arc::new(Inbound::new(&server, partial.schema(), workers)?);
    let inbound = StreamingTableExec::try_new(partial.schema(), vec![inbound], None, [], false, None)?;
    let last = replace_children_if_necessary(last, vec![Arc::new(inbound)])?;

    let (schema, task) = (partial.schema(), session.task_ctx());
    let shares = (number as usize..partial.output_partitioning().partition_count()).step_by(workers);
    let states = stream::iter(shares).map(move |share| partial.execute(share, task.clone())).try_flatten();
    // Both aggregates put the groups' keys first.
    let keys = 0..query.keys();
    let repartition = async {
        let states = Box::pin(RecordBatchStreamAdapter::new(schema, states));
        let sent = exchange::send(states, Partitioner::new(to_workers, keys.clone())).await?;
        if verbose {
            _ = io::stderr().write_all(format!("worker {number} has repartitioned {sent} partial groups\n").as_bytes());
        }
        Ok(())
    };
    let results = Partitioner::new([to_coordinator], keys.clone());
    tokio::try_join!(repartition, exchange::send(last.execute(0, session.task_ctx())?, results))?;

    // The server stays open until the coordinator has everything, since a peer may still wait for its confirmation.
    try_join_all(clients.iter().map(|client| client.close_async())).await?;
    std::future::pending().await
}

fn session() -> SessionContext {
    let mut config = SessionConfig::new().with_target_partitions(1).with_repartition_file_min_size(0);
    // A share of the file would otherwise take over those that only run in other processes.
    config.options_mut().execution.enable_file_stream_work_stealing = false;
    let state = SessionStateBuilder::new().with_config(config).with_default_features();
    SessionContext::new_with_state(state.with_physical_optimizer_rules(Vec::new()).build())
}

/// Divides the file at the plan's leaf into `shares`, if its format allows that.
fn split_scan(plan: Arc<dyn ExecutionPlan>, shares: usize, session: &SessionContext) -> Result<Arc<dyn ExecutionPlan>> {
    let Some(&child) = plan.children().first() else {
        return Ok(plan.repartitioned(shares, session.state().config_options())?.unwrap_or(plan));
    };
    let child = split_scan(child.clone(), shares, session)?;
    Ok(replace_children_if_necessary(plan, vec![child])?)
}
