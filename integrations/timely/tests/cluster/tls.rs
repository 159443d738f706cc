//! A job over mutual TLS. Threads stand in for the processes, so that they can share an authority.

use crate::job::{self, Tally};
use crate::launch::cluster;
use crate::pki::{Authority, SERVER_NAME};
use crate::support::proxy::{Direction, Faults, Proxy};
use crate::support::{serve, wait_until};
use std::sync::{Arc, Barrier};
use std::thread;
use taskwire::tls::ClientTls;
use taskwire::{ClientConfig, ServerConfig};
use taskwire_timely::{Settings, execute_with};
use timely::worker::Worker;

const PROCESSES: usize = 3;
const EPOCHS: u64 = 10;

/// Runs the job with one worker in each process, and a proxy in front of each. Returns each worker's output by epoch.
fn run(configs: impl Fn() -> (ServerConfig, ClientConfig), is_cut: bool) -> Vec<Vec<Tally>> {
    let ends = [(); PROCESSES].map(|()| configs()).map(|(server, client)| (serve(server), client));
    let proxies = Arc::new(ends.each_ref().map(|((_, server), _)| Proxy::to(server.local_addr())));
    let addresses = proxies.each_ref().map(|proxy| proxy.address().to_string());
    let (together, mut processes) = (Arc::new(Barrier::new(PROCESSES)), Vec::new());
    for (process, ((context, server), client)) in ends.into_iter().enumerate() {
        let (config, settings) =
            (cluster(process, 1, &addresses), Settings::new().bound(context, server).client(client));
        let (together, to_cut) = (together.clone(), (is_cut && process == 0).then(|| proxies.clone()));
        let logic = move |worker: &mut Worker| run_epochs(worker, &together, to_cut.as_deref());
        processes.push(thread::spawn(|| execute_with(config, settings, logic).unwrap().join()));
    }
    wait_until("the job ends", || processes.iter().all(|process| process.is_finished()));
    processes.into_iter().flat_map(|process| process.join().unwrap()).map(Result::unwrap).collect()
}

/// Each epoch cuts a link through the next of `to_cut`.
fn run_epochs(worker: &mut Worker, together: &Barrier, to_cut: Option<&[Proxy; PROCESSES]>) -> Vec<Tally> {
    let mut run_epoch = job::build(worker);
    let one = |epoch| {
        // A tally would otherwise count the records of a worker that is an epoch ahead.
        together.wait();
        let Some(proxy) = to_cut.map(|proxies| &proxies[epoch as usize % PROCESSES]) else { return run_epoch(worker) };
        // An epoch sends a process over 250 kB, and most of that has to wait for this worker.
        let cut_at = Some(proxy.bytes_read(Direction::ToServer) + 20_000 + 5_000 * epoch);
        let connections = proxy.connections_accepted();
        proxy.set_faults(Direction::ToServer, Faults { cut_at, ..Faults::default() });
        let tally = run_epoch(worker);
        assert!(proxy.connections_accepted() > connections, "no link was cut in epoch {epoch}");
        tally
    };
    (0..EPOCHS).map(one).collect()
}

fn mutual_tls() -> impl Fn() -> (ServerConfig, ClientConfig) {
    let authority = Authority::new("job", &rustls::version::TLS13);
    move || {
        let client = ClientTls::from(authority.client()).server_name(SERVER_NAME);
        (ServerConfig::new().tls(authority.server()), ClientConfig::new().tls(client))
    }
}

fn expected() -> Vec<Vec<Tally>> {
    (0..PROCESSES).map(|worker| (0..EPOCHS).map(|epoch| job::expected(epoch, worker, PROCESSES)).collect()).collect()
}

#[test]
fn the_output_is_the_same_as_without_tls() {
    let plain = run(|| (ServerConfig::new(), ClientConfig::new()), false);
    assert_eq!(run(mutual_tls(), false), plain);
    assert_eq!(plain, expected());
}

#[test]
fn the_output_is_the_same_while_a_link_is_cut_in_every_epoch() {
    assert_eq!(run(mutual_tls(), true), expected());
}
