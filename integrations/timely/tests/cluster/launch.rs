//! Addresses and child processes, for the tests and the benchmark.
#![allow(dead_code, reason = "each program uses its own part")]

use socket2::{Domain, Socket, Type};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

const ORDERS: &str = "TASKWIRE_TEST_CHILD";
/// Tells a child's answers from what timely and the test harness print.
const ANSWER: &str = "answer: ";
const DEADLINE: Duration = Duration::from_secs(60);

/// A free loopback port for a listener that takes only an address, as timely's does.
pub struct Reservation {
    pub address: SocketAddr,
    /// Bound but not listening. Linux then gives the port to nobody else, and lets a listener ask for it.
    _holder: Option<Socket>,
}

impl Reservation {
    pub fn several(count: usize) -> Vec<Self> {
        let reserve = |_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
            let address = socket.local_addr().unwrap().as_socket().unwrap();
            Self { address, _holder: cfg!(target_os = "linux").then_some(socket) }
        };
        (0..count).map(reserve).collect()
    }
}

pub fn addresses(ports: &[Reservation]) -> Vec<String> {
    ports.iter().map(|port| port.address.to_string()).collect()
}

pub fn cluster(process: usize, threads: usize, addresses: &[String]) -> timely::Config {
    let addresses = addresses.to_vec();
    let communication =
        timely::CommunicationConfig::Cluster { threads, process, addresses, report: false, zerocopy: false };
    timely::Config { communication, worker: timely::WorkerConfig::default() }
}

/// What a child is told when it starts.
pub struct Orders {
    pub role: String,
    pub process: usize,
    pub addresses: Vec<String>,
}

impl Orders {
    /// `None` in the parent.
    pub fn received() -> Option<Self> {
        let orders = env::var(ORDERS).ok()?;
        let mut words = orders.split(' ').map(String::from);
        Some(Self { role: words.next()?, process: words.next()?.parse().ok()?, addresses: words.collect() })
    }
}

/// In a child, waits for the parent's next line. `None` means that there will be no more.
pub fn next_command() -> Option<String> {
    std::io::stdin().lines().next()?.ok()
}

pub fn answer(text: impl std::fmt::Display) {
    println!("{ANSWER}{text}");
}

/// This program, started again. It is killed when dropped.
pub struct Child {
    process: process::Child,
    answers: mpsc::Receiver<String>,
    /// The other lines of its standard output.
    remarks: mpsc::Receiver<String>,
    errors: mpsc::Receiver<String>,
}

impl Child {
    /// In a test, the child runs that same test.
    pub fn spawn(role: &str, process: usize, addresses: &[String]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env(ORDERS, format!("{role} {process} {}", addresses.join(" "))).env("RUST_BACKTRACE", "0");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, mut error_output) = (process.stdout.take().unwrap(), process.stderr.take().unwrap());
        let ((to_answers, answers), (to_errors, errors)) = (mpsc::channel(), mpsc::channel());
        let (to_remarks, remarks) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                _ = match line.split_once(ANSWER) {
                    Some((_, text)) => to_answers.send(text.into()),
                    None => to_remarks.send(line),
                };
            }
        });
        thread::spawn(move || {
            let mut text = String::new();
            _ = error_output.read_to_string(&mut text);
            _ = to_errors.send(text);
        });
        Self { process, answers, remarks, errors }
    }

    pub fn command(&mut self, line: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        match self.answers.recv_timeout(DEADLINE) {
            Ok(answer) => answer,
            Err(error) => panic!("no answer ({error}): {:?}", self.errors.recv_timeout(Duration::from_secs(1))),
        }
    }

    pub fn remarks(&self) -> String {
        self.remarks.try_iter().collect::<Vec<_>>().join("\n")
    }

    /// Sends it a signal, such as `STOP`.
    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn end_commands(&mut self) {
        self.process.stdin = None;
    }

    /// Waits for its exit. The error is what it wrote to its standard error.
    #[track_caller]
    pub fn outcome(&mut self) -> Result<(), String> {
        let errors = self.errors.recv_timeout(DEADLINE).expect("the child does not exit");
        if self.process.wait().unwrap().success() { Ok(()) } else { Err(errors) }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
