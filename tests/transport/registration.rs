//! Senders and queues may come and go in any order, and no acknowledged message is dropped for it.

use crate::rig::*;
use crate::support::{DEADLINE, next, wait_until};
use taskwire::{ClientConfig, Error, IConnection, LostReason, Outbound, ServerConfig, TaskId};

const OTHER: TaskId = TaskId(8);

#[test]
fn a_task_has_one_queue_at_a_time() {
    let Rig { server, queue, .. } = Rig::new();
    let clone = queue.clone();
    drop(queue);
    let error = server.register_queue(TARGET).unwrap_err();
    assert!(matches!(error, Error::AlreadyRegistered(TARGET)) && error.to_string().contains("7000"), "{error}");
    assert!(server.available(TARGET));
    drop(clone);
    assert!(!server.available(TARGET));
    assert_eq!(server.register_queue(TARGET).unwrap().task(), TARGET);
}

#[test]
fn any_task_id_is_routed() {
    let rig = Rig::new();
    let ids = [0, 32_767, 32_768, 65_536, 1 << 31, u32::MAX].map(TaskId);
    let queues = ids.map(|task| rig.server.register_queue(task).unwrap());
    for (queue, source) in queues.iter().flat_map(|queue| ids.map(|source| (queue, source))) {
        let message = numbered(source, queue.task(), 0, 10);
        rig.client.send(message.clone()).unwrap();
        assert!(next_batch(queue).messages().eq([message]));
    }
}

#[test]
fn data_for_a_task_without_a_queue_waits_at_the_sender_until_there_is_one() {
    let rig = Rig::new();
    let mut early = Flow::open(&rig.client, SOURCE, OTHER, 1000);
    early.send(200);
    early.channel.send_marker(b"barrier").unwrap();
    early.channel.finish().unwrap();
    let mut sibling = rig.flow(1, 1000);
    stream(&mut sibling, &rig.queue, 200);
    sibling.channel.flush(DEADLINE).unwrap();
    let error = rig.client.flush(BRIEF).unwrap_err();
    assert_eq!((error.is_timeout(), error.not_sent(), error.unconfirmed()), (true, 201, 0));

    let (queue, mut tally) = (rig.server.register_queue(OTHER).unwrap(), Tally::new(1000));
    as_marker(tally.take_batches(&queue));
    assert_eq!(tally.total(), 200);
    assert_end(next(&queue));
    rig.client.flush(DEADLINE).unwrap();
}

#[test]
fn a_queue_that_is_registered_late_hears_of_a_channel_that_finished_empty() {
    let rig = Rig::new();
    rig.client.channel(SOURCE, OTHER).unwrap().finish().unwrap();
    wait_until("the server knows the channel", || channel_stats(&rig.server, SOURCE).is_some());
    assert_end(next(&rig.server.register_queue(OTHER).unwrap()));
    rig.client.close(DEADLINE).unwrap();
}

#[test]
fn a_queue_that_never_comes_fails_its_channel_and_not_the_session() {
    let rig = Rig::with(ServerConfig::new(), ClientConfig::new().queue_timeout(BRIEF));
    let mut channel = rig.client.channel(SOURCE, OTHER).unwrap();
    let accepted = u64::from(channel.send(b"for nobody").is_ok());
    wait_until("the channel has failed", || channel_stats(&rig.client, SOURCE).is_none());
    assert_failed_with(channel.send(b"again").unwrap_err().error(), LostReason::NoQueue);
    assert_eq!(rig.client.flush(DEADLINE).map_or_else(|error| error.not_sent(), |()| 0), accepted);
    assert!(rig.server.stats().channels.is_empty());
    rig.assert_link_never_broke();
    assert_eq!(rig.client.close(DEADLINE).map_or_else(|error| error.not_sent(), |()| 0), accepted);
}

