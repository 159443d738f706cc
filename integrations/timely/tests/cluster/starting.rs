//! How a job starts and ends, or fails to. Threads stand in for the processes here.

use crate::job;
use crate::launch::{self, Reservation, cluster};
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{serve, wait_until};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use taskwire::{ClientConfig, IConnection, LinkConfig, LostReason, Server, ServerConfig};
use taskwire_timely::{Error, Settings, execute, execute_with};
use timely::communication::Hooks;
use timely::worker::Worker;
use timely::{CommunicationConfig, Config};

const BRIEF: Duration = Duration::from_millis(200);

struct Process(JoinHandle<Result<(), Error>>);

impl Process {
    fn start(config: Config, settings: Settings) -> Self {
        Self::running(config, settings, job::checked)
    }

    fn running(config: Config, settings: Settings, logic: impl Fn(&mut Worker) + Send + Sync + 'static) -> Self {
        Self(thread::spawn(|| {
            execute_with(config, settings, logic).map(|guards| guards.join().into_iter().for_each(Result::unwrap))
        }))
    }

    #[track_caller]
    fn outcome(self) -> Result<(), Error> {
        wait_until("the process ends", || self.0.is_finished());
        self.0.join().unwrap()
    }

    /// The peer that it blames, and why.
    #[track_caller]
    fn loss(self) -> (usize, LostReason) {
        match self.outcome() {
            Err(Error::Peer { process, cause: taskwire::Error::Lost(reason), .. }) => (process, reason),
            other => panic!("expected a lost peer, got {other:?}"),
        }
    }
}

/// Servers on free ports, their addresses, and the settings that use them.
fn bound<const N: usize>() -> ([Server; N], [String; N], [Settings; N]) {
    let all = [(); N].map(|()| serve(ServerConfig::new()));
    let servers = all.each_ref().map(|(_, server)| server.clone());
    let addresses = servers.each_ref().map(|server| server.local_addr().to_string());
    (servers, addresses, all.map(|(context, server)| Settings::new().bound(context, server)))
}

/// Puts a proxy in place of `address`.
fn intercept(address: &mut String) -> (Proxy, SocketAddr) {
    let target = address.parse().unwrap();
    let proxy = Proxy::to(target);
    *address = proxy.address().to_string();
    (proxy, target)
}

#[test]
fn configurations_of_one_process_run_as_in_timely() {
    let binary = Config { communication: CommunicationConfig::ProcessBinary(2), ..Config::thread() };
    let alone = cluster(0, 2, &["127.0.0.1:0".into()]);
    for (config, workers) in [(Config::thread(), 1), (Config::process(3), 3), (binary, 2), (alone, 2)] {
        assert_eq!(execute(config, job::checked).unwrap().join(), vec![Ok(()); workers]);
    }
}

#[test]
#[cfg(feature = "getopts")]
fn arguments_are_timelys() {
    let run =
        |args: &str| taskwire_timely::execute_from_args(args.split(' ').map(String::from), |worker| worker.peers());
    assert_eq!(run("job -w 2").unwrap().join(), [Ok(2), Ok(2)]);
    assert!(matches!(run("job -w many").err(), Some(Error::Config(_))));
}

#[test]
fn a_configuration_that_makes_no_sense_is_refused() {
    let (_servers, taken, _) = bound::<1>();
    let refusal = |config| String::from(execute(config, |_| ()).err().unwrap());
    assert!(refusal(cluster(1, 1, &taken)).contains("no process 1 among 1"));
    assert!(refusal(cluster(0, 0, &taken)).contains("at least one thread"));
    assert!(refusal(cluster(0, 1, &taken)).contains("cannot listen on"));
    assert!(refusal(cluster(0, 1, &["127.0.0.1:0".into(), "no port".into()])).contains("invalid address `no port`"));
}

#[test]
fn an_error_reads_the_same_when_it_is_unwrapped() {
    let error = execute(cluster(0, 0, &["127.0.0.1:0".into()]), |_| ()).err().unwrap();
    assert_eq!(format!("{error:?}"), "invalid configuration: a process needs at least one thread");
}

