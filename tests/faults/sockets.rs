//! What the system makes of sockets: their settings, their scopes, and their copies in a child.

use crate::descriptors::in_own_process;
use crate::mock::{Listener, Peer};
use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, loopback, wait_until};
use socket2::{Domain, Socket, Type};
use std::io::{ErrorKind, Read};
use taskwire::{Context, Error, IConnection, LostReason, ServerConfig};

#[test]
fn the_statistics_have_the_buffers_and_the_backlog_that_are_in_effect() {
    let (send, recv) = (1024 * MIB, 64 * KIB);
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    probe.set_send_buffer_size(send).and_then(|()| probe.set_recv_buffer_size(recv)).unwrap();
    let in_effect = [probe.send_buffer_size(), probe.recv_buffer_size()].map(|size| Some(size.unwrap() as u64));
    let cap: u64 = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap().trim().parse().unwrap();

    let set = quiet_link().socket_send_buffer(send).socket_recv_buffer(recv);
    for (link, backlog, buffers) in [(set, 1 << 24, in_effect), (quiet_link(), 7, [None; 2])] {
        let rig = Rig::new(ServerConfig::new().link(link.clone()).backlog(backlog));
        let client = rig.client_with(client_config(link));
        assert_flows(&client, &rig.queue);
        for stats in [client.stats(), rig.server.stats()] {
            assert_eq!([stats.socket_send_buffer, stats.socket_recv_buffer], buffers);
        }
        assert_eq!((client.stats().backlog, rig.server.stats().backlog), (None, Some(cap.min(backlog.into()))));
    }
}

#[test]
fn a_scope_can_name_an_interface() {
    let context = Scoped::default();
    let error = context.bind(("::1%nowhere", 0)).unwrap_err();
    assert!(matches!(error, Error::Bind { .. }) && error.to_string().contains("nowhere"), "{error}");
    at_some_pace(ms(50), |timeout| {
        let config = client_config(quiet_link()).connect_timeout(timeout);
        match end_of(&context.connect_async_with("[::1%nowhere]:1", config).unwrap()) {
            LostReason::Unreachable(text) if text.contains("interface") => Ok(()),
            other => Err(other.to_string()),
        }
    });

    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        let server = context.bind("[::1%lo]:0").unwrap();
        let client = context.connect_async(("::1%lo", server.local_addr().port())).unwrap();
        assert_flows(&client, &server.register_queue(TASK).unwrap());
    }
}

/// A forked child that keeps its copy of every descriptor, until it is dropped.
struct Child(libc::pid_t);

#[expect(unsafe_code, reason = "std forks only to run another program")]
impl Child {
    fn fork() -> Self {
        // SAFETY: the child makes only calls that are safe after a fork.
        unsafe {
            let id = libc::fork();
            if id == 0 {
                libc::sleep(2 * DEADLINE.as_secs() as u32);
                libc::_exit(0);
            }
            assert!(id > 0, "cannot fork");
            Self(id)
        }
    }
}

#[expect(unsafe_code, reason = "std forks only to run another program")]
impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

#[test]
fn a_forked_child_keeps_neither_the_port_nor_a_connection_open() {
    in_own_process(|| {
        let context = Scoped::default();
        let server = context.bind_with(loopback(), server_config()).unwrap();
        let (mut greeting, listener) = (Peer::connect(server.local_addr()), Listener::new());
        let client = listener.client(client_config(quiet_link()));
        let mut dialled = listener.accept();
        wait_until("the server has accepted", || server.stats().connections == 1);
        let _child = Child::fork();

        server.close(DEADLINE).unwrap();
        context.bind(server.local_addr()).unwrap();
        greeting.expect_hang_up();
        client.abort();
        dialled.expect_hang_up();
    });
}

#[test]
fn a_forked_child_does_not_make_unread_input_look_read() {
    in_own_process(|| {
        let (context, mut reactor) = Context::manual().unwrap();
        let server = context.bind_with(loopback(), server_config()).unwrap();
        let mut peer = Peer::connect(server.local_addr());
        wait_until("the server has accepted", || reactor.turn(Some(ms(1))).is_ok() && server.stats().connections == 1);
        peer.write(b"never read");
        let _child = Child::fork();
        drop(reactor);
        assert_eq!(peer.stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}
