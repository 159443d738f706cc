//! The memory bound, checked by counting every allocation of each side.

#[path = "../support/mod.rs"]
mod support;

mod allocations;
mod copies;
mod departed;
mod formula;
mod idle;
mod meter;
mod streams;

use formula::{Load, POOL, Settings, control_bound};
use meter::Meter;
use std::io::Write;
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use support::{DEADLINE, KIB, MIB, loopback, next, wait_until};
use taskwire::internals::wire::{FrameKind, Header, MAGIC};
use taskwire::{
    AsyncClient, Channel, ClientConfig, Context, Delivery, IConnection, LinkConfig, Outbound, Server, TaskId,
    TaskMessage, TaskQueue,
};

/// A context whose I/O thread is charged to a meter of its own.
struct Side {
    context: Context,
    meter: Meter,
}

impl Side {
    fn new() -> Self {
        let (meter, (adopted, is_adopted)) = (Meter::new(), mpsc::channel());
        let context = meter.charge(Context::new).unwrap();
        let link = LinkConfig::new().on_event(move |_| {
            meter.adopt_this_thread();
            _ = adopted.send(());
        });
        let server = context.bind(loopback()).unwrap();
        let _client = server.local_client_with(ClientConfig::new().link(link)).unwrap();
        is_adopted.recv_timeout(DEADLINE).unwrap();
        Self { context, meter }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        _ = self.context.shutdown(Duration::ZERO);
    }
}

/// Channel `n` goes from client `n % sessions` to task `n % tasks`.
struct Job {
    sending: Side,
    receiving: Side,
    settings: Settings,
    load: Load,
    server: Server,
    queues: Vec<TaskQueue>,
    clients: Vec<AsyncClient>,
    channels: Vec<Channel>,
}

impl Job {
    fn new(settings: Settings, load: Load) -> Self {
        let (sending, receiving) = (Side::new(), Side::new());
        let server = receiving.meter.charge(|| receiving.context.bind_with(loopback(), settings.server())).unwrap();
        let register = |task| server.register_queue(TaskId(task as u32)).unwrap();
        let queues: Vec<_> = receiving.meter.charge(|| (0..load.tasks).map(register).collect());
        let connect = |_| sending.context.connect_async_with(server.local_addr(), settings.client()).unwrap();
        let clients: Vec<_> = sending.meter.charge(|| (0..load.sessions).map(connect).collect());
        let open = |n: usize| clients[n % load.sessions].channel(TaskId(n as u32), queues[n % load.tasks].task());
        let channels = sending.meter.charge(|| (0..load.channels).map(|n| open(n).unwrap()).collect());
        Self { sending, receiving, settings, load, server, queues, clients, channels }
    }

    /// Offers to every channel until none has taken anything for a while, and returns how much they took.
    fn fill(&mut self, mut offer: impl FnMut(&mut Channel) -> bool) -> u64 {
        wait_until("every channel is open", || self.server.stats().channels.len() == self.load.channels);
        let (mut accepted, mut last_taken) = (0, Instant::now());
        while last_taken.elapsed() < Duration::from_millis(150) || self.server.stats().messages == 0 {
            for channel in &mut self.channels {
                let taken = self.sending.meter.charge(|| (0..1000).take_while(|_| offer(channel)).count());
                if taken > 0 {
                    (accepted, last_taken) = (accepted + taken as u64, Instant::now());
                }
            }
            self.assert_within_formula();
            std::thread::sleep(Duration::from_millis(1));
        }
        accepted
    }

    #[track_caller]
    fn assert_within_formula(&self) {
        let (load, server, clients) = (self.load, self.receiving.meter.peak(), self.sending.meter.peak());
        assert!(server <= self.settings.server_bound(load), "the server took {server} bytes for {load:?}");
        assert!(clients <= self.settings.clients_bound(load), "the clients took {clients} bytes for {load:?}");
    }
}

fn load(sessions: usize, channels: usize, tasks: usize, largest: usize) -> Load {
    Load { sessions, channels, tasks, read_tasks: 0, largest }
}

fn stall(settings: Settings, load: Load) -> Job {
    let (mut job, payload) = (Job::new(settings, load), vec![0; load.largest]);
    job.fill(|channel| channel.try_send(&payload).inspect_err(|error| assert!(error.is_full())).is_ok());
    let queued = job.server.stats().queued_bytes as usize;
    assert!(queued > 0 && job.receiving.meter.peak() >= queued, "the meter misses what is queued");
    job
}

#[test]
fn many_flooding_peers_and_a_stopped_consumer_stay_within_the_formula() {
    for largest in [0, 100] {
        stall(Settings::SMALL, load(32, 32, 1, largest));
    }
}

