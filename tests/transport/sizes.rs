//! Messages of every size up to the limit arrive, and a larger one costs only itself.

use crate::rig::*;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, KIB, MIB, next, payload, serve, wait_until};
use std::thread;
use taskwire::{
    Bytes, ClientConfig, Delivery, Error, IConnection, LinkConfig, LostReason, Marker, Outbound, ServerConfig, TaskId,
    TaskMessage,
};

/// Buffers, windows and frames are powers of two, and a length prefix has one byte or five.
fn around_each_power_of_two(up_to: usize) -> Vec<usize> {
    let powers = (0..=up_to.ilog2()).map(|exponent| 1_usize << exponent);
    powers
        .flat_map(|power| [6, 5, 4, 2, 1, 0].map(|less| power.saturating_sub(less)).into_iter().chain([power + 1]))
        .collect()
}

/// Sends a message of each length, borrowed and owned by turns at random, and checks them all.
fn carry(rig: &Rig, lens: &[usize], seed: u64) {
    let (mut channel, mut random) = (rig.channel(), fastrand::Rng::with_seed(seed));
    let payloads = || (0..).zip(lens).map(|(sequence, &len)| payload(1, sequence, len));
    thread::scope(|scope| {
        scope.spawn(|| {
            for payload in payloads() {
                if random.bool() {
                    channel.send_timeout(&payload, DEADLINE).unwrap();
                } else {
                    channel.send_bytes(payload.into()).unwrap();
                }
            }
            channel.finish().unwrap();
        });
        let mut expected = payloads();
        while let Delivery::Batch(batch) = next(&rig.queue) {
            for arrived in &batch {
                assert!(expected.next().unwrap() == arrived, "seed {seed}: wrong message of {} bytes", arrived.len());
            }
        }
        assert_eq!(expected.count(), 0, "seed {seed}");
    });
    rig.assert_link_never_broke();
}

#[test]
fn every_small_size_arrives() {
    let lens: Vec<_> = (0..2100).collect();
    carry(&Rig::new(), &lens, 0);
    carry(&Rig::cramped(), &lens, 1);
}

#[test]
fn sizes_around_each_power_of_two_arrive() {
    carry(&Rig::new(), &around_each_power_of_two(4 * MIB), 0);
}

#[test]
fn any_window_carries_any_size_from_any_buffer() {
    let sizes = [SMALLEST, 64 * KIB, 4 * MIB];
    for (seed, (window, buffer)) in (0..).zip(sizes.iter().flat_map(|&window| sizes.map(|buffer| (window, buffer)))) {
        let mut lens = around_each_power_of_two(128 * KIB);
        lens.extend([window / 4 - 5, window / 4 * 3 - 5, window / 4 * 3 - 4, window - 5, window - 4, buffer + 1]);
        fastrand::Rng::with_seed(seed).shuffle(&mut lens);
        carry(&Rig::with(fixed_window(window), fixed_buffer(buffer)), &lens, seed);
    }
}

#[test]
fn random_sizes_arrive_under_random_settings() {
    for seed in 0..25 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut size = |most_bits: u32| random.usize(..1 << 20) >> random.u32(20 - most_bits..20);
        let (window, buffer) = (SMALLEST + size(17), SMALLEST + size(17));
        let server = ServerConfig::new().guaranteed_window(window).max_window(window + size(20)).budget(4 * size(20));
        let client = ClientConfig::new().guaranteed_buffer(buffer).max_buffer(buffer + size(20));
        let rig = Rig::with(server, client.budget(SMALLEST + size(20)));
        carry(&rig, &(0..200).map(|_| size(18)).collect::<Vec<_>>(), seed);
    }
}

#[test]
fn empty_messages_are_bounded_too() {
    let rig = Rig::cramped();
    let mut flows = [rig.flow(1, 0)];
    stall(&rig.server, &mut flows);
    // Each takes a byte of the window, of the guaranteed buffer or of the client's budget.
    assert!(flows[0].sent <= 3 * SMALLEST as u64);
    drain(&rig.queue, &flows);
}

#[test]
fn the_lower_limit_of_the_two_sides_applies_and_the_link_stays_up() {
    let limited = || LinkConfig::new().max_message_size(MIB);
    for (server, client) in [(limited(), LinkConfig::new()), (LinkConfig::new(), limited())] {
        let rig = Rig::with(ServerConfig::new().link(server), ClientConfig::new().link(client));
        wait_until("the client has connected", || rig.client.stats().connections == 1);
        let message = numbered(TaskId(2), TARGET, 0, MIB + 1);
        let error = rig.client.send(message.clone()).unwrap_err();
        assert!(matches!(error.error(), Error::TooLarge { size, limit: MIB, .. } if *size == MIB + 1), "{error}");
        assert!(error.into_inner() == Some(message));

        let (mut flow, oversized) = (rig.flow(1, MIB), Bytes::from(vec![0; MIB + 1]));
        stream(&mut flow, &rig.queue, 1);
        assert!(flow.channel.send(&oversized).unwrap_err().is_too_large());
        assert!(flow.channel.try_send(&oversized).unwrap_err().is_too_large());
        let returned = flow.channel.send_bytes(oversized.clone()).unwrap_err().into_inner().unwrap();
        assert_eq!(returned.as_ptr(), oversized.as_ptr());
        stream(&mut flow, &rig.queue, 1);
        rig.assert_link_never_broke();
        rig.client.close(DEADLINE).unwrap();
    }
}

