//! Starts the workers, lets the log grow, kills and restarts a worker at each step, and checks the counts.

use crate::process::Process;
use crate::support::{Result, note, print_lines};
use crate::topology::rows;
use crate::views::{VIEWS, plain_count};
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

/// How long the workers may be silent before they count as stuck.
const DEADLINE: Duration = Duration::from_secs(30);

pub fn run(count: usize, kills: u64) -> Result {
    let (folder, (sender, lines)) = (tempfile::tempdir()?, mpsc::channel());
    let start = |index, address| Process::start(index, address, folder.path(), sender.clone());
    let mut workers =
        (0..count).map(|index| start(index, (Ipv4Addr::LOCALHOST, 0).into())).collect::<Result<Vec<_>>>()?;
    let table = Vec::from_iter(workers.iter().map(|worker| worker.address.to_string())).join(" ");
    workers.iter_mut().try_for_each(|worker| worker.tell(&table))?;

    for kill in 1..=kills {
        // The log's last part comes after the last kill, so the topology cannot end before that.
        let logged = VIEWS * kill / (kills + 1);
        workers.iter_mut().try_for_each(|worker| worker.tell(logged - VIEWS / (kills + 1) / 2))?;
        lines.try_iter().for_each(drop);
        while !next(&lines)?.ok_or("the workers have ended early")?.starts_with("checkpoint") {}
        // So that there are views on their way, which the checkpoint does not have.
        workers.iter_mut().try_for_each(|worker| worker.tell(logged))?;
        std::thread::sleep(Duration::from_millis(fastrand::u64(..30)));

        let index = kill as usize % count;
        note!("killing worker {index}");
        let address = workers.remove(index).address;
        workers.insert(index, start(index, address)?);
        workers[index].tell(format_args!("{table}\n{logged}"))?;
    }
    workers.iter_mut().try_for_each(|worker| worker.tell(VIEWS))?;

    drop(sender);
    let mut counted = Vec::new();
    while let Some(line) = next(&lines)? {
        counted.extend(line.strip_prefix("row ").map(str::to_owned));
    }
    workers.into_iter().try_for_each(Process::wait_for_success)?;
    print_lines(&counted)?;
    if !rows(&plain_count()).eq(counted) {
        return Err("the counts differ from a plain count of the log".into());
    }
    note!("the counts of {VIEWS} views are exact, after {kills} kills");
    Ok(())
}

/// `None` once every worker has exited.
fn next(lines: &Receiver<String>) -> Result<Option<String>> {
    match lines.recv_timeout(DEADLINE) {
        Err(RecvTimeoutError::Timeout) => Err(format!("the workers have been silent for {DEADLINE:?}").into()),
        received => Ok(received.ok()),
    }
}
