//! Streams that the consumer opens.

#[path = "../support/mod.rs"]
mod support;

mod simulated;
mod sockets;

use taskwire::TaskId;
use taskwire::streams::Streams;

/// How many tasks and channels it has for streams, on its server and its clients.
fn in_use(streams: &Streams) -> usize {
    let stats = streams.stats();
    let tasks = stats.iter().flat_map(|stats| &stats.tasks).map(|task| task.task);
    let channels = stats.iter().flat_map(|stats| &stats.channels).map(|channel| channel.target);
    tasks.chain(channels).filter(|task| *task != TaskId(0)).count()
}
