//! A worker's process, as the supervisor sees it. Dropping it kills the process.

use crate::support::Result;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::{env, thread};

pub struct Process {
    child: Child,
    pub address: SocketAddr,
}

impl Process {
    /// Returns once the worker listens on `address`. Its later lines go to `lines`.
    pub fn start(index: usize, address: SocketAddr, folder: &Path, lines: Sender<String>) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["worker", &index.to_string(), &address.to_string()]).arg(folder);
        let mut process = Self { child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?, address };
        let mut output = BufReader::new(process.child.stdout.take().ok_or("the worker has no output")?).lines();
        process.address = output.next().ok_or(format!("worker {index} did not start"))??.parse()?;
        thread::spawn(move || output.map_while(|line| line.ok()).try_for_each(|line| lines.send(line)));
        Ok(process)
    }

    pub fn tell(&mut self, line: impl Display) -> Result {
        Ok(writeln!(self.child.stdin.as_ref().ok_or("the worker has no input")?, "{line}")?)
    }

    pub fn wait_for_success(mut self) -> Result {
        let status = self.child.wait()?;
        if status.success() { Ok(()) } else { Err(format!("a worker failed: {status}").into()) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // On Unix this is SIGKILL. Both calls fail only for a process that has ended.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
