//! One worker's process.
//!
//! It prints its address, and reads a line with the table of all addresses. Each later line says how long the log has
//! become. It prints `checkpoint ID` for each that it commits, and `row ...` for each count at the end.

use crate::support::{Result, note, say};
use crate::topology;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread};
use taskwire::harness::{Event, WorkerConfig};

pub fn run(index: usize, address: SocketAddr, folder: &Path) -> Result {
    let config = WorkerConfig::new().on_event(move |event| match event {
        Event::Checkpointed { checkpoint, .. } => _ = say!("checkpoint {checkpoint}"),
        Event::Restored { .. } if index == 0 => note!("{event}"),
        _ => {}
    });
    let logged = Arc::<AtomicU64>::default();
    let worker = topology::build(folder, logged.clone())?.bind_with(index, address, config)?;
    say!("{}", worker.local_addr())?;

    let table = io::stdin().lines().next().ok_or("the supervisor has gone")??;
    let table = table.split(' ').map(str::parse).collect::<std::result::Result<Vec<SocketAddr>, _>>()?;
    let running = Arc::new(worker.start(table)?);
    let handle = running.clone();
    thread::spawn(move || {
        let lengths = io::stdin().lines().map_while(|line| line.ok()?.parse().ok());
        lengths.for_each(|length| logged.store(length, Ordering::Relaxed));
        // The supervisor has gone, and no worker may outlive it.
        handle.stop()
    });
    running.wait()?;
    Ok(())
}
