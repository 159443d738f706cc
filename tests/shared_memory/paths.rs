//! Which path a session takes.

use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, KIB, at_some_pace, serve, take_payloads, wait_until};
use crate::{alone, client_config, descriptors, link, mapped, server_config};
use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use taskwire::{
    AsyncClient, ClientConfig, Context, ContextConfig, IConnection, LinkChange, LinkConfig, LostReason, Reactor,
    Server, ServerConfig, TaskId,
};

const TASK: TaskId = TaskId(7);
/// What each end of one connection maps.
const RINGS: usize = 1096 * KIB;

/// Sends more than a ring holds on a new session, and says whether that was in shared memory.
#[track_caller]
fn is_shared(context: &Context, server: &Server, address: SocketAddr, config: ClientConfig) -> bool {
    let (changes, seen) = mpsc::channel();
    let config = config.map_link(|link| link.on_event(move |event| _ = changes.send(event.change().clone())));
    let (queue, client) = (server.register_queue(TASK).unwrap(), context.connect_async_with(address, config).unwrap());
    let (mut channel, payload) = (client.channel(TaskId(1), TASK).unwrap(), crate::support::payload(1, 0, 1500 * KIB));
    channel.send_timeout(&payload, DEADLINE).unwrap();
    assert!(take_payloads(&queue, 1) == [payload]);
    let (near, far) = (client.stats().shared_memory_sessions, server.stats());
    assert_eq!((far.shared_memory_sessions, far.peers[0].shared_memory), (near, near == 1));
    channel.finish().unwrap();
    client.close(DEADLINE).unwrap();
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [LinkChange::Up, LinkChange::Closed]);
    wait_until("the connection is gone", || server.stats().connections == 0);
    near == 1
}

#[test]
fn a_session_is_in_shared_memory_unless_either_end_says_no() {
    let _alone = alone();
    for (near, far) in [(true, true), (true, false), (false, true)] {
        let (context, server) = serve(ServerConfig::new().link(link().shared_memory(far)));
        let config = ClientConfig::new().link(link().shared_memory(near));
        assert_eq!(is_shared(&context, &server, server.local_addr(), config), near && far);
    }
}

#[test]
fn it_is_the_default_but_for_the_second_run_of_these_suites() {
    let _alone = alone();
    let (context, server) = serve(ServerConfig::new().link(LinkConfig::new()));
    let is_first_run = std::env::var_os("TASKWIRE_TEST_TCP").is_none();
    assert_eq!(is_shared(&context, &server, server.local_addr(), ClientConfig::new()), is_first_run);
}

#[test]
fn a_session_through_a_proxy_stays_on_tcp() {
    let _alone = alone();
    let (context, server) = serve(server_config());
    let proxy = Proxy::to(server.local_addr());
    assert!(!is_shared(&context, &server, proxy.address(), client_config()));
}

#[test]
fn it_works_with_several_io_threads_and_with_busy_polling() {
    let _alone = alone();
    for config in [ContextConfig::new().io_threads(3), ContextConfig::new().busy_poll(Duration::from_micros(200))] {
        let (near, far) = (Context::new_with(config.clone()).unwrap(), Context::new_with(config).unwrap());
        let server = far.bind_with(crate::support::loopback(), server_config()).unwrap();
        assert!(is_shared(&near, &server, server.local_addr(), client_config()));
    }
}

/// A client and a server that run only when they are turned.
struct Turned {
    client: AsyncClient,
    server: Server,
    near: Reactor,
    far: Reactor,
}

impl Turned {
    fn new(link: LinkConfig) -> Self {
        let [(dialling, near), (serving, far)] = [(); 2].map(|()| Context::manual().unwrap());
        let server = serving.bind_with(crate::support::loopback(), ServerConfig::new().link(link.clone())).unwrap();
        let config = ClientConfig::new().link(link).trust_refusals(true);
        let client = dialling.connect_async_with(server.local_addr(), config).unwrap();
        Self { client, server, near, far }
    }

