//! A worker's process, as the supervisor sees it.

use crate::Result;
use crate::messages::{Order, Report};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

/// How long anything may take before the job counts as stuck.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// A worker's index, and a line that it has written.
pub type Line = (usize, String);

pub struct Process {
    child: KillOnDrop,
    pub address: SocketAddr,
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        // On Unix this is SIGKILL. Both calls fail only for a process that has ended.
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Process {
    /// Returns once the worker listens. Its later lines go to `reports`.
    pub fn start(index: usize, folder: &Path, reports: Sender<Line>) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("worker").arg(index.to_string()).arg(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = KillOnDrop(command.spawn()?);
        let output = child.0.stdout.take().ok_or("the worker has no output")?;
        let (greet, greeting) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(|line| line.ok());
            _ = greet.send(lines.next().unwrap_or_default());
            lines.try_for_each(|line| reports.send((index, line)))
        });
        match Report::parse(&greeting.recv_timeout(DEADLINE)?) {
            Ok(Report::Listening(address)) => Ok(Self { child, address }),
            _ => Err(format!("worker {index} did not start").into()),
        }
    }

    pub fn send(&mut self, order: &Order) -> Result<()> {
        let input = self.child.0.stdin.as_mut().ok_or("the worker has no input")?;
        Ok(input.write_all(format!("{order}\n").as_bytes())?)
    }

    pub fn kill(self) {
        drop(self.child);
    }

    pub fn wait_for_success(mut self) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match self.child.0.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => return Err(format!("a worker failed: {status}").into()),
                None if Instant::now() >= deadline => return Err("a worker did not exit".into()),
                None => thread::sleep(Duration::from_millis(1)),
            }
        }
    }
}
