//! Payloads that start on a boundary in memory.

use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, KIB, next, payload, serve};
use taskwire::{AsyncClient, Bytes, ClientConfig, Delivery, Error, Outbound, QueueConfig, ServerConfig, TaskId};

const SIZES: [usize; 12] = [0, 3, 255, 256, 257, 1021, 1500, 5000, 16 * KIB - 1, 16 * KIB, 129 * KIB, 600 * KIB + 1];

fn is_aligned(payload: &[u8], align: usize) -> bool {
    payload.len() < 256 || payload.as_ptr().addr().is_multiple_of(align)
}

/// Each size in each way of sending, from an odd address.
fn messages() -> impl Iterator<Item = (u64, Bytes)> {
    (0..4).flat_map(|way| SIZES.map(|len| (way, Bytes::from(payload(1, way, len + 1)).slice(1..))))
}

fn send_all(client: &AsyncClient, mut between: impl FnMut()) {
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    for (way, message) in messages() {
        let middle = message.len() / 3;
        match way {
            0 => channel.send(&message).unwrap(),
            1 => channel.send_bytes(message).unwrap(),
            2 => channel.send_parts(&[message.slice(..middle), message.slice(middle..)]).unwrap(),
            _ => channel.send_with(message.len(), |room| room.copy_from_slice(&message)).unwrap(),
        }
        between();
    }
    channel.finish().unwrap();
}

fn exchange(queue: &taskwire::TaskQueue, align: usize, send: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(send);
        let mut expected = messages();
        while let Delivery::Batch(batch) = next(queue) {
            assert_eq!((batch.iter().count(), batch.messages().count()), (batch.len(), batch.len()));
            for (borrowed, owned) in batch.iter().zip(batch.messages()) {
                let (way, message) = expected.next().unwrap();
                assert!(borrowed == message && owned.payload() == message, "{} bytes, way {way}", message.len());
                assert!(is_aligned(borrowed, align) && is_aligned(owned.payload(), align), "{} bytes", message.len());
            }
        }
        assert_eq!(expected.count(), 0);
    });
}

#[test]
fn every_kind_of_send_arrives_aligned_from_remote_and_local_clients() {
    for align in [2, 64, 4096] {
        let queue = QueueConfig::new().align(align);
        for (server, client, queue) in [
            (ServerConfig::new(), ClientConfig::new(), queue.clone()),
            (ServerConfig::new(), ClientConfig::new(), queue.clone().target_delay(BRIEF)),
            (fixed_window(SMALLEST), fixed_buffer(SMALLEST), queue),
        ] {
            let rig = Rig::with_queue(server, client.clone(), queue);
            for client in [&rig.client, &rig.server.local_client_with(client).unwrap()] {
                exchange(&rig.queue, align, || send_all(client, || ()));
            }
            rig.assert_link_never_broke();
        }
    }
}

#[test]
fn payloads_stay_whole_and_aligned_through_cuts() {
    let (context, server) = serve(ServerConfig::new());
    let queue = server.register_queue_with(TARGET, QueueConfig::new().align(64)).unwrap();
    let proxy = Proxy::to(server.local_addr());
    let client = context.connect_async(proxy.address()).unwrap();
    let mut count = 0;
    exchange(&queue, 64, || {
        send_all(&client, || {
            count += 1;
            match count % SIZES.len() {
                // Behind the largest message, and once all before it have arrived.
                0 => proxy.cut(),
                11 => client.flush(DEADLINE).unwrap(),
                _ => {}
            }
        });
    });
    assert!(proxy.connections_accepted() > 3);
}

#[test]
fn what_an_urgent_marker_shows_is_aligned_too() {
    let rig = Rig::with_queue(ServerConfig::new(), ClientConfig::new(), QueueConfig::new().align(512));
    let (mut channel, sent) = (rig.channel(), [300, 7, 256, 2000, 1].map(|len| payload(1, 0, len)));
    sent.iter().for_each(|message| channel.send(message).unwrap());
    channel.flush(DEADLINE).unwrap();
    channel.send_urgent(b"").unwrap();
    channel.flush(DEADLINE).unwrap();
    let Delivery::Urgent(urgent) = next(&rig.queue) else { panic!("it did not overtake") };
    for len in 0..=sent.len() {
        let mut view = urgent.overtaken().clone();
        view.truncate(len);
        assert!(view.iter().eq(&sent[..len]) && view.iter().all(|payload| is_aligned(payload, 512)), "{len}");
    }
}

#[test]
fn a_local_client_hands_over_what_is_aligned_already() {
    let rig = Rig::with_queue(ServerConfig::new(), ClientConfig::new(), QueueConfig::new().align(64));
    let buffer = Bytes::from(vec![1; 100 * KIB]);
    let message = buffer.slice(buffer.as_ptr().align_offset(64)..);
    let mut channel = rig.server.local_client().channel(SOURCE, TARGET).unwrap();
    channel.send_bytes(message.clone()).unwrap();
    assert!(next_batch(&rig.queue).iter().map(<[u8]>::as_ptr).eq([message.as_ptr()]));
}

#[test]
fn an_alignment_is_a_power_of_two_up_to_a_page() {
    let rig = Rig::new();
    for align in [0, 3, 96, 8192, usize::MAX] {
        let error = rig.server.register_queue_with(TaskId(1), QueueConfig::new().align(align)).unwrap_err();
        assert!(matches!(error, Error::InvalidSetting { .. }) && error.to_string().contains("align"), "{error}");
    }
}
