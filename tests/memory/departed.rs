//! What sessions, channels and pairs leave behind once they are over.

use crate::formula::{REMEMBERED, Settings};
use crate::support::{DEADLINE, KIB, MIB, loopback, next, wait_until};
use crate::{Job, Side, TaskId, load};
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use taskwire::internals::wire::{
    Ask, ChannelNumber, FrameBuilder, FrameKind, Hello, LinkMessage, MAGIC, Options, Record, Seq, Tenure,
};
use taskwire::{Delivery, IConnection, LinkConfig, Outbound, Server, TaskMessage};

const CHANNELS: u64 = 2000;
const FORBIDDEN: TaskId = TaskId(0);

fn open(target: TaskId, numbers: std::ops::Range<u64>) -> impl Iterator<Item = Record<'static>> {
    let count = numbers.end - numbers.start;
    let open = move |n| Record::Open {
        channel: ChannelNumber(n),
        source: TaskId(0),
        target,
        tenure: Tenure::Leased,
        credit: 0,
    };
    [Record::Ask(target, Ask { spent: 0, wanted: count, unfinished: count, ..Ask::default() })]
        .into_iter()
        .chain(numbers.map(open))
}

/// A session that never reads, and has nearly as many refusals and requests for places as one may. Its last record
/// opens a channel to the stalled task.
fn greedy_session(server: &Server, stalled: TaskId) -> TcpStream {
    let hello = Hello {
        options: Options::default(),
        job: "".into(),
        epoch: 0,
        worker: "".into(),
        name: "".into(),
        silence_timeout: Duration::from_secs(1000),
        connection: 1,
        session: stalled.0.into(),
        resume: None,
        origin: None,
        offer: None,
    };
    let mut stream = TcpStream::connect(server.local_addr()).unwrap();
    stream.write_all(&[&MAGIC[..], &hello.encode().to_vec()].concat()).unwrap();
    stream.peek(&mut [0]).unwrap();
    let asks = (100..CHANNELS as u32)
        .map(|task| Record::Ask(TaskId(task), Ask { wanted: 1, unfinished: 1, ..Ask::default() }));
    let mut frame = FrameBuilder::data(Seq(1));
    open(FORBIDDEN, 100..CHANNELS).chain(asks).chain(open(stalled, 0..1)).for_each(|record| frame.record(&record));
    stream.write_all(&frame.finish().to_vec()).unwrap();
    stream
}

#[test]
fn a_sessions_refusals_and_requests_stay_within_the_formula_and_end_with_it() {
    const VISITORS: usize = 20;
    let side = Side::new();
    let config = Settings::SMALL.server().link(LinkConfig::new().silence_timeout(Duration::MAX));
    let config = config.max_channels(CHANNELS as usize).admit(|_, _, target| target != FORBIDDEN);
    let server = side.context.bind_with(loopback(), config).unwrap();
    let stalled: Vec<_> = (1..=VISITORS as u32).map(|task| server.register_queue(TaskId(task)).unwrap()).collect();

    let before = side.meter.live();
    for (visitor, queue) in (1..).zip(&stalled) {
        let mut stream = greedy_session(&server, queue.task());
        wait_until("the server has read it all", || server.stats().channels.len() == visitor);
        let mut goodbye = FrameBuilder::new(FrameKind::Link);
        goodbye.link_message(&LinkMessage::Goodbye(None));
        stream.write_all(&goodbye.finish().to_vec()).unwrap();
        wait_until("the visitor has left", || server.stats().connections == 0);
    }
    let most = side.meter.peak() - before;
    assert!(most < 2 * CHANNELS as usize * REMEMBERED + 640 * KIB, "{most} bytes");
    wait_until("it is freed", || side.meter.live().saturating_sub(before) < VISITORS * 4 * KIB + MIB / 2);
}

#[test]
fn channels_that_are_lost_to_tasks_without_a_queue_stay_within_the_formula() {
    let (sending, receiving) = (Side::new(), Side::new());
    let server = receiving.context.bind_with(loopback(), Settings::SMALL.server().max_channels(500)).unwrap();
    let (client, before) = (sending.context.connect_async(server.local_addr()).unwrap(), receiving.meter.live());
    for round in 0..400 {
        let channels: Vec<_> = (0..25).map(|n| client.channel(TaskId(0), TaskId(25 * round + n)).unwrap()).collect();
        wait_until("they are open", || server.stats().channels.len() == 25);
        channels.into_iter().for_each(|channel| channel.abort());
        wait_until("they are lost", || server.stats().channels.is_empty());
    }
    let kept = receiving.meter.live() - before;
    assert!(kept < 500 * REMEMBERED + 25 * 8 * KIB, "{kept} bytes");
    assert!(matches!(next(&server.register_queue(TaskId(9999)).unwrap()), Delivery::Lost(_)));
}

/// Each call of `send` uses 100 new pairs. The client keeps no more for a hundred calls than for a few.
#[track_caller]
fn assert_pairs_are_freed(job: &Job, mut send: impl FnMut(u32)) {
    let mut kept_after = |rounds: std::ops::Range<u32>| {
        rounds.for_each(|round| job.sending.meter.charge(|| send(100 * round)));
        job.sending.meter.live()
    };
    let (early, late) = (kept_after(0..20), kept_after(20..120));
    assert!(late < early + MIB / 2, "from {early} to {late} bytes");
}

#[test]
fn the_pairs_of_owned_messages_are_freed_after_their_queue_is_dropped() {
    let job = Job::new(Settings::SMALL, load(1, 0, 0, 1));
    assert_pairs_are_freed(&job, |first| {
        let (queue, client) = (job.server.register_queue(TaskId(first)).unwrap(), &job.clients[0]);
        (0..100).for_each(|source| client.send(TaskMessage::new(TaskId(source), queue.task(), "x")).unwrap());
        client.flush(DEADLINE).unwrap();
        drop(queue);
        wait_until("the client has heard", || client.stats().channels.is_empty());
    });
}

#[test]
fn the_pairs_of_owned_messages_are_freed_at_the_channel_limit() {
    let job = Job::new(Settings::SMALL, load(0, 0, 0, 1));
    let server = job.receiving.context.bind_with(loopback(), Settings::SMALL.server().max_channels(1000)).unwrap();
    let queue = server.register_queue(TaskId(0)).unwrap();
    let client = job.sending.context.connect_async(server.local_addr()).unwrap();
    let consumer = std::thread::spawn(move || while queue.recv().is_ok() {});
    assert_pairs_are_freed(&job, |first| {
        let send = |source| client.send_timeout(TaskMessage::new(TaskId(source), TaskId(0), "x"), DEADLINE).unwrap();
        (first..first + 100).for_each(send);
        client.flush(DEADLINE).unwrap();
    });
    server.close(DEADLINE).unwrap();
    consumer.join().unwrap();
}
