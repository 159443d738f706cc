//! The sending process.

use crate::input::Lines;
use crate::support::{Result, note, say};
use crate::tally::Tally;
use crate::{CLOSE_TIMEOUT, PROGRESS_INTERVAL, TASKS, link};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use taskwire::{AsyncClient, ClientConfig, Context, IConnection, Outbound, Protocol, TaskId};

const READER: TaskId = TaskId(0);

pub fn run(address: &str, protocol: Protocol, lines: Lines) -> Result {
    let config = ClientConfig::new().link(link()).protocol(protocol).connect_timeout(Duration::from_secs(30));
    let client = Context::new()?.connect_async_with(address, config)?;
    let started = Instant::now();
    let (running, stopped) = mpsc::channel::<()>();
    let (sent, path) = std::thread::scope(|scope| {
        let client = &client;
        scope.spawn(move || {
            while stopped.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                show_progress(client, started);
            }
        });
        let _running = running;
        let sent = deal(client, protocol, lines);
        // Also after a failure, so that the receiver hears of it at once.
        let closed = client.close(CLOSE_TIMEOUT);
        sent.and_then(|sent| Ok(closed.map(|()| sent)?))
    })?;

    let (seconds, stats) = (started.elapsed().as_secs_f64(), client.stats());
    let (lines, bytes) = sent.iter().fold((0, 0), |(lines, bytes), tally| (lines + tally.lines, bytes + tally.bytes));
    say!(
        "sent {lines} lines ({bytes} bytes) over {path} in {seconds:.2} s: {:.2} million lines/s, {:.0} MB/s; {} pauses, {} resumes",
        lines as f64 / seconds / 1e6,
        bytes as f64 / seconds / 1e6,
        stats.pauses,
        stats.resumes,
    )?;
    // With no marker to carry them, the counts are for the user to compare.
    if protocol != Protocol::Native {
        TASKS.iter().zip(&sent).try_for_each(|(task, tally)| say!("to task {task}:     {tally}"))?;
    }
    Ok(())
}

/// Deals the lines out in turn, and passes over a task that is under flow control. Each keeps its line end, so none is
/// an empty payload, which JStorm's format cannot carry. Also says which way the lines went.
fn deal(client: &AsyncClient, protocol: Protocol, mut lines: Lines) -> Result<(Vec<Tally>, &'static str)> {
    let mut outputs = Vec::new();
    for task in TASKS {
        outputs.push((client.channel(READER, task)?, Tally::default()));
    }
    let (mut line, mut turn) = (Vec::new(), 0);
    while lines.read(&mut line)? {
        if !outputs[turn].1.is_mid_line() {
            let mut candidates = (1..=TASKS.len()).map(|step| (turn + step) % TASKS.len());
            turn = candidates.find(|&next| client.available(TASKS[next])).unwrap_or((turn + 1) % TASKS.len());
        }
        let (channel, tally) = &mut outputs[turn];
        channel.send(&line)?;
        tally.add(&line);
    }
    // A short input is all queued before there is a connection, and the listener leaves once it has the ends.
    client.flush(CLOSE_TIMEOUT)?;
    let path = if client.stats().shared_memory_sessions > 0 { "shared memory" } else { "TCP" };
    let finished = outputs.into_iter().map(|(mut channel, tally)| {
        if protocol == Protocol::Native {
            channel.send_marker(tally.to_string().as_bytes())?;
        }
        channel.finish()?;
        Ok(tally)
    });
    Ok((finished.collect::<Result<_>>()?, path))
}

fn show_progress(client: &AsyncClient, started: Instant) {
    let stats = client.stats();
    let mut line = format!("{:5.1} s {:6.0} MB", started.elapsed().as_secs_f64(), stats.bytes as f64 / 1e6);
    if stats.connections == 0 {
        line += " | dialling";
    }
    for channel in stats.channels.iter().filter(|_| stats.connections > 0) {
        let is_paused = !client.is_closed() && !client.available(channel.target);
        let state = if is_paused { "PAUSED" } else { "      " };
        line += &format!(" | task {} {:4.0} MB {state}", channel.target, channel.bytes as f64 / 1e6);
    }
    note!("{}", line.trim_end());
}
