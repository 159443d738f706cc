//! No order of calls turns a loss into a success, or a hold-up into a loss.

use crate::rig::{BRIEF, Rig, SOURCE, TARGET, assert_failed_with, assert_lost, while_io_is_frozen};
use crate::support::{DEADLINE, next, serve, take_payloads, wait_until};
use std::thread;
use std::time::{Duration, Instant};
use taskwire::{
    AsyncClient, ClientConfig, Context, IConnection, LinkConfig, LostReason, Outbound, ServerConfig, TaskId,
    TaskMessage,
};

const UNREGISTERED: TaskId = TaskId(404);

fn impatient() -> ClientConfig {
    ClientConfig::new().queue_timeout(BRIEF)
}

/// The timeout cannot end the channel before it has its message.
fn send_to_nobody(context: &Context, client: &AsyncClient) {
    while_io_is_frozen(context, || client.send(TaskMessage::new(SOURCE, UNREGISTERED, "lost")).unwrap());
}

#[test]
fn a_loss_fails_every_later_flush_on_every_clone() {
    let rig = Rig::with(ServerConfig::new(), impatient());
    send_to_nobody(&rig.context, &rig.client);
    wait_until("the channel has failed", || rig.client.stats().channels.is_empty());
    for (client, timeout) in [(&rig.client, Duration::ZERO), (&rig.client.clone(), DEADLINE), (&rig.client, DEADLINE)] {
        client.send(TaskMessage::control(SOURCE, TARGET, "outstanding")).unwrap();
        assert_failed_with(client.flush(timeout).unwrap_err().error(), LostReason::NoQueue);
    }
}

#[test]
fn shutdown_reports_what_dropped_clients_lost_long_before() {
    let (_context, server) = serve(ServerConfig::new());
    let context = Context::new().unwrap();
    // Enough of them for the context to prune its list.
    for _ in 0..10 {
        let client = context.connect_async_with(server.local_addr(), impatient()).unwrap();
        send_to_nobody(&context, &client);
        wait_until("the channel has failed", || client.stats().channels.is_empty());
        drop(client);
        wait_until("the client has gone", || server.stats().sessions == 0);
    }
    let error = context.shutdown(DEADLINE).unwrap_err();
    assert_failed_with(error.error(), LostReason::NoQueue);
    assert_eq!(error.not_sent(), 10);
}

#[test]
fn a_shutdown_that_runs_out_of_time_still_says_goodbye() {
    let (_context, server) = serve(ServerConfig::new());
    let queue = server.register_queue(TARGET).unwrap();
    let (context, own_server) = serve(ServerConfig::new());
    let client = context.connect_async(server.local_addr()).unwrap();
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    channel.send(b"arrives").unwrap();
    take_payloads(&queue, 1);
    thread::scope(|scope| {
        // The I/O thread learns of the close and of the stop at the same moment.
        while_io_is_frozen(&context, || {
            channel.send_marker(b"never leaves").unwrap();
            scope.spawn(|| assert!(context.shutdown(Duration::ZERO).unwrap_err().is_timeout()));
            wait_until("the shutdown is at its last step", || own_server.is_closed());
            let closed = Instant::now();
            wait_until("it has told the thread to stop", || closed.elapsed() > BRIEF);
        });
    });
    assert_lost(next(&queue), LostReason::ClientClosed);
}

#[test]
fn channels_finished_to_tasks_without_a_queue_fail_and_leave_nothing_behind() {
    let rig = Rig::with(ServerConfig::new().max_channels(8), impatient());
    while_io_is_frozen(&rig.context, || {
        (0..8).for_each(|target| rig.client.channel(SOURCE, TaskId(target)).unwrap().finish().unwrap());
    });
    assert_failed_with(rig.client.close(DEADLINE).unwrap_err().error(), LostReason::NoQueue);
    assert!(rig.server.stats().channels.is_empty());
}

#[test]
fn a_local_client_outlasts_a_hold_up_of_its_thread() {
    let link = LinkConfig::new().silence_timeout(BRIEF).session_timeout(BRIEF);
    let (context, server) = serve(ServerConfig::new().link(link));
    let (queue, client) = (server.register_queue(TARGET).unwrap(), server.local_client());
    for text in ["before", "after"] {
        client.send(TaskMessage::new(SOURCE, TARGET, text)).unwrap();
        assert_eq!(take_payloads(&queue, 1), [text.as_bytes()]);
        while_io_is_frozen(&context, || {
            let frozen = Instant::now();
            wait_until("every timeout has passed", || frozen.elapsed() > 4 * BRIEF);
        });
    }
    client.close(DEADLINE).unwrap();
}
