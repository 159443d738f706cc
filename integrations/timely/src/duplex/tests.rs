//! What timely's send and receive threads expect of a stream, and no type says.

#[path = "../../../../tests/support/mod.rs"]
mod support;

use super::*;
use crate::rendezvous;
use crate::settings::Listener;
use crate::shape::Shape;
use std::sync::mpsc;
use std::time::Instant;
use support::proxy::{Direction, Faults, Proxy};
use support::{DEADLINE, MIB, payload, serve, wait_until};
use taskwire::{AsyncClient, ClientConfig, IConnection, ServerConfig};

/// More than the sender's buffer and the receiver's window together.
const FLOOD: usize = 24 * MIB;

/// The way from one end to the other.
struct Route {
    proxy: Proxy,
    client: AsyncClient,
}

impl Route {
    fn time_blocked(&self) -> Duration {
        self.client.stats().channels.iter().map(|channel| channel.blocked).sum()
    }
}

/// Two processes that have met, and the routes from the first and to it.
fn pair() -> (Duplex, Duplex, [Route; 2]) {
    let servers = [(); 2].map(|()| serve(ServerConfig::new()));
    let proxies = servers.each_ref().map(|(_, server)| Proxy::to(server.local_addr()));
    let meet = |process: usize| {
        let shape = Shape::new(process, 1, proxies.iter().map(|it| it.address().to_string()).collect()).unwrap();
        let (context, server) = servers[process].clone();
        let port = Arc::new(Port::open(Listener::Bound(context, server), &shape, ClientConfig::new()).unwrap());
        start(move || rendezvous::meet(&port, &shape, false).unwrap().remove(1 - process).unwrap())
    };
    let [near, far] = [0, 1].map(meet).map(|met| met());
    let [back, out] = proxies;
    let route = |from: &Duplex, proxy| Route { proxy, client: from.halves.port.client(from.halves.peer) };
    let routes = [route(&near, out), route(&far, back)];
    (near, far, routes)
}

#[track_caller]
fn pass(from: &mut Duplex, to: &mut Duplex) {
    from.write_all(b"word").unwrap();
    let mut to = to.try_clone().unwrap();
    assert_eq!(start(move || read_array(&mut to))(), *b"word");
}

fn read_array<const N: usize>(stream: &mut Duplex) -> [u8; N] {
    let mut bytes = [0; N];
    // Not `read_exact`, which would hide an `Interrupted`.
    assert_eq!(stream.read(&mut bytes).unwrap(), N);
    bytes
}

/// Runs `work` on a thread, and returns a way to wait for its result that cannot hang.
fn start<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl FnOnce() -> T {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || _ = sender.send(work()));
    move || result.recv_timeout(DEADLINE).expect("the thread hangs or has panicked")
}

fn wait_for_read(stream: &Duplex) {
    wait_until("a read has begun", || stream.halves.reader.try_lock().is_err());
}

#[test]
fn a_read_waits_through_a_broken_connection_without_an_error_or_a_zero() {
    let (mut near, mut far, [out, _back]) = pair();
    let watched = far.try_clone().unwrap();
    let reading = start(move || read_array(&mut far));
    wait_for_read(&watched);
    out.proxy.cut();
    wait_until("the link is back", || out.client.stats().resumes > 0);
    assert_eq!(near.write(b"").unwrap(), 0);
    near.write_all(b"after").unwrap();
    assert_eq!(reading(), *b"after");
}

#[test]
fn shutting_down_writes_ends_the_stream_after_its_data_and_leaves_the_other_direction_open() {
    let (mut near, mut far, _routes) = pair();
    near.write_all(b"last").unwrap();
    near.shutdown(Shutdown::Write).unwrap();
    assert_eq!(near.write(b"more").unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    pass(&mut far, &mut near);
    assert_eq!(start(move || io::read_to_string(far).unwrap())(), "last");
}

#[test]
fn clones_outlive_the_original_and_a_waiting_read_holds_up_no_write() {
    let (near, mut far, _routes) = pair();
    let (mut reader, mut writer) = (near.try_clone().unwrap(), near.try_clone().unwrap());
    drop(near);
    let reading = start(move || read_array(&mut reader));
    wait_for_read(&writer);
    let mut far = start(move || {
        pass(&mut writer, &mut far);
        far
    })();
    far.write_all(b"reply").unwrap();
    assert_eq!(reading(), *b"reply");
}

#[test]
fn a_flush_does_not_wait_for_an_acknowledgement() {
    let (mut near, mut far, [out, _back]) = pair();
    out.proxy.set_faults(Direction::ToClient, Faults { swallow: true, ..Faults::default() });
    near.write_all(b"now").unwrap();
    let _near = start(move || near.flush().map(|()| near).unwrap())();
    assert_eq!(start(move || read_array(&mut far))(), *b"now");
}

/// Timely's send thread parks after it has flushed, and a worker unparks it only once.
#[test]
fn a_write_that_waits_leaves_the_threads_wake_up_alone() {
    let (mut near, far, [out, _back]) = pair();
    let writing = start(move || {
        thread::current().unpark();
        near.write_all(&vec![0; FLOOD]).and_then(|()| near.flush()).unwrap();
        let before = Instant::now();
        thread::park_timeout(DEADLINE / 2);
        before.elapsed()
    });
    wait_until("the writer waits", || out.time_blocked() > Duration::from_millis(50));
    let reading = start(move || io::copy(&mut far.take(FLOOD as u64), &mut io::sink()).unwrap());
    assert!(writing() < DEADLINE / 2, "the wake-up was used up");
    assert_eq!(reading(), FLOOD as u64);
}

#[test]
fn a_huge_write_is_taken_in_parts_and_the_peer_holds_all_of_it_after_the_shutdown() {
    let (mut near, mut far, [out, _back]) = pair();
    let reading = start(move || {
        let mut received = Vec::new();
        far.read_to_end(&mut received).map(|_| received).unwrap()
    });
    let sent = payload(0, 0, FLOOD);
    let taken = near.write(&sent).unwrap();
    assert!((1..FLOOD).contains(&taken));
    near.write_all(&sent[taken..FLOOD - 1]).unwrap();
    out.proxy.set_faults(Direction::ToServer, Faults { delay: Duration::from_millis(100), ..Faults::default() });
    near.write_all(&sent[FLOOD - 1..]).unwrap();
    near.shutdown(Shutdown::Write).unwrap();
    // As if the process had exited.
    drop(out.proxy);
    assert!(reading() == sent);
}

#[test]
fn a_panic_beside_one_clone_fails_the_peers_read_while_the_other_clone_lives() {
    let (near, mut far, _routes) = pair();
    let doomed = near.try_clone().unwrap();
    let panicking = thread::spawn(move || {
        let _held = doomed;
        panic!("on purpose");
    });
    panicking.join().unwrap_err();
    let error = start(move || far.read(&mut [0]).unwrap_err())();
    assert_eq!(error.to_string(), "lost process 0: the client closed");
}

#[test]
fn two_processes_that_fail_at_once_do_not_wait_to_deliver_to_each_other() {
    let (near, far, routes) = pair();
    for (stream, route) in [&near, &far].into_iter().zip(&routes) {
        let mut stream = stream.try_clone().unwrap();
        thread::spawn(move || stream.write_all(&vec![0; FLOOD]));
        wait_until("the writer waits", || route.time_blocked() > Duration::ZERO);
    }
    let port = far.halves.port.clone();
    let leaving = start(move || port.abandon_within(Duration::MAX));
    start(move || near.halves.port.abandon_within(Duration::MAX))();
    leaving();
}
