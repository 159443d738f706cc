//! A job on three processes. Each of these tests starts this program again, to run itself as the children.

use crate::job;
use crate::launch::{self, Child, Orders, Reservation};
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::wait_until;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use taskwire::{ClientConfig, LinkChange, LinkConfig, LinkEvent, LostReason, ServerConfig};
use taskwire_timely::Settings;
use timely::CommunicationConfig;
use timely::worker::Worker;

const PROCESSES: usize = 3;
const THREADS: usize = 2;
const WORKERS: usize = PROCESSES * THREADS;
const EPOCHS: u64 = 20;
/// Far above any test's deadline.
const HOUR: Duration = Duration::from_secs(3600);
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

fn settings_of(role: &str) -> Settings {
    let (silence, session) = match role {
        "patient" | "unsuspecting" => (HOUR, HOUR),
        "restless" => (SHORT_TIMEOUT / 2, HOUR),
        "impatient" => (SHORT_TIMEOUT, SHORT_TIMEOUT),
        _ => return Settings::new(),
    };
    let link = LinkConfig::new().silence_timeout(silence).session_timeout(session);
    let tell = |event: &LinkEvent| {
        if let (LinkChange::Down(_), Some(peer)) = (event.change(), event.peer()) {
            println!("down: {peer}");
        }
    };
    let client = ClientConfig::new().link(link.clone().on_event(tell)).trust_refusals(role != "unsuspecting");
    Settings::new().server(ServerConfig::new().link(link)).client(client)
}

/// In a child, runs an epoch for each command and returns true.
fn ran_as_child() -> bool {
    let Some(Orders { role, process, addresses }) = Orders::received() else { return false };
    let (together, is_over) = (Barrier::new(THREADS), AtomicBool::new(false));
    let logic = move |worker: &mut Worker| {
        let mut run_epoch = job::build(worker);
        loop {
            let command = together.wait().is_leader().then(launch::next_command);
            is_over.fetch_or(command == Some(None), SeqCst);
            together.wait();
            if is_over.load(SeqCst) {
                break;
            }
            assert_ne!(command.flatten().as_deref(), Some("panic"), "a worker fails");
            let tally = run_epoch(worker);
            launch::answer(format!("{} {tally:?}", worker.index()));
        }
    };
    let mut config = launch::cluster(process, THREADS, &addresses);
    if let CommunicationConfig::Cluster { report, .. } = &mut config.communication {
        *report = process == 0;
    }
    let guards = match role.as_str() {
        "tcp" => timely::execute(config, logic).unwrap(),
        role => taskwire_timely::execute_with(config, settings_of(role), logic).unwrap(),
    };
    guards.join().into_iter().for_each(Result::unwrap);
    true
}

struct Cluster {
    children: Vec<Child>,
    /// One in front of each process, if the links go through proxies.
    proxies: Vec<Proxy>,
    ports: Vec<Reservation>,
}

impl Cluster {
    fn start(role: &str, is_proxied: bool) -> Self {
        Self::with_roles([role; PROCESSES], is_proxied)
    }

    fn with_roles(roles: [&str; PROCESSES], is_proxied: bool) -> Self {
        let ports = Reservation::several(PROCESSES);
        let proxies: Vec<_> = ports.iter().filter(|_| is_proxied).map(|port| Proxy::to(port.address)).collect();
        let spawn = |process: usize| {
            let mut addresses = launch::addresses(&ports);
            for (peer, proxy) in proxies.iter().enumerate().filter(|&(peer, _)| peer != process) {
                addresses[peer] = proxy.address().to_string();
            }
            Child::spawn(roles[process], process, &addresses)
        };
        Self { children: (0..PROCESSES).map(spawn).collect(), proxies, ports }
    }

    fn begin_epoch(&mut self) {
        self.children.iter_mut().for_each(|child| child.command("go"));
    }

    /// Returns each worker's output.
    fn run_epoch(&mut self) -> Vec<String> {
        self.begin_epoch();
        let mut output: Vec<_> =
            self.children.iter().flat_map(|child| [(); THREADS].map(|()| child.answer())).collect();
        output.sort();
        output
    }

    fn finish(mut self) {
        self.children.iter_mut().for_each(Child::end_commands);
        self.children.iter_mut().for_each(|child| child.outcome().unwrap());
    }

    fn errors(&mut self) -> Vec<String> {
        self.children.iter_mut().map(|child| child.outcome().unwrap_err()).collect()
    }
}

fn expected(epoch: u64) -> Vec<String> {
    (0..WORKERS).map(|worker| format!("{worker} {:?}", job::expected(epoch, worker, WORKERS))).collect()
}

#[test]
fn the_output_is_the_same_as_on_timelys_own_tcp() {
    if ran_as_child() {
        return;
    }
    let [mut tcp, mut taskwire] = ["tcp", "taskwire"].map(|role| Cluster::start(role, false));
    for epoch in 0..=EPOCHS {
        let output = tcp.run_epoch();
        assert_eq!(taskwire.run_epoch(), output);
        assert_eq!(output, expected(epoch));
    }
    [tcp, taskwire].into_iter().for_each(Cluster::finish);
}

