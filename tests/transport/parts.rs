//! Messages that are sent from several buffers.

use crate::rig::*;
use crate::support::{DEADLINE, KIB, MIB, next, payload, take_payloads, wait_until};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use taskwire::{AsyncClient, Bytes, Delivery, Error, IConnection, Outbound};

/// Cuts `message` at random places, some of them twice.
fn cut(message: &[u8], cuts: usize, random: &mut fastrand::Rng) -> Vec<Bytes> {
    let mut places: Vec<_> = (0..cuts).map(|_| random.usize(..=message.len())).chain([0, 0, message.len()]).collect();
    places.sort_unstable();
    places.windows(2).map(|pair| Bytes::copy_from_slice(&message[pair[0]..pair[1]])).collect()
}

#[test]
fn parts_arrive_as_one_message_whatever_their_sizes() {
    let sizes = [0, 1, 255, 1020, 1024, 16 * KIB - 5, 16 * KIB, 128 * KIB, 128 * KIB + 1, 700 * KIB];
    for (rig, is_local) in [(Rig::new(), false), (Rig::cramped(), false), (Rig::new(), true), (Rig::cramped(), true)] {
        let local = is_local.then(|| rig.server.local_client_with(fixed_buffer(SMALLEST)).unwrap());
        let mut channel = local.as_ref().unwrap_or(&rig.client).channel(SOURCE, TARGET).unwrap();
        let cases = || sizes.into_iter().flat_map(|len| [0, 3, 400].map(|cuts| (payload(1, cuts as u64, len), cuts)));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut random = fastrand::Rng::with_seed(1);
                cases().for_each(|(message, cuts)| channel.send_parts(&cut(&message, cuts, &mut random)).unwrap());
                channel.send_parts(&[]).unwrap();
            });
            let expected: Vec<_> = cases().map(|(message, _)| message).chain([Vec::new()]).collect();
            assert!(take_payloads(&rig.queue, expected.len()) == expected);
        });
    }
}

/// A buffer whose destructor takes its client's lock, and counts itself.
struct Watched(Vec<u8>, AsyncClient, Arc<AtomicUsize>);

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.stats();
        self.2.fetch_add(1, Ordering::SeqCst);
    }
}

#[test]
fn large_parts_are_kept_rather_than_copied_and_are_dropped_under_no_lock() {
    for (len, is_local) in [(20 * KIB, false), (400 * KIB, false), (20 * KIB, true), (400 * KIB, true)] {
        let (rig, dropped) = (Rig::new(), Arc::new(AtomicUsize::new(0)));
        let client = if is_local { rig.server.local_client() } else { rig.client.clone() };
        // Without a queue nothing can leave.
        let mut channel = client.channel(SOURCE, SOURCE).unwrap();
        let part = |len| Bytes::from_owner(Watched(vec![7; len], client.clone(), dropped.clone()));
        channel.send_parts(&[part(8), part(len), part(len), part(8)]).unwrap();
        assert_eq!(dropped.load(Ordering::SeqCst), 0);
        let queue = rig.server.register_queue(SOURCE).unwrap();
        assert!(take_payloads(&queue, 1) == [vec![7; 2 * len + 16]]);
        client.flush(DEADLINE).unwrap();
        wait_until("the parts are let go", || dropped.load(Ordering::SeqCst) == 4);
    }
}

#[test]
fn the_limit_counts_all_the_parts_and_a_full_channel_takes_none() {
    let rig = Rig::cramped();
    let mut flows = [rig.flow(SOURCE.0, 100)];
    let parts = vec![Bytes::from(vec![0; MIB]); 65];
    let error = flows[0].channel.send_parts(&parts).unwrap_err();
    assert!(matches!(error.error(), Error::TooLarge { size, .. } if *size == 65 * MIB), "{error}");
    stall(&rig.server, &mut flows);
    back_up(&rig.client, &mut flows);
    assert!(flows[0].channel.try_send_parts(&parts[..2]).unwrap_err().is_full());
    drain(&rig.queue, &flows);
    std::thread::scope(|scope| {
        scope.spawn(|| block_on(flows[0].channel.send_parts_async(&parts[..2])).unwrap());
        assert_eq!(take_payloads(&rig.queue, 1)[0].len(), 2 * MIB);
    });
}

#[test]
fn an_urgent_marker_shows_a_message_in_parts_whole() {
    let rig = Rig::new();
    let (mut channel, message) = (rig.channel(), payload(1, 0, 100 * KIB));
    channel.send_marker(b"holds the channel").unwrap();
    let held = as_marker(next(&rig.queue));
    channel.send_parts(&cut(&message, 5, &mut fastrand::Rng::with_seed(2))).unwrap();
    let unsent = channel.send_urgent(b"").unwrap();
    assert!(unsent.iter().eq([&message]));
    assert!(matches!(next(&rig.queue), Delivery::Urgent(urgent) if urgent.overtaken().is_empty()));
    drop(held);
    assert!(take_payloads(&rig.queue, 1) == [message]);
}
