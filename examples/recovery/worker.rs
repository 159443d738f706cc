//! A worker has two tasks. Its source reads a share of the input, and sends each record to the worker that owns its
//! key. Its counter counts what all the sources send it, and stores a snapshot at each checkpoint.

use crate::Result;
use crate::input::{Counts, INTERVAL, key_at, owner};
use crate::messages::{Order, Report};
use crate::store::Store;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;
use taskwire::checkpoint::{Aligner, AlignerConfig, Barrier, Event};
use taskwire::mesh::{Change, Mesh, MeshConfig};
use taskwire::{Context, QueueConfig, TaskId};
use tokio::sync::mpsc;

/// Each worker's counter. A source has its worker's index as its id.
const COUNTER: TaskId = TaskId(1000);
/// How long a barrier may wait behind the records in a queue.
const TARGET_DELAY: Duration = Duration::from_millis(100);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub fn name(index: usize) -> String {
    format!("worker-{index}")
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(index: usize, store: &Store) -> Result<()> {
    // The port is known only once it is bound, so the mesh starts with a table of one.
    let mesh = Mesh::bind(&Context::new()?, &name(index), [(name(index), "127.0.0.1:0")], MeshConfig::new())?;
    report(&Report::Listening(mesh.server().local_addr()))?;

    let mut lines = read_lines();
    let mut line = lines.recv().await;
    // The lines end when the supervisor does, so no worker outlives it.
    while let Some(order) = line.as_deref().map(Order::parse).transpose()? {
        let attempt = Attempt { mesh: &mesh, store, index, order: &order };
        line = tokio::select! {
            // A new order drops the attempt, and with it the queue and all that it holds of the old epoch.
            next = lines.recv() => next,
            outcome = attempt.run() => {
                let Err(cause) = outcome else { return Ok(mesh.close(CLOSE_TIMEOUT)?) };
                report(&Report::Stopped { epoch: order.epoch, cause: cause.to_string() })?;
                lines.recv().await
            }
        };
    }
    Ok(())
}

/// This worker's part in one epoch.
struct Attempt<'a> {
    mesh: &'a Mesh,
    store: &'a Store,
    index: usize,
    order: &'a Order,
}

impl Attempt<'_> {
    fn workers(&self) -> usize {
        self.order.addresses.len()
    }

    async fn run(&self) -> Result<()> {
        // From here on nothing of an earlier epoch can arrive, not even from a worker that still runs in it.
        let table = self.order.addresses.iter().enumerate().map(|(index, address)| (name(index), address));
        self.mesh.update(self.order.epoch, table)?;

        let commit = self.store.last_commit()?;
        let mut counts = self.store.read(commit)?;
        counts.retain(|&key, _| owner(key, self.workers()) == self.index);

        let work = async {
            self.mesh.wait_async().await?;
            tokio::try_join!(self.source(commit.id), self.counter(counts)).map(drop)
        };
        tokio::select! {
            // The mesh names the peer and the cause, so it is asked first.
            biased;
            loss = self.watch_peers() => loss,
            outcome = work => outcome,
        }
    }

    /// Fails when a peer is lost.
    async fn watch_peers(&self) -> Result<()> {
        loop {
            let event = self.mesh.recv_async().await?;
            if let Change::Lost(_) = event.change() {
                return Err(event.to_string().into());
            }
        }
    }

    async fn source(&self, restored: u64) -> Result<()> {
        let mut outputs = Vec::new();
        for worker in 0..self.workers() {
            let client = self.mesh.client(&name(worker)).ok_or("the table lacks a worker")?;
            let mut output = client.channel(TaskId(self.index as u32), COUNTER)?;
            // The server's first answer brings the target delay. Until then the channel would buffer megabytes.
            output.send_progress(0)?;
            output.flush_async().await?;
            outputs.push(output);
        }
        for start in (restored..self.order.end).step_by(INTERVAL as usize) {
            let end = start + INTERVAL;
            for key in (start..end).skip(self.index).step_by(self.workers()).map(key_at) {
                outputs[owner(key, self.workers())].send_async(&key.to_le_bytes()).await?;
            }
            // The barrier's id is the position to go on from, so a source has nothing else to store.
            for output in &mut outputs {
                output.send_marker_async(&Barrier::new(end).encode()).await?;
            }
            // A send does not yield while there is room, and the counter shares this thread.
            tokio::task::yield_now().await;
        }
        Ok(outputs.into_iter().try_for_each(|output| output.finish())?)
    }

    async fn counter(&self, mut counts: Counts) -> Result<()> {
        let queue = self.mesh.server().register_queue_with(COUNTER, QueueConfig::new().target_delay(TARGET_DELAY))?;
        let mut aligner = Aligner::new(AlignerConfig::new());
        aligner.add_queue(&queue, (0..self.workers() as u32).map(TaskId));
        loop {
            match aligner.recv_async().await? {
                Event::Batch(batch) => {
                    for record in batch.iter() {
                        *counts.entry(u32::from_le_bytes(record.try_into()?)).or_default() += 1;
                    }
                }
                // The checkpoints are aligned, so no record is in flight and the snapshot is the whole part.
                Event::Snapshot { barrier, .. } => {
                    let (epoch, id) = (self.order.epoch, barrier.id());
                    self.store.write_part(epoch, id, self.index as u64, &counts)?;
                    report(&Report::Stored { epoch, id })?;
                }
                Event::Lost(lost) => return Err(format!("lost {}: {}", lost.peer(), lost.reason()).into()),
                Event::Finished => return Ok(()),
                _ => {}
            }
        }
    }
}

fn read_lines() -> mpsc::UnboundedReceiver<String> {
    let (sender, lines) = mpsc::unbounded_channel();
    thread::spawn(move || io::stdin().lines().map_while(|line| line.ok()).try_for_each(|line| sender.send(line)));
    lines
}

fn report(report: &Report) -> io::Result<()> {
    // In one write, so that a kill leaves no half line.
    io::stdout().write_all(format!("{report}\n").as_bytes())
}
