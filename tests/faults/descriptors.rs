//! Descriptors belong to the whole process, so each test here runs in one of its own.

use crate::bad_clients::Target;
use crate::mock::{Listener, Peer, hello};
use crate::rig::*;
use crate::support::{DEADLINE, serve, take_payloads, wait_until};
use socket2::{Domain, Socket, Type};
use std::fs::File;
use std::process::Command;
use std::time::Instant;
use taskwire::{Context, IConnection, Outbound};

const IS_CHILD: &str = "TASKWIRE_TEST_CHILD";

/// Runs the calling test again, alone and with few descriptors.
pub fn in_own_process(test: fn()) {
    if std::env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let output = Command::new("sh")
        .args(["-c", r#"ulimit -n 64 && exec "$@""#, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

fn take_all_descriptors() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

#[test]
fn a_server_out_of_descriptors_does_not_spin_and_accepts_the_waiting_peer_later() {
    in_own_process(|| {
        let target = Target::new(quiet_link());
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let (hoard, started) = (take_all_descriptors(), Instant::now());
        socket.connect(&target.server.local_addr().into()).unwrap();
        let mut peer = Peer::on(socket.into());
        peer.say_hello(&hello());

        wait_until("accepting has failed again and again", || target.server.stats().accept_failures >= 4);
        assert!(ms(5) * (target.server.stats().accept_failures as u32 - 1) < started.elapsed(), "it spins");
        target.assert_logged("Too many open files");
        drop(hoard);
        peer.answer().unwrap();
    });
}

#[test]
fn a_client_out_of_descriptors_connects_once_there_are_some() {
    in_own_process(|| {
        let (context, server) = serve(server_config());
        let queue = server.register_queue(TASK).unwrap();
        assert_flows(&server.local_client(), &queue);
        next_loss(&queue);
        let hoard = take_all_descriptors();
        let client = context.connect_async_with(server.local_addr(), client_config(quiet_link())).unwrap();
        client.send(message("patient")).unwrap();
        assert_eq!(client.flush(ms(50)).unwrap_err().not_sent(), 1);
        drop(hoard);
        assert_eq!(take_payloads(&queue, 1), [b"patient"]);
    });
}

#[test]
fn closed_lost_and_dropped_handles_give_their_descriptors_and_threads_back() {
    in_own_process(|| {
        let in_use = || ["/proc/self/fd", "/proc/self/task"].map(|path| std::fs::read_dir(path).unwrap().count());
        let mute = Listener::new();
        let before = in_use();
        for round in 0..30 {
            let (context, server) = serve(server_config());
            let queue = server.register_queue(TASK).unwrap();
            let client = Context::new().unwrap().connect_async(server.local_addr()).unwrap();
            assert_flows(&client, &queue);
            let unanswered = context.connect_async(mute.address()).unwrap();
            unanswered.send(message("stuck")).unwrap();
            unanswered.close(ms(1)).unwrap_err();
            match round % 3 {
                0 => client.close(DEADLINE).unwrap(),
                1 => server.close(DEADLINE).unwrap(),
                _ => {}
            }
            drop((context, server, queue, client, unanswered));
            wait_until("all is given back", || in_use() == before);
        }
    });
}
