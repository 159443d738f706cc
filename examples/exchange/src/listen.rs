//! The receiving process.

use crate::support::{Result, say};
use crate::tally::Tally;
use crate::{CLOSE_TIMEOUT, LISTENING_ON, SLOW_TASK, TASKS, jstorm, link};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use taskwire::{Batch, Context, Delivery, IConnection, Protocol, Server, ServerConfig, TaskQueue};

const SLOW_BYTES_PER_SECOND: f64 = 12e6;

type Consumer = JoinHandle<Result<Tally>>;

/// Receives one exchange. In the native protocol, `Ok` means that every task got exactly what its sender counted.
pub fn run(address: &str, protocol: Protocol) -> Result {
    if protocol != Protocol::Native {
        return jstorm::listen(address, protocol);
    }
    let (server, consumers) = start(address, protocol, consume)?;
    let outcomes: Vec<_> = consumers.into_iter().map(|consumer| consumer.join()).collect();
    server.close(CLOSE_TIMEOUT)?;
    print_tallies(outcomes)?;
    say!("all arrived: counts and checksums match")?;
    Ok(())
}

/// Listens, with a thread for each task.
pub fn start(
    address: &str,
    protocol: Protocol,
    consume: fn(&TaskQueue) -> Result<Tally>,
) -> Result<(Server, Vec<Consumer>)> {
    let server = Context::new()?.bind_with(address, ServerConfig::new().link(link()).protocol(protocol))?;
    let mut consumers = Vec::new();
    for task in TASKS {
        let queue = server.register_queue(task)?;
        consumers.push(thread::spawn(move || consume(&queue)));
    }
    say!("{LISTENING_ON}{}", server.local_addr())?;
    Ok((server, consumers))
}

pub fn print_tallies(outcomes: impl IntoIterator<Item = thread::Result<Result<Tally>>>) -> Result {
    for (task, outcome) in TASKS.into_iter().zip(outcomes) {
        let tally = outcome.map_err(|_| "a consumer panicked")?.map_err(|error| format!("task {task}: {error}"))?;
        say!("task {task}{} {tally}", if task == SLOW_TASK { " (slow):" } else { ":       " })?;
    }
    Ok(())
}

/// Like [`run`], for a child process, which must not outlive its parent.
pub fn run_until_orphaned(address: &str) -> Result {
    thread::spawn(|| {
        _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });
    run(address, Protocol::Native)
}

fn consume(queue: &TaskQueue) -> Result<Tally> {
    let (mut tally, mut claimed) = (Tally::default(), String::new());
    loop {
        match queue.recv()? {
            Delivery::Batch(batch) => take_in(&batch, &mut tally),
            Delivery::Marker(marker) => claimed = String::from_utf8_lossy(marker.payload()).into_owned(),
            Delivery::End(_) if tally.to_string() == claimed => return Ok(tally),
            Delivery::End(_) => return Err(format!("received {tally}, but the sender counted {claimed}").into()),
            Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
            _ => {}
        }
    }
}

pub fn take_in(batch: &Batch, tally: &mut Tally) {
    let before = tally.bytes;
    batch.iter().for_each(|message| tally.add(message));
    if batch.target() == SLOW_TASK {
        thread::sleep(Duration::from_secs_f64((tally.bytes - before) as f64 / SLOW_BYTES_PER_SECOND));
    }
}