    /// Has the client say hello, and the server make its call, which the client has yet to answer.
    fn begin_move(&mut self) {
        wait_until("the client has dialled", || {
            turn(&mut self.near);
            turn(&mut self.far);
            self.server.stats().connections == 1
        });
    }

    fn run_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        wait_until(what, || {
            turn(&mut self.near);
            turn(&mut self.far);
            is_done(self)
        });
    }
}

/// Until it has nothing to do.
fn turn(reactor: &mut Reactor) {
    assert!((0..1000).any(|_| !reactor.turn(Some(Duration::ZERO)).unwrap()));
}

#[test]
fn a_move_that_takes_the_server_too_long_is_not_tried_in_the_next_dial() {
    let _alone = alone();
    at_some_pace(Duration::from_millis(200), |timeout| {
        let mut pair = Turned::new(link().handshake_timeout(timeout));
        pair.begin_move();
        let called = Instant::now();
        wait_until("the client is in its second dial", || {
            turn(&mut pair.near);
            called.elapsed() > timeout * 3 / 2
        });
        pair.run_until("there is a session", |pair| pair.client.stats().sessions == 1);
        (pair.client.stats().shared_memory_sessions == 0).then_some(()).ok_or("it has moved".into())
    });
}

#[test]
fn a_server_that_closes_in_the_middle_of_a_resumes_move_says_so() {
    let _alone = alone();
    at_some_pace(Duration::from_millis(200), |timeout| {
        let mut pair = Turned::new(link().silence_timeout(timeout));
        pair.run_until("there is a session", |pair| pair.client.stats().sessions == 1);
        wait_until("the server gives the connection up", || {
            turn(&mut pair.far);
            pair.server.stats().connections == 0
        });
        pair.begin_move();
        assert!(pair.server.close_async().now_or_never().is_none());
        turn(&mut pair.far);
        pair.run_until("the client has heard", |pair| pair.client.is_closed());
        let reason = pair.client.lost_reason();
        (reason == Some(LostReason::ServerClosed)).then_some(()).ok_or(format!("{reason:?}"))
    });
}

fn with_limit<T>(resource: Resource, limit: usize, act: impl FnOnce() -> T) -> T {
    struct Restore(Resource, Rlimit);
    impl Drop for Restore {
        fn drop(&mut self) {
            setrlimit(self.0, self.1).unwrap();
        }
    }
    let before = Restore(resource, getrlimit(resource));
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..before.1 }).unwrap();
    act()
}

#[test]
fn a_session_loses_nothing_at_whichever_step_the_descriptors_run_out() {
    let _alone = alone();
    let (context, server) = serve(server_config());
    let open = descriptors();
    let paths = (3..=12).map(|spare| {
        wait_until("the last session's descriptors are closed", || descriptors() == open);
        with_limit(Resource::Nofile, open + spare, || {
            is_shared(&context, &server, server.local_addr(), client_config())
        })
    });
    let paths: Vec<_> = paths.collect();
    assert!(!paths[0] && paths[9], "{paths:?}");
}

#[test]
fn a_limit_on_the_size_of_files_kills_nobody() {
    let _alone = alone();
    let (context, server) = serve(server_config());
    // Too little for the client's ring.
    let is_shared = || is_shared(&context, &server, server.local_addr(), client_config());
    assert!(!with_limit(Resource::Fsize, 1024 * KIB, is_shared));
}

#[test]
fn a_server_has_a_total_of_rings_and_gives_a_free_one_to_the_next_client() {
    let _alone = alone();
    let (context, server) = serve(server_config());
    let connect = |_| {
        let client = context.connect_async_with(server.local_addr(), client_config()).unwrap();
        wait_until("it is connected", || client.stats().connections == 1);
        client
    };
    let mut clients: Vec<_> = (0..70).map(connect).collect();
    assert_eq!((server.stats().shared_memory_sessions, mapped()), (64, 2 * 64 * RINGS));
    clients.swap_remove(0).close(DEADLINE).unwrap();
    wait_until("its rings are gone", || server.stats().connections == 69 && mapped() == 2 * 63 * RINGS);
    assert_eq!(connect(0).stats().shared_memory_sessions, 1);
}
