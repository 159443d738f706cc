//! An engine of tokio tasks that takes consistent checkpoints. Sources of different speeds send numbers and barriers to
//! one operator, which aligns the barriers and snapshots its sum. When a barrier is late, it goes on unaligned.
//!
//! `cargo run --release --example tokio_engine`

mod support;

use std::process::ExitCode;
use std::time::Duration;
use support::{Result, say};
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event, InFlight};
use taskwire::{Channel, Context, QueueConfig, TaskId, TaskQueue};
use tokio::task::JoinSet;

const OPERATOR: TaskId = TaskId(100);
const SOURCES: u32 = 3;
const CHECKPOINTS: u64 = 5;
const NUMBERS_PER_CHECKPOINT: u64 = 200_000;
const ALIGNMENT_TIMEOUT: Duration = Duration::from_millis(30);

const ABOUT: &str = "\
Takes five checkpoints of an engine of tokio tasks, and checks that each is consistent.

Three sources of different speeds send numbers over loopback to an operator that adds them up.";

fn main() -> ExitCode {
    support::run(clap::Command::new("tokio_engine").about(ABOUT), |_| tokio::runtime::Runtime::new()?.block_on(run()))
}

async fn run() -> Result {
    // Two workers would each have a context of their own, and know the other's address.
    let context = Context::new()?;
    let server = context.bind("127.0.0.1:0")?;
    let client = context.connect_async(server.local_addr())?;

    // A barrier then waits about this long behind data, however slow the operator is.
    let config = QueueConfig::new().target_delay(Duration::from_millis(100));
    let operator = tokio::spawn(operator(server.register_queue_with(OPERATOR, config)?));
    let mut sources = JoinSet::new();
    for index in 0..SOURCES {
        let lag = Duration::from_millis(20) * index;
        sources.spawn(source(client.channel(TaskId(index), OPERATOR)?, lag));
    }
    // The operator comes first: if it fails, the sources fail only as a consequence.
    let restored = operator.await??;
    while let Some(outcome) = sources.join_next().await {
        outcome??;
    }
    tokio::time::timeout(Duration::from_secs(30), client.close_async()).await??;
    server.close_async().await?;

    // A checkpoint that took in one number from after a barrier, or missed one from before, has the wrong sum.
    let sum_before = |barrier| u64::from(SOURCES) * (0..barrier * NUMBERS_PER_CHECKPOINT).sum::<u64>();
    if !restored.into_iter().eq((1..=CHECKPOINTS).map(sum_before)) {
        return Err("a checkpoint is inconsistent".into());
    }
    say!("all {CHECKPOINTS} checkpoints are consistent")?;
    Ok(())
}

async fn source(mut output: Channel, lag: Duration) -> Result<()> {
    // The server's answer brings the queue's target, which then binds this sender from its first number.
    output.send_progress(0)?;
    output.flush_async().await?;
    for checkpoint in 0..CHECKPOINTS {
        tokio::time::sleep(lag).await;
        for number in checkpoint * NUMBERS_PER_CHECKPOINT..(checkpoint + 1) * NUMBERS_PER_CHECKPOINT {
            output.send_async(&number.to_le_bytes()).await?;
        }
        output.send_marker_async(&Barrier::new(checkpoint).encode()).await?;
    }
    Ok(output.finish()?)
}

/// Returns the sum that each checkpoint would be restored to.
async fn operator(input: TaskQueue) -> Result<Vec<u64>> {
    let mut aligner = Aligner::new(AlignerConfig::new().timeout(ALIGNMENT_TIMEOUT));
    aligner.add_queue(&input, (0..SOURCES).map(TaskId));
    let (mut sum, mut snapshot, mut restored) = (0, 0, Vec::new());
    loop {
        match next_event(&mut aligner).await? {
            Event::Batch(batch) => sum += add_up(batch.iter())?,
            Event::Snapshot { .. } => snapshot = sum,
            Event::Complete(checkpoint) => {
                let in_flight = add_up(checkpoint.in_flight().flat_map(InFlight::iter))?;
                say!("checkpoint {}: sum {snapshot}, plus {in_flight} in flight", checkpoint.barrier().id())?;
                restored.push(snapshot + in_flight);
            }
            // A real engine would tell its coordinator, and go on.
            Event::Abandoned { cause, .. } => return Err(cause.into()),
            // A real engine would go back to its last checkpoint.
            Event::Lost(lost) => return Err(lost.reason().clone().into()),
            Event::Finished => return Ok(restored),
            _ => {}
        }
    }
}

/// Lends the aligner tokio's timer, so that its timeout also passes while no input sends.
async fn next_event(aligner: &mut Aligner) -> Result<Event> {
    if let Some(deadline) = aligner.deadline() {
        match tokio::time::timeout_at(deadline.into(), aligner.recv_async()).await {
            Ok(event) => return Ok(event?),
            Err(_) => aligner.stop_aligning(),
        }
    }
    Ok(aligner.recv_async().await?)
}

fn add_up<'a>(payloads: impl Iterator<Item = &'a [u8]>) -> Result<u64> {
    payloads.map(|payload| Ok(u64::from_le_bytes(payload.try_into()?))).sum()
}
