//! Peers in processes of their own, which are stopped and killed at random moments.

use crate::support::{DEADLINE, loopback, next, payload, serve, wait_until};
use crate::{alone, client_config, descriptors, mapped, server_config};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};
use taskwire::{Batch, Context, Delivery, Error, IConnection, LostReason, RecvError, TaskId};

const ROLE: &str = "TASKWIRE_TEST_RING_CHILD";
const TASK: TaskId = TaskId(7);
const KILLS: u64 = 100;

/// Mostly short, and now and then longer than a ring.
fn message(sequence: u64) -> Vec<u8> {
    payload(1, sequence, [10, 3000, 100, 70_000, 0, 500, 20, 1_200_000][sequence as usize % 8] >> (sequence / 8 % 4))
}

fn check(batch: &Batch, count: &mut u64) {
    for arrived in batch {
        assert!(arrived == message(*count), "message {count} is wrong");
        *count += 1;
    }
}

/// This program again, running the present test with `role`.
struct Child(process::Child, Lines<BufReader<ChildStderr>>);

impl Child {
    fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(ROLE, role);
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines();
        Self(process, lines)
    }

    fn line(&mut self) -> String {
        self.1.next().unwrap().unwrap()
    }

    fn stop(&self) {
        kill_process(Pid::from_child(&self.0), Signal::STOP).unwrap();
    }

    /// Returns what else it has said.
    fn kill(mut self) -> Vec<String> {
        self.0.kill().unwrap();
        let lines = self.1.by_ref().map(Result::unwrap).collect();
        assert_eq!(self.0.wait().unwrap().signal(), Some(libc::SIGKILL), "it had ended by itself: {lines:?}");
        lines
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A third of them fall about the handshake, and the others once the session is busy.
fn work_until_a_random_moment(seed: u64, mut work_and_is_busy: impl FnMut() -> bool) {
    if !seed.is_multiple_of(3) {
        wait_until("the session is busy", &mut work_and_is_busy);
    }
    let until = Instant::now() + Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..3000));
    while Instant::now() < until {
        work_and_is_busy();
    }
}

#[test]
fn a_sender_that_is_stopped_or_killed_leaves_an_intact_prefix_and_nothing_else() {
    if let Ok(address) = env::var(ROLE) {
        let client = Context::new().unwrap().connect_async_with(&*address, client_config().name("child")).unwrap();
        let (mut channel, end) = (client.channel(TaskId(1), TASK).unwrap(), Instant::now() + DEADLINE);
        eprintln!("0");
        for sequence in (0..).take_while(|_| Instant::now() < end) {
            channel.send_timeout(&message(sequence), DEADLINE).unwrap();
            if sequence % 10 == 4 {
                channel.flush(DEADLINE).unwrap();
                eprintln!("{}", sequence + 1);
            }
        }
        return;
    }
    let _alone = alone();
    let (context, server) = serve(server_config());
    let (queue, other) = (server.register_queue(TASK).unwrap(), server.register_queue(TaskId(8)).unwrap());
    let bystander = context.connect_async_with(server.local_addr(), client_config()).unwrap();
    let mut aside = bystander.channel(TaskId(1), other.task()).unwrap();
    aside.send(b"first").unwrap();
    next(&other);
    let before = (mapped(), descriptors());
    for seed in 0..KILLS {
        let (mut child, mut count) = (Child::start(&server.local_addr().to_string()), 0);
        child.line();
        work_until_a_random_moment(seed, || {
            if let Ok(Delivery::Batch(batch)) = queue.try_recv() {
                check(&batch, &mut count);
            }
            count > 0 && server.stats().shared_memory_sessions == 2
        });
        if seed % 4 == 0 {
            child.stop();
            aside.send(b"meanwhile").unwrap();
            assert!(matches!(next(&other), Delivery::Batch(_)));
        }
        let confirmed = child.kill().iter().filter_map(|line| line.parse().ok()).max().unwrap_or(0);
        wait_until("nothing of it is left", || server.stats().connections == 1 && (mapped(), descriptors()) == before);
        server.evict("child");
        let end = loop {
            match queue.try_recv() {
                Ok(Delivery::Batch(batch)) => check(&batch, &mut count),
                other => break other,
            }
        };
        assert!(count >= confirmed, "seed {seed}: {confirmed} were confirmed, and {count} arrived");
        assert!(matches!((&end, count), (Ok(Delivery::Lost(_)), _) | (Err(RecvError::Empty), 0)), "{seed}: {end:?}");
    }
    assert_eq!(bystander.stats().resumes, 0);
}

#[test]
fn a_receiver_that_is_stopped_or_killed_has_had_an_intact_prefix_and_leaves_nothing() {
    if let Ok(address) = env::var(ROLE) {
        let server = Context::new().unwrap().bind_with(&*address, server_config()).unwrap();
        let (queue, mut count) = (server.register_queue(TASK).unwrap(), 0);
        eprintln!("{}", server.local_addr());
        while let Delivery::Batch(batch) = next(&queue) {
            check(&batch, &mut count);
        }
        return;
    }
    let _alone = alone();
    let context = Context::new().unwrap();
    let before = descriptors();
    let config = client_config().trust_refusals(true).redial(Duration::from_millis(1), Duration::from_millis(10));
    for seed in 0..KILLS {
        let mut child = Child::start(&loopback().to_string());
        let client = context.connect_async_with(&*child.line(), config.clone()).unwrap();
        let (mut channel, mut sent) = (client.channel(TaskId(1), TASK).unwrap(), 0);
        let mut offer = || sent += u64::from(channel.try_send(&message(sent)).is_ok());
        work_until_a_random_moment(seed, || (offer(), client.stats().shared_memory_sessions == 1).1);
        if seed % 4 == 0 {
            child.stop();
            (0..20).for_each(|_| offer());
        }
        assert_eq!(child.kill(), [""; 0]);
        wait_until("its rings are gone", || mapped() == 0 && client.stats().connections == 0);
        if client.stats().round_trip.is_some() {
            let end = client.wait_closed(DEADLINE);
            assert!(matches!(end, Err(Error::Lost(LostReason::ServerGone))), "seed {seed}: {end:?}");
        }
        client.abort();
        wait_until("its descriptors are closed", || descriptors() == before);
    }
}
