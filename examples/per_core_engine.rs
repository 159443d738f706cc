//! An engine with one loop per core and no other thread. Each shard makes numbers, sends each to the shard that owns
//! it, and adds up those that it owns.
//!
//! `cargo run --release --example per_core_engine`

mod support;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;
use support::{Result, say};
use taskwire::{Channel, Context, Delivery, TaskId};

const SHARDS: usize = 4;
const NUMBERS_PER_SHARD: u64 = 2_000_000;
/// How many numbers a shard makes before it looks at its input again.
const STEP: usize = 4096;

const ABOUT: &str = "\
Runs four shards, each on one thread that also does its own I/O.

They send each other eight million numbers over loopback, and the program checks the sum.";

fn main() -> ExitCode {
    support::run(clap::Command::new("per_core_engine").about(ABOUT), |_| run())
}

fn run() -> Result {
    // A real engine would read the addresses from its configuration.
    static ADDRESSES: [OnceLock<SocketAddr>; SHARDS] = [const { OnceLock::new() }; SHARDS];
    let shards: Vec<_> = (0..SHARDS).map(|index| thread::spawn(move || shard(index, &ADDRESSES))).collect();
    let mut total = 0;
    for shard in shards {
        total += shard.join().map_err(|_| "a shard panicked")??;
    }
    let expected = SHARDS as u64 * (0..NUMBERS_PER_SHARD).sum::<u64>();
    say!("{SHARDS} shards added up to {total}")?;
    if total == expected { Ok(()) } else { Err(format!("expected {expected}").into()) }
}

fn shard(index: usize, addresses: &[OnceLock<SocketAddr>]) -> Result<u64> {
    let (context, mut reactor) = Context::manual()?;
    let (server, me) = (context.bind("127.0.0.1:0")?, TaskId(index as u32));
    let input = server.register_queue(me)?;
    addresses[index].get_or_init(|| server.local_addr());
    let (mut clients, mut outputs) = (Vec::new(), Vec::new());
    for (owner, address) in (0..).map(TaskId).zip(addresses) {
        let client = context.connect_async(*address.wait())?;
        outputs.push(client.channel(me, owner)?);
        clients.push(client);
    }

    let (mut next, mut sum, mut open_inputs) = (0, 0, SHARDS);
    while open_inputs > 0 {
        let can_go_on = produce(&mut next, &mut outputs)?;
        // The turn sleeps only when this shard has nothing to do. Room and deliveries both end it.
        reactor.turn(can_go_on.then_some(Duration::ZERO))?;
        while let Ok(delivery) = input.try_recv() {
            match delivery {
                Delivery::Batch(batch) => {
                    for payload in &batch {
                        sum += u64::from_le_bytes(payload.try_into()?);
                    }
                }
                Delivery::End(_) => open_inputs -= 1,
                Delivery::Lost(lost) => return Err(lost.reason().clone().into()),
                _ => {}
            }
        }
    }

    // Other shards may still be waiting for this one's last numbers.
    for client in clients {
        reactor.block_on(client.close_async())??;
    }
    reactor.block_on(server.close_async())??;
    Ok(sum)
}

/// Sends the next numbers, and ends the channels after the last. Says whether more could be sent at once.
fn produce(next: &mut u64, outputs: &mut Vec<Channel>) -> Result<bool> {
    for number in (*next..NUMBERS_PER_SHARD).take(STEP) {
        match outputs[number as usize % SHARDS].try_send(&number.to_le_bytes()) {
            Ok(()) => *next += 1,
            Err(error) if error.is_full() => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
    if *next == NUMBERS_PER_SHARD {
        outputs.drain(..).try_for_each(Channel::finish)?;
    }
    Ok(!outputs.is_empty())
}
