//! Whoever stops waiting leaves no waker behind, since a waker keeps its whole task alive.

use crate::rig::*;
use crate::support::loopback;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use taskwire::{AsyncClient, Channel, Context, Outbound, Reactor, Selector, Server, TaskMessage, TaskQueue};

/// The reactor is never turned, so every wait goes on, and no wake-up clears a list by chance.
struct Frozen {
    server: Server,
    queue: TaskQueue,
    client: AsyncClient,
    _reactor: Reactor,
}

impl Frozen {
    fn new() -> Self {
        let (context, _reactor) = Context::manual().unwrap();
        let server = context.bind(loopback()).unwrap();
        let client = context.connect_async_with(server.local_addr(), fixed_buffer(SMALLEST)).unwrap();
        Self { queue: server.register_queue(TARGET).unwrap(), server, client, _reactor }
    }

    fn full_channel(&self) -> Channel {
        let mut channel = self.client.channel(SOURCE, TARGET).unwrap();
        while channel.try_send(ITEM).is_ok() {}
        while channel.try_send_marker(ITEM).is_ok() {}
        channel
    }

    /// Returns a message of each lane, for which there is no room.
    fn fill_lanes(&self) -> [TaskMessage; 2] {
        let messages = [TaskMessage::new(SOURCE, TARGET, ITEM), TaskMessage::control(SOURCE, TARGET, ITEM)];
        messages.iter().for_each(|message| while self.client.try_send(message.clone()).is_ok() {});
        messages
    }
}

const ITEM: &[u8] = &[0; 1000];

/// `wait` polls something of its own, which is dropped when it returns.
#[track_caller]
fn assert_leaves_no_waker<T>(wait: impl FnOnce(&mut task::Context<'_>) -> Poll<T>) {
    let alarm = Arc::new(Alarm::default());
    assert!(wait(&mut task::Context::from_waker(&Waker::from(alarm.clone()))).is_pending(), "it did not wait");
    assert_eq!(Arc::strong_count(&alarm) - 1, 0, "wakers were left behind");
}

#[track_caller]
fn assert_future_leaves_no_waker(future: impl Future) {
    assert_leaves_no_waker(|context| pin!(future).poll(context));
}

#[test]
fn dropped_receives_leave_none() {
    let frozen = Frozen::new();
    let (control, selector) = (frozen.server.control_queue(), Selector::new());
    assert_future_leaves_no_waker(frozen.queue.recv_async());
    assert_future_leaves_no_waker(control.recv_async());
    selector.insert(0, &frozen.queue);
    assert_future_leaves_no_waker(selector.recv_async());
}

#[test]
fn a_channels_dropped_futures_leave_none() {
    let frozen = Frozen::new();
    let mut channel = frozen.full_channel();
    assert_future_leaves_no_waker(channel.send_async(ITEM));
    assert_future_leaves_no_waker(channel.send_bytes_async(ITEM.into()));
    assert_future_leaves_no_waker(channel.send_marker_async(ITEM));
    assert_future_leaves_no_waker(channel.flush_async());
}

#[test]
fn a_clients_dropped_futures_leave_none() {
    let frozen = Frozen::new();
    for message in frozen.fill_lanes() {
        assert_future_leaves_no_waker(frozen.client.send_async(message));
    }
    assert_future_leaves_no_waker(frozen.client.flush_async());
}

#[test]
fn dropped_closes_leave_none() {
    let frozen = Frozen::new();
    frozen.fill_lanes();
    assert_future_leaves_no_waker(frozen.client.close_async());
    assert_future_leaves_no_waker(frozen.server.close_async());
}

#[test]
fn a_polled_clone_of_a_queue_leaves_none() {
    let frozen = Frozen::new();
    let control = frozen.server.control_queue();
    assert_leaves_no_waker(|context| frozen.queue.clone().poll_recv(context));
    assert_leaves_no_waker(|context| control.clone().poll_recv(context));
}

#[test]
fn a_polled_channel_leaves_none() {
    let frozen = Frozen::new();
    assert_leaves_no_waker(|context| frozen.full_channel().poll_send(context, ITEM));
    assert_leaves_no_waker(|context| frozen.full_channel().poll_send_marker(context, ITEM));
    assert_leaves_no_waker(|context| frozen.full_channel().poll_confirmed(context));
}

#[cfg(feature = "futures")]
mod adapters {
    use super::*;
    use futures::{SinkExt, StreamExt};

    #[test]
    fn a_clone_of_a_stream_leaves_none() {
        let frozen = Frozen::new();
        let control = frozen.server.control_queue();
        assert_leaves_no_waker(|context| frozen.queue.clone().poll_next_unpin(context));
        assert_leaves_no_waker(|context| control.clone().poll_next_unpin(context));
    }

    #[test]
    fn a_channels_sink_leaves_none() {
        let frozen = Frozen::new();
        assert_leaves_no_waker(|context| {
            let mut sink = frozen.full_channel();
            sink.start_send_unpin(ITEM.into()).unwrap();
            sink.poll_ready_unpin(context)
        });
        assert_leaves_no_waker(|context| frozen.full_channel().poll_close_unpin(context));
    }

    #[test]
    fn a_clients_sink_leaves_none() {
        let frozen = Frozen::new();
        for message in frozen.fill_lanes() {
            assert_leaves_no_waker(|context| {
                let mut sink = frozen.client.clone();
                sink.start_send_unpin(message).unwrap();
                sink.poll_ready_unpin(context)
            });
        }
        assert_leaves_no_waker(|context| frozen.client.clone().poll_close_unpin(context));
    }
}