#[test]
fn a_new_clients_first_message_is_handed_back_if_it_is_above_the_servers_limit() {
    let rig = Rig::with(ServerConfig::new().link(LinkConfig::new().max_message_size(MIB)), ClientConfig::new());
    let message = numbered(SOURCE, TARGET, 0, MIB + 1);
    assert!(rig.another_client().send(message).unwrap_err().is_too_large());
}

#[test]
fn a_message_that_proves_too_large_only_later_ends_its_channel_after_the_earlier_ones() {
    let (context, server) = serve(ServerConfig::new().link(LinkConfig::new().max_message_size(MIB)));
    let (queue, proxy) = (server.register_queue(TARGET).unwrap(), Proxy::without_target());
    let client = context.connect_async(proxy.address()).unwrap();
    let mut flow = Flow::open(&client, SOURCE, TARGET, 10);
    flow.send(3);
    flow.channel.send(&vec![0; MIB + 1]).unwrap();
    proxy.set_target(Some(server.local_addr()));

    let mut tally = Tally::new(10);
    assert_lost(tally.take_batches(&queue), LostReason::MessageTooLarge);
    assert_eq!(tally.total(), 3);
    let error = flow.channel.flush(DEADLINE).unwrap_err();
    assert_failed_with(error.error(), LostReason::MessageTooLarge);
    assert_eq!(error.not_sent(), 1);
    stream(&mut Flow::open(&client, TaskId(2), TARGET, MIB), &queue, 1);
}

#[test]
fn a_small_message_passes_a_siblings_large_one() {
    let (_context, server) = serve(fixed_window(64 * MIB));
    let (queue, sender) = (server.register_queue(TARGET).unwrap(), taskwire::Context::new().unwrap());
    let client = sender.connect_async(server.local_addr()).unwrap();
    let [mut large, mut small] = [1, 2].map(|source| Flow::open(&client, TaskId(source), TARGET, 10));
    stream(&mut large, &queue, 1);
    stream(&mut small, &queue, 1);
    large.len = 8 * MIB;
    while_io_is_frozen(&sender, || [&mut large, &mut small].into_iter().for_each(|flow| flow.send(1)));
    assert_eq!([next(&queue).source(), next(&queue).source()], [small.source(), large.source()]);
}

#[test]
fn markers_and_control_messages_arrive_up_to_their_caps() {
    let rig = Rig::cramped();
    let (mut channel, control) = (rig.channel(), rig.server.control_queue());
    assert!(channel.send_marker(&vec![0; Marker::MAX_SIZE + 1]).unwrap_err().is_too_large());
    let oversized = TaskMessage::control(SOURCE, TARGET, vec![0; TaskMessage::MAX_CONTROL_SIZE + 1]);
    assert!(rig.client.send(oversized.clone()).unwrap_err().into_inner() == Some(oversized));
    // Sizes that leave a little credit owed before one that needs all that it can get.
    for (sequence, eighths) in (0..).zip([0, 8, 1, 8, 8, 0, 7, 8, 8, 8, 3, 8].repeat(3)) {
        let marker = payload(1, sequence, Marker::MAX_SIZE / 8 * eighths);
        wait_until("the marker is accepted", || channel.try_send_marker(&marker).is_ok());
        assert!(as_marker(next(&rig.queue)).payload() == marker);
        let message =
            TaskMessage::control(SOURCE, TARGET, payload(1, sequence, TaskMessage::MAX_CONTROL_SIZE / 8 * eighths));
        rig.client.send_timeout(message.clone(), DEADLINE).unwrap();
        assert!(control.recv_timeout(DEADLINE) == Ok(message));
    }
}

#[test]
fn a_payload_that_is_too_large_names_its_limit() {
    let link = LinkConfig::new().max_message_size(64 * KIB);
    let rig = Rig::with(ServerConfig::new(), ClientConfig::new().link(link));
    let (mut channel, large) = (rig.channel(), vec![0; 65 * KIB]);
    let control = TaskMessage::control(SOURCE, TARGET, large.clone());
    for (text, name) in [
        (channel.send(&large).unwrap_err().to_string(), "`max_message_size`"),
        (channel.send_marker(&large).unwrap_err().to_string(), "`Marker::MAX_SIZE`"),
        (channel.send_urgent(&large).unwrap_err().to_string(), "`Marker::MAX_SIZE`"),
        (rig.client.send(control).unwrap_err().to_string(), "`TaskMessage::MAX_CONTROL_SIZE`"),
    ] {
        assert!(text.contains(name), "{text}");
    }
}