#[test]
fn zerocopy_and_the_hooks_reach_timely() {
    let buffers = [false, true].map(|is_zerocopy| {
        let (_, addresses, [first, second]) = bound();
        let (threads, buffers) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
        let (logged, counted, mut hooks) = (threads.clone(), buffers.clone(), Hooks::default());
        hooks.log_fn = Arc::new(move |setup| {
            logged.lock().unwrap().push((setup.remote, setup.sender));
            None
        });
        hooks.refill.logic = Arc::new(move |size| {
            *counted.lock().unwrap() += 1;
            Box::new(vec![0; size])
        });
        let mut config = cluster(0, 2, &addresses);
        let CommunicationConfig::Cluster { zerocopy, .. } = &mut config.communication else { unreachable!() };
        *zerocopy = is_zerocopy;
        let processes = [Process::start(config, first.hooks(hooks)), Process::start(cluster(1, 2, &addresses), second)];
        processes.into_iter().for_each(|process| process.outcome().unwrap());
        threads.lock().unwrap().sort();
        assert_eq!(*threads.lock().unwrap(), [(Some(1), false), (Some(1), true)]);
        *buffers.lock().unwrap()
    });
    assert!(0 < buffers[0] && buffers[0] < buffers[1], "only zerocopy serialises within a process: {buffers:?}");
}

#[test]
fn processes_start_in_any_order() {
    for (early, late) in [(0, 1), (1, 0)] {
        let ports = Reservation::several(2);
        let mut addresses = launch::addresses(&ports);
        let (proxy, _) = intercept(&mut addresses[late]);
        let first = Process::start(cluster(early, 1, &addresses), Settings::new());
        wait_until("the first has dialled in vain", || proxy.connections_accepted() > 1);
        Process::start(cluster(late, 1, &launch::addresses(&ports)), Settings::new()).outcome().unwrap();
        first.outcome().unwrap();
    }
}

#[test]
fn a_process_that_finds_the_last_job_running_waits_for_the_next() {
    let ([_, old, _, _], all, [old_first, old_second, first, second]) = bound();
    let (last_job, gate) = gated_job(&all[..2], [old_first, old_second]);
    let mut addresses = all[2..].to_vec();
    let (proxy, next) = intercept(&mut addresses[1]);
    proxy.set_target(Some(old.local_addr()));
    let early = Process::start(cluster(0, 1, &addresses), first);
    wait_until("it has been turned away", || proxy.connections_accepted() > 1);
    gate.wait();
    last_job.into_iter().for_each(|process| process.outcome().unwrap());
    proxy.set_target(Some(next));
    let late = Process::start(cluster(1, 1, &addresses), second);
    [early, late].into_iter().for_each(|process| process.outcome().unwrap());
}

#[test]
fn both_sides_name_a_disagreement_on_threads_or_processes() {
    for (threads, processes, difference) in [(2, 2, "threads: 2"), (1, 3, "of 3")] {
        let (_servers, addresses, [first, second, _]) = bound();
        let odd = Process::start(cluster(1, threads, &addresses[..processes]), second);
        for (process, peer) in [(Process::start(cluster(0, 1, &addresses[..2]), first), 1), (odd, 0)] {
            let loss = process.loss();
            let is_named = |text: &str| text.contains(difference);
            assert!(matches!(&loss, (it, LostReason::WrongPeer(text)) if *it == peer && is_named(text)), "{loss:?}");
        }
    }
}

#[test]
fn addresses_in_another_order_start_no_worker() {
    let (_, [a, b, c], settings) = bound();
    let lists = [[a.clone(), c.clone(), b.clone()], [a.clone(), b.clone(), c.clone()], [a, b, c]];
    let start = |(process, settings)| Process::running(cluster(process, 1, &lists[process]), settings, |_| panic!());
    let processes: Vec<_> = settings.into_iter().enumerate().map(start).collect();
    let losses: Vec<_> = processes.into_iter().map(Process::loss).collect();
    assert!(matches!(losses[..], [(_, LostReason::WrongPeer(_)), (0, _), (0, _)]), "{losses:?}");
}

