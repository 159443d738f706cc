//! A close whose last bytes are in the client's socket, but have not left its host.

use crate::client::send_numbered;
use crate::peer::*;
use crate::support::{DEADLINE, KIB, MIB, loopback, wait_until};
use socket2::SockRef;
use std::net::TcpListener;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use taskwire::{AsyncClient, ClientConfig, Context, IConnection, LinkConfig, Protocol};

const SILENCE: Duration = Duration::from_millis(200);
const COUNT: u64 = 500;
const LEN: usize = 200;

/// The client's socket has room for all the messages, and the server's for few.
fn client_ahead_of_its_server() -> (AsyncClient, Peer) {
    let listener = TcpListener::bind(loopback()).unwrap();
    listener.set_nonblocking(true).unwrap();
    SockRef::from(&listener).set_recv_buffer_size(4 * KIB).unwrap();
    let link = LinkConfig::new().heartbeat(SILENCE / 4).silence_timeout(SILENCE).socket_send_buffer(MIB);
    let config = ClientConfig::new().protocol(Protocol::JStorm).link(link);
    let client = Context::new().unwrap().connect_async_with(listener.local_addr().unwrap(), config).unwrap();
    let peer = Peer::accept(&listener);
    send_numbered(&client, 7, 0..COUNT, LEN);
    (client, peer)
}

#[test]
fn close_waits_beyond_the_silence_timeout_for_a_server_that_reads_late() {
    let (client, mut peer) = client_ahead_of_its_server();
    let (closed, outcome) = mpsc::channel();
    thread::spawn(move || closed.send(client.close(DEADLINE)));
    let early = outcome.recv_timeout(5 * SILENCE);
    assert!(early.is_err(), "close gave {early:?} before the server had read");

    // This would reset a socket that was closed, and its unsent rest with it.
    peer.send(&flow(0, 8));
    peer.expect_numbered(7, 0..COUNT, LEN);
    peer.rest();
    drop(peer);
    outcome.recv_timeout(DEADLINE).unwrap().unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_hang_up_does_not_vouch_for_bytes_that_are_still_on_the_host() {
    let (client, peer) = client_ahead_of_its_server();
    wait_until("all is written", || client.stats().queued_bytes == 0);
    let closing = thread::spawn({
        let client = client.clone();
        move || client.close(DEADLINE)
    });
    wait_until("the client is closing", || client.is_closed());
    peer.0.shutdown(std::net::Shutdown::Write).unwrap();
    let error = closing.join().unwrap().expect_err("most messages are still on this host");
    assert!((COUNT / 2..=COUNT).contains(&error.unconfirmed()), "{error}");
}

#[test]
fn close_fails_and_counts_what_has_not_left_the_host_when_its_timeout_passes() {
    // One timeout passes before the silence timeout, and one after it.
    for timeout in [SILENCE / 2, 5 * SILENCE] {
        let (client, _peer) = client_ahead_of_its_server();
        // The socket has taken everything, so nothing counts as not sent.
        wait_until("all is written", || client.stats().queued_bytes == 0);
        let error = client.close(timeout).expect_err("most messages are still on this host");
        assert_eq!(error.not_sent(), 0, "{error}");
        assert!((COUNT / 2..=COUNT).contains(&error.unconfirmed()), "{error}");
    }
}
