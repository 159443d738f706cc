//! A forked child shares its parent's sockets and pollers, and must not disturb them.

#![cfg(target_os = "linux")]

mod support;

use std::io::ErrorKind;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier};
use std::task::{self, Wake};
use std::time::Duration;
use support::{DEADLINE, loopback, serve, take_payloads, wait_until};
use taskwire::{AsyncClient, Context, IConnection, Outbound, RecvError, ServerConfig, TaskId, TaskMessage, TaskQueue};

const SOURCE: TaskId = TaskId(1);
const TASK: TaskId = TaskId(2);
const PROBE: TaskId = TaskId(3);
const MOMENT: Duration = Duration::from_millis(1);

/// They are one test, since another that ran beside them could hold a lock at the moment of a fork.
#[test]
fn a_forked_child_does_its_parent_no_harm() {
    a_child_that_drops_a_reactor_leaves_its_port_and_connections_alone();
    a_child_that_turns_a_reactor_takes_it_over();
    a_child_neither_writes_on_its_parents_connection_nor_waits_for_it();
}

/// Waits for a forked child that runs `act` on its copy of `handles`.
#[expect(unsafe_code, reason = "std forks only to run another program")]
fn in_child<T>(handles: T, act: impl FnOnce(T)) -> T {
    let mut status = -1;
    // SAFETY: no other thread holds a lock that the child needs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(DEADLINE.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(|| act(handles))).is_err().into())
            }
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    assert_eq!(status, 0, "the child has failed");
    handles
}

fn a_child_that_drops_a_reactor_leaves_its_port_and_connections_alone() {
    let (context, mut reactor) = Context::manual().unwrap();
    let server = context.bind(loopback()).unwrap();
    let queue = server.register_queue(TASK).unwrap();
    let connect = || context.connect_async(server.local_addr()).unwrap();
    let client = connect();
    wait_until("it is connected", || reactor.turn(Some(MOMENT)).is_ok() && client.stats().connections == 1);

    let mut reactor = in_child(reactor, drop);
    for client in [&client, &connect()] {
        client.try_send(TaskMessage::new(SOURCE, TASK, "after")).unwrap();
        wait_until("it has arrived", || reactor.turn(Some(MOMENT)).is_ok() && queue.try_recv().is_ok());
        assert_eq!(client.stats().resumes, 0);
    }
}

fn a_child_neither_writes_on_its_parents_connection_nor_waits_for_it() {
    let (context, server) = serve(ServerConfig::new());
    let (queue, client) = (server.register_queue(TASK).unwrap(), context.connect_async(server.local_addr()).unwrap());
    let mut channel = client.channel(SOURCE, TASK).unwrap();
    channel.send(b"before").unwrap();
    channel.flush(DEADLINE).unwrap();
    assert_eq!(take_payloads(&queue, 1), [b"before"]);
    let probe = server.register_queue(PROBE).unwrap();
    let hold = Hold::on(&probe, &client);

    let mut channel = in_child(channel, |mut channel| {
        channel.send(b"child").unwrap();
        assert_eq!(queue.recv_timeout(DEADLINE / 2).unwrap_err(), RecvError::WouldDeadlock);
    });
    hold.0.wait();
    channel.send(b"after").unwrap();
    assert_eq!(take_payloads(&queue, 1), [b"after"]);
    assert_eq!(client.stats().resumes, 0);
}

/// Keeps the I/O thread in a waker. Anywhere else, a timer could have it take a lock at the moment of the fork.
struct Hold(Barrier);

impl Hold {
    fn on(probe: &TaskQueue, client: &AsyncClient) -> Arc<Self> {
        let hold = Arc::new(Self(Barrier::new(2)));
        assert!(probe.poll_recv(&mut task::Context::from_waker(&hold.clone().into())).is_pending());
        client.try_send(TaskMessage::new(SOURCE, PROBE, "hold")).unwrap();
        hold.0.wait();
        wait_until("no thread holds a lock", other_threads_sleep);
        hold
    }
}

impl Wake for Hold {
    fn wake(self: Arc<Self>) {
        (0..2).for_each(|_| _ = self.0.wait());
    }
}

fn other_threads_sleep() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let states = threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("stat")).ok());
    states.filter(|state| !state.contains(") S ")).count() == 1
}

fn a_child_that_turns_a_reactor_takes_it_over() {
    let (context, reactor) = Context::manual().unwrap();
    let server = context.bind(loopback()).unwrap();
    let _peer = TcpStream::connect(server.local_addr()).unwrap();
    let _reactor = in_child(reactor, |mut reactor| {
        wait_until("it has accepted", || reactor.turn(Some(MOMENT)).is_ok() && server.stats().connections == 1);
    });
    let refusal = TcpStream::connect(server.local_addr()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
}