#[test]
fn the_output_is_the_same_while_links_are_cut_twenty_times() {
    if ran_as_child() {
        return;
    }
    let (mut cluster, mut dice) = (Cluster::start("taskwire", true), fastrand::Rng::with_seed(1));
    assert_eq!(cluster.run_epoch(), expected(0));
    for epoch in 1..=EPOCHS {
        let target = epoch as usize % PROCESSES;
        let proxy = &cluster.proxies[target];
        // An epoch sends a process over 250 kB of records. Those behind the cut are dropped, and it cannot end without.
        let cut_at = Some(proxy.bytes_read(Direction::ToServer) + dice.u64(20_000..150_000));
        proxy.set_faults(Direction::ToServer, Faults { cut_at, ..Faults::default() });
        let connections = proxy.connections_accepted();
        assert_eq!(cluster.run_epoch(), expected(epoch));
        assert!(cluster.proxies[target].connections_accepted() > connections, "no link was cut in epoch {epoch}");
    }
    cluster.finish();
}

#[test]
fn only_a_process_that_is_asked_to_reports_on_its_start() {
    if ran_as_child() {
        return;
    }
    let mut cluster = Cluster::start("taskwire", false);
    cluster.run_epoch();
    let [asked, other] = [0, 1].map(|process| cluster.children[process].remarks());
    assert!(asked.contains("process 2 has arrived") && asked.contains("all processes are ready"), "{asked}");
    assert!(!other.contains("process 1:"), "{other}");
    cluster.finish();
}

/// Checks that each of `errors` blames process 0 and no other.
#[track_caller]
fn assert_blamed(errors: &[String], reason: &str) {
    for error in errors {
        assert!(
            error.contains("timely communication error") && error.contains(&format!("lost process 0: {reason}")),
            "{error}"
        );
        assert_eq!(error.matches("lost process").count(), error.matches("lost process 0").count(), "{error}");
    }
}

fn errors_after_a_kill(roles: [&str; PROCESSES]) -> Vec<String> {
    let mut cluster = Cluster::with_roles(roles, false);
    cluster.run_epoch();
    let victim = cluster.children.remove(0);
    // The others are told first, as they will soon be gone.
    cluster.begin_epoch();
    drop(victim);
    cluster.errors()
}

#[test]
fn every_survivor_names_a_killed_process_without_a_timeout() {
    if !ran_as_child() {
        for role in ["taskwire", "patient"] {
            assert_blamed(&errors_after_a_kill([role; PROCESSES]), &LostReason::ServerGone.to_string());
        }
    }
}

#[test]
fn a_survivor_that_only_sees_another_leave_names_the_killed_process_too() {
    if !ran_as_child() {
        let errors = errors_after_a_kill(["patient", "patient", "unsuspecting"]);
        assert_blamed(&errors, &LostReason::ServerGone.to_string());
        assert!(errors[1].contains("says process 1"), "{}", errors[1]);
    }
}

#[test]
#[cfg(unix)]
fn a_job_outlives_a_suspension_that_is_longer_than_its_timeouts() {
    if ran_as_child() {
        return;
    }
    let mut cluster = Cluster::start("impatient", false);
    cluster.run_epoch();
    cluster.children.iter().for_each(|child| child.signal("STOP"));
    // The passing of time is the fault here.
    std::thread::sleep(3 * SHORT_TIMEOUT);
    cluster.children.iter().for_each(|child| child.signal("CONT"));
    assert_eq!(cluster.run_epoch(), expected(1));
    cluster.finish();
}

#[test]
#[cfg(unix)]
fn a_stopped_process_is_not_taken_for_a_dead_one_when_it_is_dialled_again() {
    if ran_as_child() {
        return;
    }
    let mut cluster = Cluster::with_roles(["patient", "restless", "restless"], false);
    cluster.run_epoch();
    cluster.children[0].signal("STOP");
    for child in &cluster.children[1..] {
        wait_until("its link has gone silent", || {
            child.remarks().contains(&format!("down: {}", cluster.ports[0].address))
        });
    }
    cluster.children[0].signal("CONT");
    assert_eq!(cluster.run_epoch(), expected(1));
    cluster.finish();
}

#[test]
fn a_workers_panic_fails_every_process_without_a_timeout() {
    if ran_as_child() {
        return;
    }
    let mut cluster = Cluster::start("taskwire", false);
    cluster.run_epoch();
    let mut origin = cluster.children.remove(0);
    // The others are told first, as they may soon be gone.
    cluster.begin_epoch();
    origin.command("panic");
    let errors = cluster.errors();
    assert_blamed(&errors, "");
    assert!(errors.iter().all(|error| !error.contains("expired")), "{errors:?}");
    let own = origin.outcome().unwrap_err();
    assert!(own.contains("a worker fails") && !own.contains("lost process"), "{own}");
}
