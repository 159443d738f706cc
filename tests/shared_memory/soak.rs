//! Every kind of traffic at once, while the connections keep breaking.

use crate::support::{DEADLINE, loopback, next, wait_until};
use crate::{alone, client_config, server_config};
use rustix::net::{self, Shutdown};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;
use taskwire::{
    AsyncClient, Bytes, Context, ContextConfig, Delivery, IConnection, Outbound, QueueConfig, TaskId, TaskMessage,
    TaskQueue,
};

const SOURCES: u64 = 4;
const CONTROL_EVERY: u64 = 5000;

/// A message is its number, again and again.
fn words(sequence: u64) -> usize {
    match sequence {
        _ if sequence % 100_003 == 7 => 200_000,
        _ if sequence % 1009 == 7 => 3000,
        _ => 1 + sequence as usize % 7,
    }
}

fn produce(client: &AsyncClient, task: TaskId, count: u64) {
    let mut channels: Vec<_> = (0..SOURCES).map(|it| client.channel(TaskId(it as u32), task).unwrap()).collect();
    let mut bytes = Vec::new();
    for sequence in 0..count {
        let number = sequence.to_le_bytes();
        bytes.clear();
        (0..words(sequence)).for_each(|_| bytes.extend(number));
        for (form, channel) in (sequence / 100..).zip(&mut channels) {
            match form % 16 {
                0 => channel.send_with(bytes.len(), |room| room.copy_from_slice(&bytes)).unwrap(),
                1 if bytes.len() > 1000 => {
                    let (first, second) = bytes.split_at(500);
                    channel.send_parts(&[first, second].map(Bytes::copy_from_slice)).unwrap();
                }
                _ => channel.send(&bytes).unwrap(),
            }
            match sequence % 4001 {
                0 => channel.send_marker(&number).unwrap(),
                1000 => channel.send_progress(sequence).unwrap(),
                2000 => drop(channel.send_urgent(&number).unwrap()),
                _ => {}
            }
        }
        if sequence.is_multiple_of(CONTROL_EVERY) {
            client.send(TaskMessage::control(task, task, number.to_vec())).unwrap();
        }
    }
    channels.into_iter().for_each(|channel| channel.finish().unwrap());
}

fn consume(queue: &TaskQueue, count: u64) {
    let (mut counts, mut markers, mut urgent, mut ends) = ([0_u64; SOURCES as usize], 0, 0, 0);
    while ends < SOURCES {
        match next(queue) {
            Delivery::Batch(batch) => {
                let count = &mut counts[batch.source().0 as usize];
                for message in &batch {
                    let is_right = message.chunks(8).all(|word| word == count.to_le_bytes());
                    assert!(is_right && message.len() == 8 * words(*count), "message {count} is wrong");
                    *count += 1;
                }
            }
            Delivery::Marker(marker) => {
                assert_eq!(marker.payload(), (counts[marker.source().0 as usize] - 1).to_le_bytes());
                markers += 1;
            }
            Delivery::Progress(progress) => assert!(progress.time() < counts[progress.source().0 as usize]),
            Delivery::Urgent(_) => urgent += 1,
            Delivery::End(_) => ends += 1,
            other => panic!("{other:?}"),
        }
    }
    let each = (count.div_ceil(4001), count.saturating_sub(2000).div_ceil(4001));
    assert_eq!((counts, markers, urgent), ([count; SOURCES as usize], SOURCES * each.0, SOURCES * each.1));
}

/// Shuts down one of the sockets between this process's own contexts. A break in a handshake leaves the session on TCP,
/// and only another break brings it back.
#[expect(unsafe_code, reason = "the library does not lend its sockets")]
fn break_a_connection(inherited: &[i32], random: &mut fastrand::Rng) {
    let own = open_descriptors().into_iter().filter(|number| !inherited.contains(number));
    // SAFETY: copying a descriptor is harmless whatever it has become meanwhile, and the copy is ours alone.
    let copies = own.filter_map(|number| unsafe {
        Some(libc::dup(number)).filter(|it| *it >= 0).map(|it| OwnedFd::from_raw_fd(it))
    });
    let connected: Vec<_> = copies.filter(|it| net::getpeername(it).is_ok()).collect();
    random.choice(connected).inspect(|socket| _ = net::shutdown(socket, Shutdown::Both));
}

/// Without the one that the listing itself takes.
fn open_descriptors() -> Vec<i32> {
    let listed: Vec<_> = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    let open = listed.iter().filter(|path| path.read_link().is_ok());
    open.filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect()
}

/// `TASKWIRE_SOAK` says how many messages.
#[test]
fn every_message_arrives_once_and_in_order() {
    let _alone = alone();
    let inherited = open_descriptors();
    let total: u64 = std::env::var("TASKWIRE_SOAK").map_or(400_000, |text| text.parse().unwrap());
    let near = Context::new_with(ContextConfig::new().io_threads(2)).unwrap();
    let far = Context::new_with(ContextConfig::new().busy_poll(Duration::from_micros(20))).unwrap();
    let server = far.bind_with(loopback(), server_config()).unwrap();
    let queues = [QueueConfig::new(), QueueConfig::new().align(64).target_delay(Duration::from_millis(100))];
    let config = client_config().redial(Duration::from_millis(1), Duration::from_millis(10));
    #[cfg(feature = "lz4")]
    let config = config.compress(true);
    let client = near.connect_async_with(server.local_addr(), config).unwrap();
    let (count, control) = (total.div_ceil(2 * SOURCES), server.control_queue());
    let (mut looks, mut shared, mut random) = (0, 0, fastrand::Rng::with_seed(total));
    // However short the run is, it has a resume and starts in shared memory.
    wait_until("it has resumed", || {
        let stats = client.stats();
        let is_ready = stats.resumes > 0 && stats.shared_memory_sessions == 1;
        if !is_ready && stats.connections == 1 {
            break_a_connection(&inherited, &mut random);
        }
        is_ready
    });
    thread::scope(|scope| {
        let (running, stopped) = mpsc::channel::<()>();
        for (task, config) in [TaskId(10), TaskId(11)].into_iter().zip(queues) {
            let (queue, client, running) =
                (server.register_queue_with(task, config).unwrap(), &client, running.clone());
            scope.spawn(move || produce(client, task, count));
            scope.spawn(move || {
                let _running = running;
                consume(&queue, count);
            });
        }
        scope.spawn(|| {
            let mut expected = [0_u64; 2];
            while expected.iter().any(|next| *next < count) {
                let message = control.recv_timeout(DEADLINE).unwrap();
                let next = &mut expected[message.target().0 as usize - 10];
                assert_eq!(message.payload()[..], next.to_le_bytes());
                *next += CONTROL_EVERY;
            }
        });
        drop(running);
        while stopped.recv_timeout(Duration::from_millis(random.u64(..40))) == Err(RecvTimeoutError::Timeout) {
            (looks, shared) = (looks + 1, shared + client.stats().shared_memory_sessions);
            break_a_connection(&inherited, &mut random);
        }
    });
    client.close(DEADLINE).unwrap();
    let (messages, resumes) = (server.stats().messages, client.stats().resumes);
    println!("{messages} messages, {resumes} resumes, in shared memory at {shared} of {looks} looks");
}