#[test]
fn two_processes_with_one_index_are_named() {
    let ([own, listed, _, _], addresses, [first, second, _, twin]) = bound();
    let [first, second] = [(0, first), (1, second)].map(|(at, it)| Process::start(cluster(at, 1, &addresses[..3]), it));
    wait_until("they are connected", || [&own, &listed].iter().all(|server| server.stats().sessions == 1));
    let twin = Process::start(cluster(1, 1, &addresses[..3]), twin);
    let error = first.outcome().unwrap_err();
    assert!(matches!(error, Error::DuplicateProcess(1)), "{error}");
    assert_eq!([second, twin].map(Process::loss), [(); 2].map(|()| (0, LostReason::ServerClosed)));
}

#[test]
fn a_process_of_another_job_is_refused_on_both_sides() {
    let ports = Reservation::several(2);
    let processes = [(0, "one"), (1, "another")].map(|(process, job)| {
        let link = LinkConfig::new().job(job);
        let settings =
            Settings::new().server(ServerConfig::new().link(link.clone())).client(ClientConfig::new().link(link));
        Process::start(cluster(process, 1, &launch::addresses(&ports)), settings)
    });
    assert!(matches!(processes.map(Process::loss), [(1, LostReason::WrongPeer(_)), (0, LostReason::WrongPeer(_))]));
}

#[test]
fn a_peer_that_never_comes_is_named() {
    let nobody = Proxy::without_target();
    let config = cluster(0, 1, &["127.0.0.1:0".into(), nobody.address().to_string()]);
    let process = Process::start(config, Settings::new().client(ClientConfig::new().connect_timeout(BRIEF)));
    assert!(matches!(process.loss(), (1, LostReason::Unreachable(_))));
}

/// Two processes that have connected, and begin their work when the caller waits at the gate.
fn gated_job(addresses: &[String], [first, second]: [Settings; 2]) -> ([Process; 2], Arc<Barrier>) {
    let gate = Arc::new(Barrier::new(3));
    let processes = [(0, first), (1, second)].map(|(process, settings)| {
        let gate = gate.clone();
        Process::running(cluster(process, 1, addresses), settings, move |worker| {
            (0..2).for_each(|_| _ = gate.wait());
            job::checked(worker);
        })
    });
    gate.wait();
    (processes, gate)
}

#[test]
fn a_stray_process_fails_and_does_not_take_the_place_of_one_whose_link_is_cut() {
    let ([server, _, _], direct, [first, second, stray]) = bound();
    let mut addresses = direct.clone();
    let ((proxy, target), (entrance, _)) = (intercept(&mut addresses[0]), intercept(&mut direct[0].clone()));
    let (processes, gate) = gated_job(&addresses[..2], [first, second]);
    proxy.set_target(None);
    proxy.cut();
    wait_until("the cut is noticed", || server.stats().connections == 0);
    let stray = Process::start(cluster(1, 1, &[entrance.address().to_string(), direct[1].clone()]), stray);
    wait_until("the stray has been turned away", || entrance.connections_accepted() > 1);
    proxy.set_target(Some(target));
    let error = stray.outcome().unwrap_err();
    assert!(matches!(error, Error::DuplicateProcess(1)), "{error}");
    gate.wait();
    processes.into_iter().for_each(|process| process.outcome().unwrap());
}

