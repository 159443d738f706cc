//! A setting that makes no sense is refused by name, and the extremes that are legal work.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, serve};
use std::fmt::Debug;
use std::time::Duration;
use taskwire::{ClientConfig, Context, ContextConfig, Error, IConnection, LinkConfig, QueueConfig, ServerConfig};

const GIB: usize = 1024 * MIB;

#[track_caller]
fn assert_refused(outcome: Result<impl Debug, Error>, name: &str) {
    let error = outcome.expect_err(name);
    assert!(matches!(&error, Error::InvalidSetting { setting, .. } if *setting == name), "{name}: {error}");
    assert!(error.to_string().contains(name), "{error}");
}

#[test]
fn senseless_context_settings_are_refused() {
    for count in [0, 1025, usize::MAX] {
        assert_refused(Context::new_with(ContextConfig::new().io_threads(count)), "io_threads");
    }
    for time in [Duration::new(1, 1), Duration::MAX] {
        assert_refused(Context::new_with(ContextConfig::new().busy_poll(time)), "busy_poll");
        assert_refused(Context::manual_with(ContextConfig::new().busy_poll(time)), "busy_poll");
    }
}

#[test]
fn senseless_link_settings_are_refused_on_both_sides() {
    let (context, server) = serve(ServerConfig::new());
    let (new, long) = (LinkConfig::new, "n".repeat(256));
    for (name, link) in [
        ("job", new().job(&long)),
        ("worker", new().worker(&long)),
        ("max_message_size", new().max_message_size(64 * KIB - 1)),
        ("max_message_size", new().max_message_size(GIB + 1)),
        ("heartbeat", new().heartbeat(Duration::ZERO)),
        ("silence_timeout", new().silence_timeout(Duration::ZERO)),
        ("handshake_timeout", new().handshake_timeout(Duration::ZERO)),
        ("session_timeout", new().session_timeout(Duration::ZERO)),
        ("socket_send_buffer", new().socket_send_buffer(0)),
        ("socket_send_buffer", new().socket_send_buffer(usize::MAX)),
        ("socket_recv_buffer", new().socket_recv_buffer(0)),
        ("socket_recv_buffer", new().socket_recv_buffer(usize::MAX)),
    ] {
        assert_refused(context.bind_with("127.0.0.1:0", ServerConfig::new().link(link.clone())), name);
        assert_refused(context.connect_with(server.local_addr(), ClientConfig::new().link(link)), name);
    }
}

#[test]
fn senseless_server_settings_are_refused() {
    let (context, new) = (Context::new().unwrap(), ServerConfig::new);
    for (name, config) in [
        ("guaranteed_window", new().guaranteed_window(SMALLEST - 1)),
        ("guaranteed_window", new().guaranteed_window(usize::MAX).max_window(usize::MAX)),
        ("max_window", new().guaranteed_window(MIB).max_window(MIB - 1)),
        ("max_window", new().max_window(GIB + 1)),
        ("max_channels", new().max_channels(0)),
        ("max_channels", new().max_channels(usize::MAX)),
        ("max_sessions", new().max_sessions(0)),
        ("max_connections", new().max_connections(0)),
        ("backlog", new().backlog(0)),
        ("backlog", new().backlog(u32::MAX)),
    ] {
        assert_refused(context.bind_with("127.0.0.1:0", config), name);
    }
}

#[test]
fn senseless_client_settings_are_refused_for_every_kind_of_client() {
    let ((context, server), new) = (serve(ServerConfig::new()), ClientConfig::new);
    for (name, config) in [
        ("guaranteed_buffer", new().guaranteed_buffer(SMALLEST - 1)),
        ("guaranteed_buffer", new().guaranteed_buffer(usize::MAX).max_buffer(usize::MAX)),
        ("max_buffer", new().guaranteed_buffer(MIB).max_buffer(MIB - 1)),
        ("max_buffer", new().max_buffer(GIB + 1)),
        ("budget", new().budget(0)),
        ("gather", new().gather(Duration::new(1, 1))),
        ("gather", new().gather(Duration::MAX)),
        ("connect_timeout", new().connect_timeout(Duration::ZERO)),
        ("queue_timeout", new().queue_timeout(Duration::ZERO)),
        ("redial", new().redial(Duration::ZERO, DEADLINE)),
        ("redial", new().redial(DEADLINE, BRIEF)),
    ] {
        assert_refused(context.connect_with(server.local_addr(), config.clone()), name);
        assert_refused(context.connect_async_with(server.local_addr(), config.clone()), name);
        assert_refused(server.local_client_with(config), name);
    }
}

#[test]
fn senseless_queue_settings_are_refused_and_register_nothing() {
    let ((_context, server), new) = (serve(ServerConfig::new()), QueueConfig::new);
    for bytes in [0, SMALLEST - 1, GIB + 1] {
        assert_refused(server.register_queue_with(TARGET, new().capacity(bytes)), "capacity");
    }
    for (low, high) in [(0.8, 0.2), (0.5, 0.5), (-0.1, 0.5), (0.2, 1.1), (f64::NAN, 0.8), (0.2, f64::NAN)] {
        assert_refused(server.register_queue_with(TARGET, new().watermarks(low, high)), "watermarks");
    }
    server.register_queue(TARGET).unwrap();
}

#[test]
fn the_largest_legal_settings_work() {
    let (name, forever) = ("n".repeat(255), Duration::MAX);
    let link = LinkConfig::new().job(&name).worker(&name).epoch(u64::MAX).max_message_size(GIB).no_delay(false);
    let link = link.heartbeat(forever).silence_timeout(forever).handshake_timeout(forever).session_timeout(forever);
    let server = fixed_window(GIB).budget(usize::MAX).max_channels(1 << 24).backlog(1 << 24).reuse_address(false);
    let client = fixed_buffer(GIB).budget(usize::MAX).connect_timeout(forever).queue_timeout(forever);
    let queue = QueueConfig::new().capacity(GIB).watermarks(0.0, 1.0);
    let rig = Rig::with_queue(server.link(link.clone()), client.redial(forever, forever).link(link), queue);
    stream(&mut rig.flow(1, 20 * KIB), &rig.queue, 100);
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn the_smallest_legal_settings_work() {
    let link = LinkConfig::new().max_message_size(64 * KIB).heartbeat(Duration::from_millis(1));
    let server = fixed_window(SMALLEST).max_channels(1).max_sessions(1).max_connections(1).backlog(1);
    let queue = QueueConfig::new().capacity(SMALLEST).watermarks(0.0, f64::MIN_POSITIVE);
    let rig = Rig::with_queue(server.link(link.clone()), fixed_buffer(SMALLEST).link(link), queue);
    let mut flow = rig.flow(1, 0);
    for len in [0, 1000, 64 * KIB] {
        flow.len = len;
        stream(&mut flow, &rig.queue, 50);
    }
    rig.client.close(DEADLINE).unwrap();
}