#[test]
fn a_dropped_queue_fails_its_senders_with_a_count_and_siblings_flow() {
    let rig = Rig::with(fixed_window(SMALLEST), ClientConfig::new());
    let doomed = rig.server.register_queue(OTHER).unwrap();
    let mut flow = Flow::open(&rig.client, SOURCE, OTHER, 1000);
    flow.deposit(4);
    flow.send(6);
    drop(doomed);
    let error = flow.channel.flush(DEADLINE).unwrap_err();
    assert_failed_with(error.error(), LostReason::QueueDropped);
    assert_eq!((error.not_sent(), error.unconfirmed()), (6, 0));
    assert_failed_with(flow.channel.send(b"more").unwrap_err().error(), LostReason::QueueDropped);
    assert_failed_with(&flow.channel.finish().unwrap_err(), LostReason::QueueDropped);

    stream(&mut rig.flow(1, 1000), &rig.queue, 100);
    assert_eq!(rig.client.close(DEADLINE).unwrap_err().not_sent(), 6);
}

#[test]
fn a_message_that_reaches_a_dropped_queue_is_never_confirmed() {
    let rig = Rig::new();
    let sender = taskwire::Context::new().unwrap();
    let mut flow = Flow::open(&sender.connect_async(rig.server.local_addr()).unwrap(), SOURCE, TARGET, 10);
    flow.deposit(1);
    // The message has credit, and the client cannot have heard of the drop.
    while_io_is_frozen(&sender, || {
        drop(rig.queue);
        flow.send(1);
    });
    let error = flow.channel.flush(DEADLINE).unwrap_err();
    assert_failed_with(error.error(), LostReason::QueueDropped);
    assert_eq!(error.not_sent() + error.unconfirmed(), 1);
}

#[test]
fn one_send_reports_a_dropped_queue_and_the_next_reaches_its_successor() {
    let Rig { server, queue, client, .. } = Rig::new();
    let message = numbered(SOURCE, TARGET, 0, 10);
    client.send(message.clone()).unwrap();
    next_batch(&queue);
    drop(queue);
    let queue = server.register_queue(TARGET).unwrap();
    wait_until("the client has heard", || client.stats().channels.is_empty());

    let error = client.send(message).unwrap_err();
    assert_failed_with(error.error(), LostReason::QueueDropped);
    client.send(error.into_inner().unwrap()).unwrap();
    Tally::new(10).take(&queue, 1);
    client.close(DEADLINE).unwrap();
}

#[test]
fn a_channel_above_the_limit_fails_and_fits_once_another_has_ended() {
    let rig = Rig::with(ServerConfig::new().max_channels(2), ClientConfig::new());
    let [mut first, mut second] = [1, 2].map(|source| rig.flow(source, 10));
    stream(&mut first, &rig.queue, 1);
    stream(&mut second, &rig.queue, 1);
    // This client can count for itself, and another one has to be told.
    let clients = [rig.client.clone(), rig.another_client()];
    for client in &clients {
        let mut channel = client.channel(TaskId(3), TARGET).unwrap();
        assert_failed_with(&channel.wait_closed(DEADLINE).unwrap_err(), LostReason::ChannelLimit);
        assert_failed_with(channel.send(b"one too many").unwrap_err().error(), LostReason::ChannelLimit);
    }
    first.channel.finish().unwrap();
    assert_end(next(&rig.queue));
    let mut third = Flow::open(&clients[1], TaskId(3), TARGET, 10);
    stream(&mut third, &rig.queue, 1);
    stream(&mut second, &rig.queue, 1);
}

#[test]
fn a_channel_may_replace_a_finished_one_at_the_limit_once_flush_has_returned() {
    let rig = Rig::with(ServerConfig::new().max_channels(1), ClientConfig::new());
    for _ in 0..20 {
        let mut flow = rig.flow(1, 10);
        stream(&mut flow, &rig.queue, 1);
        flow.channel.finish().unwrap();
        assert_end(next(&rig.queue));
        rig.client.flush(DEADLINE).unwrap();
    }
}