#[test]
#[ignore = "slow unoptimised, and needs 4,096 descriptors: cargo test --release --test memory -- --ignored --nocapture"]
fn a_thousand_busy_clients_stay_within_the_formula_and_the_total_of_rings() {
    const ROUNDS: usize = 50;
    let Job { sending, receiving, settings, load, server, queues, channels, .. } =
        &mut Job::new(Settings::DEFAULT, load(1000, 1000, 1, 10_000));
    let take_all = || {
        let mut left = ROUNDS * 1000;
        while left > 0 {
            let Delivery::Batch(batch) = next(&queues[0]) else { panic!("a channel has ended") };
            left -= batch.len();
        }
    };
    std::thread::scope(|scope| {
        let mut send_round = |_| channels.iter_mut().for_each(|it| it.send_timeout(&[1; 10_000], DEADLINE).unwrap());
        scope.spawn(|| receiving.meter.charge(take_all));
        sending.meter.charge(|| (0..ROUNDS).for_each(&mut send_round));
    });
    let (peaks, rings) = ([receiving, sending].map(|side| side.meter.peak()), server.stats().shared_memory_sessions);
    println!("server {} MiB, clients {} MiB, {rings} in shared memory", peaks[0] / MIB, peaks[1] / MIB);
    assert!(peaks[0] <= settings.server_bound(*load) && peaks[1] <= settings.clients_bound(*load) && rings <= 64);
}

#[test]
fn stalled_channels_stay_within_the_formula_whatever_their_messages_and_tasks() {
    for (largest, tasks) in [(16, 1), (1000, 500), (5000, 1), (70_000, 500), (MIB, 1), (MIB, 500)] {
        stall(Settings::SMALL, load(1, 500, tasks, largest));
    }
}

#[test]
#[ignore = "slow unoptimised: cargo test --release --test memory -- --ignored --nocapture"]
fn three_thousand_stalled_channels_take_under_a_gibibyte_with_the_defaults() {
    for (largest, tasks) in [0, 100, MIB].into_iter().flat_map(|largest| [(largest, 1), (largest, 3000)]) {
        let Job { sending, receiving, settings, load, .. } = &stall(Settings::DEFAULT, load(1, 3000, tasks, largest));
        let (server, client) = (receiving.meter.peak() / MIB, sending.meter.peak() / MIB);
        let bounds = (settings.server_bound(*load) / MIB, settings.clients_bound(*load) / MIB);
        println!("{largest} B to {tasks} tasks: server {server} of {} MiB, client {client} of {}", bounds.0, bounds.1);
        assert!(receiving.meter.peak() + sending.meter.peak() < 1024 * MIB);
    }
}

#[test]
fn empty_markers_between_empty_messages_stay_within_the_formula() {
    let mut job = Job::new(Settings::SMALL, load(1, 300, 1, 0));
    let accepted = job.fill(|channel| channel.try_send(&[]).is_ok() && channel.try_send_marker(&[]).is_ok());
    assert!(accepted >= 300 * 128);
}

#[test]
fn progress_and_urgent_markers_between_everything_stay_within_the_formula() {
    let between_messages = |channel: &mut Channel| channel.try_send(&[]).is_ok();
    let between_markers = |channel: &mut Channel| channel.try_send_marker(&[]).is_ok();
    for offer in [between_messages, between_markers] {
        let mut job = Job::new(Settings::SMALL, load(1, 100, 1, 0));
        job.channels[0].send(&[]).unwrap();
        job.fill(|channel| {
            channel.send_progress(1).unwrap();
            offer(channel) | channel.try_send_urgent(&[]).is_ok()
        });
        // Nothing here is large enough for the context's pool, whose term would hide all else.
        assert!(job.receiving.meter.peak() <= job.settings.server_bound(job.load) - 2 * POOL);
        assert!(job.sending.meter.peak() <= job.settings.clients_bound(job.load) - 2 * POOL);
    }
}

#[test]
fn channels_that_end_with_a_marker_or_nothing_cannot_pile_up_in_front_of_a_stopped_consumer() {
    const LIMIT: usize = 100;
    for marker in [None, Some([0; 8 * KIB])] {
        let job = Job::new(Settings::SMALL, load(0, 0, 0, 0));
        let server = job.receiving.context.bind_with(loopback(), job.settings.server().max_channels(LIMIT)).unwrap();
        let _queue = server.register_queue(TaskId(0)).unwrap();
        // Beside a manual reactor, a call that would wait fails.
        let (context, mut reactor) = Context::manual().unwrap();
        job.sending.meter.charge(|| {
            let client = context.connect_async_with(server.local_addr(), job.settings.client()).unwrap();
            let mut turn = || reactor.turn(Some(Duration::ZERO)).unwrap();
            wait_until("the client knows the limit", || (turn(), client.stats().round_trip.is_some()).1);
            for source in 0..100 * LIMIT as u32 {
                turn();
                let Ok(mut channel) = client.channel(TaskId(source), TaskId(0)) else { continue };
                marker.inspect(|marker| _ = channel.try_send_marker(marker));
                channel.finish().unwrap();
            }
        });
        let (server, client) = (job.receiving.meter.peak(), job.sending.meter.peak());
        // Without the terms for data and the pool, which would hide all else.
        assert!(server < LIMIT * (4 + 8) * KIB + MIB, "the server took {server} bytes");
        assert!(client < 5 * LIMIT * 4 * KIB + LIMIT * 8 * KIB + MIB, "the client took {client} bytes");
    }
}

