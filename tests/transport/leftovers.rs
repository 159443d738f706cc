//! What a close must not wait for, and what it must let go of.

use crate::rig::*;
use crate::support::{DEADLINE, loopback, serve, wait_until};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{self, Waker};
use std::time::Duration;
use taskwire::{
    AsyncClient, ClientConfig, Context, ContextConfig, IConnection, LinkConfig, Outbound, Server, ServerConfig,
};

/// Turns that do not wait let no timer run out, so a close that needs one never ends here.
fn assert_server_closes_without_a_timer(leave: fn(AsyncClient) -> Option<AsyncClient>) {
    for turns_between in 0..4 {
        let (context, mut reactor) = Context::manual().unwrap();
        let server = context.bind(loopback()).unwrap();
        let _queue = server.register_queue(TARGET).unwrap();
        let client = server.local_client();
        client.try_send(numbered(SOURCE, TARGET, 0, 10)).unwrap();
        reactor.block_on(client.flush_async()).unwrap().unwrap();

        let _client = leave(client);
        (0..turns_between).for_each(|_| _ = reactor.turn(Some(Duration::ZERO)).unwrap());
        let mut close = pin!(server.close_async());
        let has_closed = (0..100).any(|_| {
            let poll = close.as_mut().poll(&mut task::Context::from_waker(Waker::noop()));
            reactor.turn(Some(Duration::ZERO)).unwrap();
            poll.map(Result::unwrap).is_ready()
        });
        assert!(has_closed, "the server waits for a client that left {turns_between} turns earlier");
    }
}

#[test]
fn a_server_does_not_wait_for_a_local_client_that_has_closed() {
    assert_server_closes_without_a_timer(|client| {
        _ = client.close(Duration::ZERO);
        Some(client)
    });
}

#[test]
fn a_server_does_not_wait_for_a_local_client_that_was_dropped() {
    assert_server_closes_without_a_timer(|_| None);
}

/// Makes a handle whose own event hook holds it. The witness lives for as long as that hook.
fn held_by_its_hook<T: IConnection + Clone + 'static>(make: impl FnOnce(LinkConfig) -> T) -> (T, Weak<OnceLock<T>>) {
    let own = Arc::new(OnceLock::new());
    let in_hook = own.clone();
    let handle = make(LinkConfig::new().on_event(move |_| _ = in_hook.get()));
    own.set(handle.clone()).unwrap();
    (handle, Arc::downgrade(&own))
}

fn assert_client_hook_is_dropped(connect: impl FnOnce(&Context, &Server, ClientConfig) -> AsyncClient) {
    let rig = Rig::new();
    let (client, hook) = held_by_its_hook(|link| connect(&rig.context, &rig.server, ClientConfig::new().link(link)));
    client.send(numbered(SOURCE, TARGET, 0, 10)).unwrap();
    client.close(DEADLINE).unwrap();
    drop(client);
    wait_until("the hook is dropped", || hook.strong_count() == 0);
}

#[test]
fn close_drops_a_hook_that_holds_its_client() {
    assert_client_hook_is_dropped(|context, server, config| {
        context.connect_async_with(server.local_addr(), config).unwrap()
    });
}

#[test]
fn close_drops_a_hook_that_holds_its_local_client() {
    assert_client_hook_is_dropped(|_, server, config| server.local_client_with(config).unwrap());
}

#[test]
fn close_drops_a_hook_that_holds_its_server() {
    let (server, hook) = held_by_its_hook(|link| serve(ServerConfig::new().link(link)).1);
    let client = Context::new().unwrap().connect(server.local_addr()).unwrap();
    client.close(DEADLINE).unwrap();
    server.close(DEADLINE).unwrap();
    drop(server);
    wait_until("the hook is dropped", || hook.strong_count() == 0);
}

#[test]
fn shutdown_drops_a_resolver_that_holds_its_context() {
    let (_, server) = serve(ServerConfig::new());
    let (address, own) = (server.local_addr(), Arc::new(OnceLock::new()));
    let (in_resolver, resolver) = (own.clone(), Arc::downgrade(&own));
    let config = ContextConfig::new().resolver(move |_| {
        _ = in_resolver.get();
        Ok(vec![address])
    });
    let context = Context::new_with(config).unwrap();
    own.set(context.clone()).unwrap();
    let client = context.connect("worker:1").unwrap();
    context.shutdown(DEADLINE).unwrap();
    drop((own, client, context));
    wait_until("the resolver is dropped", || resolver.strong_count() == 0);
}
