//! The receiving process, for JStorm's wire format. That has no marker to carry the sender's counts, and no end of
//! stream, so this listens until the senders have hung up, and prints counts to compare with theirs.

use crate::CLOSE_TIMEOUT;
use crate::listen::{self, take_in};
use crate::support::{Result, note, say};
use crate::tally::Tally;
use std::time::Duration;
use taskwire::{Delivery, IConnection, Protocol, RecvError, Server, TaskQueue};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[cfg(feature = "jstorm")]
pub fn protocol() -> Result<Protocol> {
    Ok(Protocol::JStorm)
}

#[cfg(not(feature = "jstorm"))]
pub fn protocol() -> Result<Protocol> {
    Err("this build lacks JStorm's format; use `cargo run --release --features jstorm --example exchange`".into())
}

pub fn listen(address: &str, protocol: Protocol) -> Result {
    let (server, consumers) = listen::start(address, protocol, consume)?;
    let control_messages = serve_until_deserted(&server)?;
    listen::print_tallies(consumers.into_iter().map(|consumer| consumer.join()))?;
    let stats = server.stats();
    say!(
        "{control_messages} control messages, {} of an unknown type, {} with no queue; {} pauses",
        stats.unknown_messages,
        stats.discarded_messages,
        stats.pauses
    )?;
    if stats.rejected_connections > 0 {
        return Err(format!("{} connections broke the format's rules", stats.rejected_connections).into());
    }
    say!("the sender hung up; this format cannot tell whether all arrived, so compare the counts with its own")?;
    Ok(())
}

/// Closes the server once something has arrived and no connection is left. Counts the control messages.
fn serve_until_deserted(server: &Server) -> Result<u64> {
    let (control, mut count) = (server.control_queue(), 0);
    loop {
        match control.recv_timeout(LOOK_INTERVAL) {
            Ok(_) => count += 1,
            Err(RecvError::Closed) => return Ok(count),
            Err(_) => {
                let stats = server.stats();
                if stats.connections == 0 && stats.messages + count > 0 {
                    server.close(CLOSE_TIMEOUT)?;
                }
            }
        }
    }
}

fn consume(queue: &TaskQueue) -> Result<Tally> {
    let mut tally = Tally::default();
    loop {
        match queue.recv() {
            Ok(Delivery::Batch(batch)) => take_in(&batch, &mut tally),
            // In this format even a clean hang-up ends as lost, and another connection may follow.
            Ok(Delivery::Lost(lost)) => note!("task {}: {}", lost.target(), lost.reason()),
            Ok(_) => {}
            Err(RecvError::Closed) => return Ok(tally),
            Err(error) => return Err(error.into()),
        }
    }
}