#[test]
fn views_between_empty_messages_leave_the_queue_compact() {
    const COUNT: usize = 2000;
    let mut job = Job::new(Settings::SMALL, load(1, 1, 1, 0));
    let mut pass = |count| {
        for _ in 0..count {
            job.channels[0].send(&[]).unwrap();
            job.channels[0].send_urgent(&[]).unwrap();
            job.channels[0].flush(DEADLINE).unwrap();
            assert!(matches!(job.receiving.meter.charge(|| next(&job.queues[0])), Delivery::Urgent(_)));
        }
        job.receiving.meter.live()
    };
    let (before, after) = (pass(1), pass(COUNT));
    assert!(after < before + 10 * COUNT, "from {before} to {after}");
}

#[test]
fn clients_that_come_and_go_cannot_pile_up_control_messages() {
    let job = Job::new(Settings::SMALL, load(1, 0, 1, 0));
    let message = TaskMessage::control(TaskId(0), TaskId(0), vec![0; 60 * KIB]);
    for _ in 0..200 {
        let client = job.sending.context.connect_async(job.server.local_addr()).unwrap();
        (0..4).for_each(|_| client.send(message.clone()).unwrap());
        let has_room = job.receiving.meter.live() < 15 * MIB;
        _ = client.close(if has_room { DEADLINE } else { Duration::from_millis(3) });
    }
    assert!((15 * MIB..control_bound(2)).contains(&job.receiving.meter.peak()), "{}", job.receiving.meter.peak());
}

#[test]
fn an_all_to_all_burst_of_far_more_than_the_budget_slows_its_senders() {
    const EACH: usize = 400;
    let mut job = Job::new(Settings::SMALL, Load { read_tasks: 3, ..load(4, 12, 3, 20_000) });
    let (sending, receiving) = (job.sending.meter, job.receiving.meter);
    std::thread::scope(|scope| {
        for channel in &mut job.channels {
            let burst = move || (0..EACH).for_each(|_| channel.send_timeout(&[0; 20_000], DEADLINE).unwrap());
            scope.spawn(move || sending.charge(burst));
        }
        wait_until("senders are blocked", || job.clients[0].stats().channels.iter().all(|c| !c.blocked.is_zero()));
        for queue in &job.queues {
            let mut left = 4 * EACH;
            while left > 0 {
                let Delivery::Batch(batch) = receiving.charge(|| next(queue)) else { panic!("expected a batch") };
                left -= batch.len();
            }
        }
    });
    job.assert_within_formula();
}

#[test]
fn small_messages_kept_from_large_bursts_do_not_pin_the_bursts_buffers() {
    const ROUNDS: usize = 200;
    let mut job = Job::new(Settings::DEFAULT, load(1, 3, 3, 60_000));
    let mut kept = Vec::new();
    for _ in 0..ROUNDS {
        for _ in 0..2 {
            (0..2).for_each(|_| job.channels[0].send(&[0; 60_000]).unwrap());
            job.channels[1].send(&[1; 20]).unwrap();
            job.channels[2].send(&[2; 5000]).unwrap();
        }
        for (queue, mut left) in job.queues.iter().zip([4, 2, 2]) {
            while left > 0 {
                let Delivery::Batch(batch) = next(queue) else { panic!("expected a batch") };
                left -= batch.len();
                kept.extend(batch.into_iter().filter(|message| message.target() != TaskId(0)));
            }
        }
    }
    let payloads: usize = kept.iter().map(|message| message.payload().len()).sum();
    assert!(job.receiving.meter.live() < POOL + 2 * payloads + MIB, "{}", job.receiving.meter.live());
}

#[test]
fn a_stranger_that_announces_a_huge_frame_gets_no_memory_for_it() {
    let job = Job::new(Settings::DEFAULT, load(1, 0, 1, 0));
    let before = job.receiving.meter.peak();
    let announce = |body_len| {
        let mut stream = TcpStream::connect(job.server.local_addr()).unwrap();
        let header = Header { kind: FrameKind::Hello, body_len, body_crc: 0 }.encode();
        stream.write_all(&[&MAGIC[..], &header].concat()).unwrap();
        stream
    };
    let _strangers = [u32::MAX, 1 << 30, 500_000].map(announce);
    wait_until("all are dropped", || job.server.stats().rejected_connections == 3);
    assert!(job.receiving.meter.peak() < before + 4 * 16 * KIB);
}

fn idle_connections_are_cheap(count: usize) {
    let mut job = Job::new(Settings::DEFAULT, load(count, count, 1, 100));
    for channel in &mut job.channels {
        job.sending.meter.charge(|| channel.send(&[0; 100]).unwrap());
        next(&job.queues[0]);
    }
    let (server, client) = (job.receiving.meter.live() / count, job.sending.meter.live() / count);
    println!("{count} idle connections: {server} B each on the server, {client} B on the client");
    assert!(server > 0 && client > 0 && server + client < 64 * KIB);
}

#[test]
fn both_ends_of_an_idle_connection_take_under_64_kib() {
    idle_connections_are_cheap(50);
}

#[test]
#[ignore = "needs over 2,000 descriptors"]
fn a_thousand_idle_connections_take_under_64_kib_each() {
    idle_connections_are_cheap(1000);
}
