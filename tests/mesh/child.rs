//! A worker in a process of its own. A test starts this program again, to run itself as the child.

use crate::kit::*;
use crate::support::{DEADLINE, wait_until};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{self, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{env, thread};

const ROLE: &str = "TASKWIRE_TEST_MESH_CHILD";

/// Killed when dropped.
pub struct Child {
    process: process::Child,
    answers: Receiver<String>,
    pub entry: (String, SocketAddr),
}

impl Child {
    pub fn start(name: &str, address: SocketAddr) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
        command.env(ROLE, format!("{name} {address}"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, answers)) = (BufReader::new(process.stderr.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut child = Self { process, answers, entry: (name.into(), address) };
        child.entry.1 = child.answers.recv_timeout(DEADLINE).unwrap().parse().unwrap();
        child
    }

    /// Has the child carry out `order`, and waits for that.
    #[track_caller]
    pub fn run(&mut self, order: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{order}").unwrap();
        let answer = self.answers.recv_timeout(DEADLINE).unwrap();
        assert!(answer == "done", "{order}: {answer}{}", self.answers.iter().collect::<Vec<_>>().join("\n"));
    }

    #[track_caller]
    pub fn update(&mut self, epoch: u64, table: &Table) {
        let entries: String = table.iter().map(|(name, address)| format!(" {name}={address}")).collect();
        self.run(&format!("update {epoch}{entries}"));
    }

    #[track_caller]
    pub fn exit(mut self) {
        drop(self.process.stdin.take());
        wait_until("the child exits", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }

    #[allow(unsafe_code)]
    pub fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointer. The child has not been waited for, so its id is still its own.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// In a child, this carries out orders until its input ends, and then exits.
pub fn play_child_if_asked() {
    let Ok(role) = env::var(ROLE) else { return };
    let (name, address) = role.split_once(' ').unwrap();
    let (worker, mut channels) = (Worker::at(name, address.parse().unwrap(), config()), BTreeMap::new());
    eprintln!("{}", worker.server().local_addr());
    for line in io::stdin().lines() {
        let (line, number) = (line.unwrap(), |word: &str| word.parse::<u64>().unwrap());
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["update", epoch, ref entries @ ..] => {
                worker.update(number(epoch), entries.iter().map(|entry| entry.split_once('=').unwrap())).unwrap();
            }
            ["settle"] => worker.settle(),
            ["send", to, first, end] => {
                let channel = channels.entry(to.to_owned()).or_insert_with(|| worker.channel_to(to));
                send(channel, number(first)..number(end));
            }
            ["finish", to] => channels.remove(to).unwrap().finish().unwrap(),
            ["expect", first, end] => worker.expect_messages(number(first)..number(end)),
            ["close"] => worker.close(DEADLINE).unwrap(),
            _ => panic!("unknown order {line:?}"),
        }
        eprintln!("done");
    }
    process::exit(0);
}