#[test]
fn a_peer_that_misses_its_last_acknowledgement_still_ends_well() {
    let ([_, server], mut addresses, [first, second]) = bound();
    let ((proxy, target), gate) = (intercept(&mut addresses[1]), Arc::new(Barrier::new(3)));
    let processes = [(0, first), (1, second)].map(|(process, settings)| {
        let gate = gate.clone();
        Process::running(cluster(process, 1, &addresses), settings, move |_| (0..2).for_each(|_| _ = gate.wait()))
    });
    gate.wait();
    proxy.set_faults(Direction::ToClient, Faults { swallow: true, ..Faults::default() });
    gate.wait();
    wait_until("the second process has read to the end", || server.stats().tasks.is_empty());
    proxy.set_target(None);
    proxy.cut();
    proxy.set_faults(Direction::ToClient, Faults::default());
    proxy.set_target(Some(target));
    processes.into_iter().for_each(|process| process.outcome().unwrap());
    assert!(server.is_closed() && server.stats().resumes > 0);
}

#[test]
fn a_process_that_gives_up_on_a_peer_has_the_others_name_that_peer() {
    let nobody = Proxy::without_target();
    let (_, [first, second], [hasty, patient]) = bound();
    let addresses = [first, second, nobody.address().to_string()];
    // The timeout also holds for the dial to the patient one, so that has to answer in time.
    let patient = Process::start(cluster(1, 1, &addresses), patient);
    wait_until("the patient one has started", || nobody.connections_accepted() > 0);
    let client = ClientConfig::new().connect_timeout(10 * BRIEF);
    let hasty = Process::start(cluster(0, 1, &addresses), hasty.client(client));
    assert!(matches!(hasty.loss(), (2, LostReason::Unreachable(_))));
    let (blamed, reason) = patient.loss();
    assert!(blamed == 2 && reason.to_string().ends_with("says process 0"), "{blamed}: {reason}");
}

#[test]
fn the_port_is_free_when_the_job_is_over_although_its_guards_live() {
    let ports = Reservation::several(2);
    let run = || {
        let start = |process| {
            let config = cluster(process, 1, &launch::addresses(&ports));
            thread::spawn(|| execute(config, job::checked).unwrap())
        };
        [0, 1].map(start).map(|process| process.join().unwrap())
    };
    let first = run();
    wait_until("the ports are free", || ports.iter().all(|port| TcpListener::bind(port.address).is_ok()));
    for guards in run().into_iter().chain(first) {
        assert_eq!(guards.join(), [Ok(())]);
    }
}

#[test]
fn a_server_that_is_handed_over_is_closed_however_the_job_ends() {
    let own = || "unused".to_owned();
    let undiallable = cluster(0, 1, &[own(), "127.0.0.1:0".into()]);
    let failing = [cluster(1, 1, &[own()]), cluster(0, 1, &[own(), String::new()]), undiallable];
    let cases = failing.map(|config| (config, false)).into_iter();
    for (config, runs) in cases.chain([(Config::thread(), true), (cluster(0, 1, &[own()]), true)]) {
        let ([server], _, [settings]) = bound();
        let watched = server.clone();
        let outcome = execute_with(config, settings, move |_| watched.is_closed()).map(|guards| guards.join());
        assert_eq!(outcome.ok(), runs.then(|| vec![Ok(false)]));
        assert!(server.is_closed());
    }
}

#[test]
fn a_peer_that_vanishes_after_this_process_has_sent_its_last_fails_it() {
    let ([_, server], mut addresses, [first, second]) = bound();
    let ((proxy, _), gate) = (intercept(&mut addresses[1]), Arc::new(Barrier::new(2)));
    // Only the client can notice: the session from the peer keeps its connection.
    let client = ClientConfig::new().link(LinkConfig::new().session_timeout(BRIEF));
    let early = Process::running(cluster(0, 1, &addresses), first.client(client), |_| ());
    let held = gate.clone();
    let late = Process::running(cluster(1, 1, &addresses), second, move |_| (0..2).for_each(|_| _ = held.wait()));
    gate.wait();
    wait_until("the first has finished its stream", || server.stats().channels.is_empty());
    proxy.set_target(None);
    proxy.cut();
    wait_until("the first fails", || early.0.is_finished());
    assert!(early.0.join().is_err());
    gate.wait();
    _ = late.0.join();
}
