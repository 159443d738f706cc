//! Time in which one side did not run does not count against the other. A manual reactor that nobody turns stands in
//! for a stopped process.

use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{loopback, wait_until};
use std::thread::sleep;
use std::time::Duration;
use taskwire::{
    AsyncClient, ClientConfig, Context, IConnection, LinkChange, LinkConfig, LostReason, Outbound, Reactor, Server,
    ServerConfig, TaskQueue,
};

const TIMEOUT: Duration = ms(500);

#[derive(Clone, Copy)]
enum Side {
    Client,
    Server,
}

/// A client and a server with every timeout set to the same, which run only when they are told to.
struct Pair {
    timeout: Duration,
    client: AsyncClient,
    server: Server,
    proxy: Proxy,
    events: Events,
    reactors: [Reactor; 2],
}

impl Pair {
    fn new(timeout: Duration) -> Self {
        let events = Events::default();
        let link = LinkConfig::new().silence_timeout(timeout).handshake_timeout(timeout).session_timeout(timeout);
        let [(near, dialling), (far, serving)] = [(); 2].map(|()| Context::manual().unwrap());
        let server = far.bind_with(loopback(), ServerConfig::new().link(events.watch(link.clone()))).unwrap();
        let proxy = Proxy::to(server.local_addr());
        let config = client_config(events.watch(link)).connect_timeout(timeout).queue_timeout(timeout);
        let client = near.connect_async_with(proxy.address(), config).unwrap();
        Self { timeout, client, server, proxy, events, reactors: [dialling, serving] }
    }

    fn turn(&mut self, side: Side) {
        self.reactors[side as usize].turn(Some(Duration::ZERO)).unwrap();
    }

    /// It also stops when the client is lost.
    fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&Self) -> bool) {
        wait_until(what, || {
            [Side::Client, Side::Server].into_iter().for_each(|side| self.turn(side));
            is_done(self) || self.client.is_closed()
        });
    }

    fn establish(&mut self) {
        self.run_until("there is a session", |pair| pair.client.stats().sessions == 1);
    }

    /// Stops both for longer than any two timeouts. Then `first` goes on, and hears nothing from the other yet.
    fn suspend(&mut self, first: Side) {
        sleep(self.timeout * 5 / 2);
        (0..5).for_each(|_| self.turn(first));
    }

    /// Checks that a message still gets through, and that the two have reported `count` changes in all.
    fn carry_on(&mut self, queue: &TaskQueue, count: usize) -> Result<(), String> {
        self.client.send(message("afterwards")).map_err(|error| error.to_string())?;
        self.run_until("it arrives", |_| queue.try_recv().is_ok());
        let (changes, rejected) = (self.events.changes(), self.server.stats().rejected_connections);
        let is_intact = !self.client.is_closed() && changes.len() == count && rejected == 0;
        if is_intact { Ok(()) } else { Err(format!("{changes:?}, {rejected} rejected")) }
    }
}

/// Runs `scenario` twice, for either side going on first.
fn whoever_wakes_first(scenario: fn(Pair, Side) -> Result<(), String>) {
    std::thread::scope(|scope| {
        for side in [Side::Client, Side::Server] {
            scope.spawn(move || at_some_pace(TIMEOUT, |timeout| scenario(Pair::new(timeout), side)));
        }
    });
}

#[test]
fn an_open_connection_with_an_unconfirmed_message_and_a_missing_queue_goes_on() {
    whoever_wakes_first(|mut pair, first| {
        pair.establish();
        _ = pair.client.send(message("before"));
        (0..3).for_each(|_| pair.turn(Side::Client));
        pair.suspend(first);
        let queue = pair.server.register_queue(TASK).unwrap();
        pair.carry_on(&queue, 2)
    });
}

#[test]
fn a_handshake_goes_on() {
    whoever_wakes_first(|mut pair, first| {
        let queue = pair.server.register_queue(TASK).unwrap();
        // One turn starts the dial, and says no hello yet.
        pair.turn(Side::Client);
        wait_until("the server has accepted", || {
            pair.turn(Side::Server);
            pair.server.stats().connections == 1
        });
        if matches!(first, Side::Client) {
            pair.turn(Side::Client);
        }
        pair.suspend(first);
        pair.carry_on(&queue, 2)?;
        if pair.proxy.connections_accepted() == 1 { Ok(()) } else { Err("the client dialled again".into()) }
    });
}

#[test]
fn a_session_without_a_connection_is_resumed() {
    whoever_wakes_first(|mut pair, first| {
        let queue = pair.server.register_queue(TASK).unwrap();
        pair.establish();
        pair.proxy.set_target(None);
        pair.proxy.cut();
        pair.run_until("both know of the cut", |pair| pair.events.changes().len() >= 4);
        pair.suspend(first);
        pair.proxy.set_target(Some(pair.server.local_addr()));
        pair.carry_on(&queue, 6)
    });
}

#[test]
fn clients_that_were_made_long_before_the_first_turn_connect() {
    at_some_pace(TIMEOUT, |timeout| {
        let mut pair = Pair::new(timeout);
        let queue = pair.server.register_queue(TASK).unwrap();
        pair.suspend(Side::Client);
        pair.carry_on(&queue, 2)
    });
}

#[test]
fn a_local_channel_still_waits_for_its_queue() {
    at_some_pace(TIMEOUT, |timeout| {
        let (context, mut reactor) = Context::manual().unwrap();
        let server = context.bind(loopback()).unwrap();
        let client = server.local_client_with(ClientConfig::new().queue_timeout(timeout)).unwrap();
        client.send(message("early")).unwrap();
        let mut turn = || (0..5).for_each(|_| _ = reactor.turn(Some(Duration::ZERO)).unwrap());
        turn();
        sleep(timeout * 2);
        turn();
        let _queue = server.register_queue(TASK).unwrap();
        reactor.block_on(client.flush_async()).unwrap().map_err(|error| error.to_string())
    });
}

#[test]
fn a_reactor_that_is_late_for_every_turn_keeps_up_its_heartbeats_and_finds_a_dead_peer() {
    at_some_pace(ms(1000), |silence| {
        let events = Events::default();
        let rig = Rig::new(ServerConfig::new().link(events.watch(quiet_link().silence_timeout(silence))));
        let (context, mut reactor) = Context::manual().unwrap();
        let config = client_config(quiet_link().session_timeout(ms(200)));
        let client = context.connect_async_with(rig.proxy.address(), config).unwrap();
        wait_until("there is a session", || reactor.turn(Some(ms(1))).is_ok() && client.stats().sessions == 1);
        let mut turn_late = || {
            sleep(silence * 3 / 10);
            reactor.turn(Some(Duration::ZERO)).unwrap();
        };
        (0..6).for_each(|_| turn_late());
        if events.changes() != [LinkChange::Up] {
            return Err(format!("{:?}", events.changes()));
        }
        rig.unplug();
        wait_until("the client gives up", || {
            turn_late();
            client.is_closed()
        });
        assert_eq!(end_of(&client), LostReason::SessionExpired);
        Ok(())
    });
}
