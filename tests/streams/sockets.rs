//! Streams over loopback.

use crate::in_use;
use crate::support::proxy::Proxy;
use crate::support::{DEADLINE, KIB, MIB, loopback, payload, wait_until};
use futures::FutureExt;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;
use taskwire::streams::{Error, Receiver, Request, Sender, Streams, StreamsConfig};
use taskwire::{Bytes, Context, ContextConfig, LinkConfig, LostReason, TaskId};

/// Well below every timeout that could end a wait by itself.
const SOON: Duration = Duration::from_secs(8);

struct Pair {
    context: Context,
    consumer: Streams,
    producer: Streams,
}

impl Pair {
    fn new() -> Self {
        Self::with(StreamsConfig::new(), StreamsConfig::new())
    }

    fn with(consumer: StreamsConfig, producer: StreamsConfig) -> Self {
        let context = Context::new().unwrap();
        let [consumer, producer] = [consumer, producer].map(|it| Streams::bind(&context, loopback(), it).unwrap());
        Self { context, consumer, producer }
    }

    /// The consumer has its answers sent to `front`, which is another port of its host.
    fn behind(front: SocketAddr) -> Self {
        let (pair, config) = (Self::new(), StreamsConfig::new().advertised_port(front.port()));
        Self { consumer: Streams::bind(&pair.context, (front.ip(), 0), config).unwrap(), ..pair }
    }

    #[track_caller]
    fn soon<T>(&self, future: impl Future<Output = T>) -> T {
        self.context.block_on(SOON, future).unwrap()
    }

    fn open(&self, request: impl Into<Bytes>, count: usize) -> Result<Vec<Receiver>, Error> {
        self.soon(self.consumer.open_async(self.producer.local_addr(), request, count))
    }

    fn accept(&self) -> Request {
        self.soon(self.producer.accept_async()).unwrap()
    }

    fn stream(&self) -> (Sender, Receiver) {
        let receiver = self.open("", 1).unwrap().remove(0);
        (self.accept().senders.remove(0), receiver)
    }

    /// Its messages, and how it ended.
    fn read(&self, receiver: &mut Receiver) -> (Vec<Bytes>, Result<(), Error>) {
        let mut messages = Vec::new();
        loop {
            match self.soon(receiver.recv_async()) {
                Ok(Some(message)) => messages.push(message),
                ending => return (messages, ending.map(drop)),
            }
        }
    }

    fn assert_nothing_is_left(&self) {
        wait_until("nothing is left", || in_use(&self.consumer) + in_use(&self.producer) == 0);
    }
}

/// Sends until the consumer's queue and the sender's buffer are both full.
fn fill(sender: &mut Sender, receiver: &Receiver) {
    wait_until("the stream is full", || {
        while let Some(sent) = sender.send_async(&[7; 8 * KIB]).now_or_never() {
            sent.unwrap();
        }
        receiver.queued_bytes() > 0 && sender.queued_bytes() > 0
    });
}

/// Leaves more than the consumer's process can hold, so that a close has to wait for its reader.
fn overfill(sender: &mut Sender, receiver: &Receiver) {
    wait_until("more is sent than any window holds", || {
        fill(sender, receiver);
        sender.queued_bytes() + receiver.queued_bytes() > 5 * MIB as u64
    });
}

#[test]
fn the_handles_and_their_futures_cross_threads() {
    fn shared<T: Send + Sync>(_: &T) {}
    fn sent<T: Send>(_: T) {}
    let pair = Pair::new();
    let (mut sender, mut receiver) = pair.stream();
    shared(&(&pair.consumer, &sender, &receiver));
    sent((
        pair.consumer.open_async(pair.producer.local_addr(), "", 1),
        pair.consumer.accept_async(),
        pair.consumer.close_async(),
    ));
    sent((receiver.recv_async(), sender.wait_closed_async(), sender.send_parts_async(&[])));
    sent(sender.fail_async(&[]));
}

#[test]
fn each_stream_ends_in_its_own_way() {
    let pair = Pair::with(StreamsConfig::new().map_client(|client| client.name("asker")), StreamsConfig::new());
    let mut receivers = pair.open("scan", 4).unwrap();
    let Request { payload: request, peer, mut senders, .. } = pair.accept();
    assert_eq!((&*request, peer.name()), (&b"scan"[..], "asker"));

    let messages = |stream| [0, 1, 300, MIB].map(|len| Bytes::from(payload(stream, 0, len)));
    for (stream, sender) in (0..).zip(&mut senders) {
        messages(stream).into_iter().for_each(|message| sender.send_parts(&[message]).unwrap());
    }
    let long_error = payload(9, 9, 100 * KIB);
    senders.remove(0).finish().unwrap();
    senders.remove(0).fail(&long_error).unwrap();
    senders.remove(0).fail(b"").unwrap();
    drop(senders);

    for (stream, receiver) in (0..4).zip(&mut receivers).rev() {
        let (received, ending) = pair.read(receiver);
        assert_eq!(received, messages(stream));
        assert!(received[2..].iter().all(|message| message.as_ptr().addr() % 64 == 0));
        for ending in [ending, receiver.recv().map(|more| assert_eq!(more, None))] {
            match (stream, ending) {
                (0, Ok(())) | (3, Err(Error::Lost { reason: LostReason::Abandoned, .. })) => {}
                (1, Err(Error::Failed(error))) => assert_eq!(error, long_error),
                (2, Err(Error::Failed(error))) => assert_eq!(error, ""),
                other => panic!("{other:?}"),
            }
        }
    }
    pair.assert_nothing_is_left();
}

#[test]
fn a_request_can_be_as_large_as_a_message_and_a_larger_one_harms_no_other() {
    let pair = Pair::with(StreamsConfig::new(), StreamsConfig::new().link(LinkConfig::new().max_message_size(MIB)));
    let refused = pair.open(vec![0; MIB + 1], 1);
    assert!(matches!(refused, Err(Error::Local(taskwire::Error::TooLarge { limit: MIB, .. }))), "{refused:?}");
    let _receivers = pair.open(payload(1, 1, MIB), 2).unwrap();
    let request = pair.accept();
    assert!(request.payload == payload(1, 1, MIB) && request.senders.len() == 2);
    assert_eq!(request.senders[0].max_message_size(), MIB);
}

#[test]
fn a_producer_that_dies_before_it_answers_is_named() {
    let pair = Pair::new();
    let (context, reactor) = Context::manual().unwrap();
    let doomed = Streams::bind(&context, loopback(), StreamsConfig::new()).unwrap();
    let (address, mut reactor) = (doomed.local_addr(), reactor);
    let mut open = Box::pin(pair.consumer.open_async(address, "scan", 1));
    let mut receivers = None;
    wait_until("the request is queued", || {
        reactor.turn(Some(Duration::ZERO)).unwrap();
        receivers = open.as_mut().now_or_never();
        receivers.is_some()
    });
    drop(reactor);
    match pair.read(&mut receivers.unwrap().unwrap()[0]) {
        (messages, Err(Error::Lost { peer, .. })) => assert!(messages.is_empty() && peer == address.to_string()),
        other => panic!("{other:?}"),
    }
    pair.assert_nothing_is_left();
}

#[test]
fn a_successor_under_the_same_name_ends_the_old_streams_and_gets_the_new_requests() {
    let (pair, successor) = (Pair::new(), Pair::new());
    let old_address = Proxy::to(pair.producer.local_addr());
    let address = Arc::new(Mutex::new(old_address.address()));
    let shared = address.clone();
    let config = ContextConfig::new().resolver(move |_| Ok(vec![*shared.lock().unwrap()]));
    let consumer = Streams::bind(&Context::new_with(config).unwrap(), loopback(), StreamsConfig::new()).unwrap();
    let open = |request| pair.soon(consumer.open_async("producer.invalid:1", request, 1)).unwrap().remove(0);
    let mut old = open("old");

    // The old address does not refuse, and so proves nothing.
    *address.lock().unwrap() = successor.producer.local_addr();
    old_address.set_target(None);
    old_address.cut();
    assert!(matches!(pair.read(&mut old).1, Err(Error::Lost { reason: LostReason::ServerRestarted, .. })));
    let _new = open("new");
    assert_eq!(successor.accept().payload, "new");
}

#[test]
fn another_producer_of_the_same_name_ends_nothing_while_the_name_lists_the_first() {
    let (pair, other) = (Pair::new(), Pair::new());
    let [own, second] = [&pair, &other].map(|it| Proxy::to(it.producer.local_addr()));
    let addresses = vec![own.address(), second.address()];
    let config = ContextConfig::new().resolver(move |_| Ok(addresses.clone()));
    let consumer = Streams::bind(&Context::new_with(config).unwrap(), loopback(), StreamsConfig::new()).unwrap();
    let mut receiver = pair.soon(consumer.open_async("producer.invalid:1", "", 1)).unwrap().remove(0);

    own.set_target(None);
    own.cut();
    wait_until("the other has answered twice", || second.connections_accepted() > 2);
    own.set_target(Some(pair.producer.local_addr()));
    wait_until("the session is resumed", || consumer.stats()[1].resumes > 0);
    assert!(receiver.recv_async().now_or_never().is_none());
}

#[test]
fn a_producer_learns_at_once_of_a_cancellation_at_any_stage() {
    let pair = Pair::new();
    drop(pair.open("before it is accepted", 1).unwrap());
    let early = pair.accept().senders.remove(0);
    let (idle, _) = pair.stream();
    let (mut blocked, receiver) = pair.stream();
    fill(&mut blocked, &receiver);
    drop(receiver);

    for mut sender in [early, idle, blocked] {
        assert!(matches!(sender.wait_closed(SOON), Err(Error::Cancelled)));
        assert!(matches!(sender.send(b"row"), Err(Error::Cancelled)));
        assert!(matches!(sender.finish(), Err(Error::Cancelled)));
    }
    pair.assert_nothing_is_left();
}

#[test]
fn a_later_query_never_reads_a_cancelled_ones_rows() {
    let pair = Pair::new();
    drop(pair.open("old", 1).unwrap());
    let mut new = pair.open("new", 1).unwrap();
    for Request { payload, mut senders, .. } in [pair.accept(), pair.accept()] {
        _ = senders[0].send(&payload).and_then(|()| senders.remove(0).finish());
    }
    assert!(matches!(pair.read(&mut new[0]), (messages, Ok(())) if messages == ["new"]));
}

#[test]
fn a_limit_fails_no_close_and_no_shutdown() {
    for closes in [true, false] {
        let pair = Pair::new();
        let [(mut finished, first), (mut unfinished, second), (mut other, mut third)] = [(); 3].map(|()| pair.stream());
        fill(&mut finished, &first);
        fill(&mut unfinished, &second);
        finished.finish().unwrap();
        drop((first, second));
        other.send(b"all of it").and_then(|()| other.finish()).unwrap();
        assert!(matches!(unfinished.wait_closed(SOON), Err(Error::Cancelled)));
        if closes {
            pair.producer.close(DEADLINE).unwrap()
        }
        assert!(matches!(pair.read(&mut third), (messages, Ok(())) if messages == ["all of it"]));
        pair.context.shutdown(DEADLINE).unwrap();
    }
}

#[test]
fn a_stalled_stream_holds_up_no_other_and_cuts_lose_nothing() {
    let relay = Proxy::without_target();
    let pair = Pair::behind(relay.address());
    relay.set_target(Some(pair.consumer.local_addr()));
    let mut receivers = pair.open("", 2).unwrap();
    let mut senders = pair.accept().senders;
    fill(&mut senders[0], &receivers[0]);

    let mut sender = senders.remove(1);
    let producer = thread::spawn(move || {
        (0..400).try_for_each(|index| sender.send(&payload(1, index, 50 * KIB))).and_then(|()| sender.finish())
    });
    for index in 0..400 {
        if index % 100 == 0 {
            relay.cut();
        }
        assert_eq!(pair.soon(receivers[1].recv_async()).unwrap().unwrap(), payload(1, index, 50 * KIB));
    }
    assert_eq!(receivers[1].recv().unwrap(), None);
    producer.join().unwrap().unwrap();
    assert!(relay.connections_accepted() > 1);
}

#[test]
fn waiting_requests_are_bounded_and_those_that_were_queued_keep_their_order() {
    let pair = Pair::new();
    let open = |number: usize| pair.consumer.open_async(pair.producer.local_addr(), number.to_string(), 1);
    let mut queued = 0;
    while let Ok(receivers) =
        pair.context.block_on(Duration::from_millis(if queued < 200 { 8000 } else { 200 }), open(queued))
    {
        drop(receivers.unwrap());
        queued += 1;
        assert!(queued < 250);
    }
    assert!(queued >= 200);
    pair.assert_nothing_is_left();

    // The one that was given up is never seen, and all those that wait are let in.
    let waiting = futures::future::try_join_all((1000..1300).map(open));
    let accepting = async {
        let mut seen = Vec::new();
        while seen.len() < queued + 300 {
            seen.push(pair.producer.accept_async().await.unwrap().payload);
        }
        seen[queued..].sort();
        assert!(seen.into_iter().eq((0..queued).chain(1000..1300).map(|number| number.to_string())));
    };
    pair.context.block_on(DEADLINE, futures::future::join(waiting, accepting)).unwrap().0.unwrap();
}

#[test]
fn calls_that_are_no_longer_polled_hold_up_no_other() {
    let pair = Pair::new();
    let mut opens = [0, 1].map(|_| Box::pin(pair.consumer.open_async(pair.producer.local_addr(), "parked", 1)));
    let mut accepts = [0, 1].map(|_| Box::pin(pair.producer.accept_async()));
    accepts.iter_mut().for_each(|accept| assert!(accept.now_or_never().is_none()));
    // A quick connection can let one through.
    let through: Vec<_> = opens.iter_mut().filter_map(FutureExt::now_or_never).collect();
    let _receivers = pair.open("third", 1).unwrap();
    through.iter().for_each(|_| assert_eq!(pair.accept().payload, "parked"));
    assert_eq!(pair.accept().payload, "third");
}

#[test]
fn requests_that_are_too_large_for_the_budget_all_get_through_together() {
    let pair = Pair::with(StreamsConfig::new().map_client(|client| client.budget(MIB)), StreamsConfig::new());
    let requests = [5, 6, 7].map(|size| payload(1, 0, size * MIB));
    let opens = requests.iter().map(|it| pair.consumer.open_async(pair.producer.local_addr(), it.clone(), 1));
    let accepts = requests.iter().map(|_| pair.producer.accept_async());
    let both = futures::future::try_join(futures::future::try_join_all(opens), futures::future::try_join_all(accepts));
    let (_, accepted) = pair.context.block_on(DEADLINE, both).unwrap().unwrap();
    assert!(requests.iter().all(|request| accepted.iter().any(|it| it.payload == *request)));
}

#[test]
fn a_consumer_asks_over_the_version_of_ip_on_which_it_can_be_answered() {
    // Without IPv6 there is nothing to choose.
    let Ok(decoy) = TcpListener::bind("[::1]:0") else { return };
    let pair = Pair::new();
    let addresses = vec![decoy.local_addr().unwrap(), pair.producer.local_addr()];
    let context = Context::new_with(ContextConfig::new().resolver(move |_| Ok(addresses.clone()))).unwrap();
    let consumer = Streams::bind(&context, loopback(), StreamsConfig::new()).unwrap();
    context.block_on(DEADLINE, consumer.open_async("producer.invalid:1", "", 1)).unwrap().unwrap();
    decoy.set_nonblocking(true).unwrap();
    assert!(decoy.accept().is_err(), "it has dialled over IPv6");
}

#[test]
fn many_threads_open_and_accept_at_once() {
    let pair = Pair::new();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Ok(Request { payload, senders, .. }) = pair.producer.accept() {
                    senders.into_iter().for_each(|sender| sender.fail(&payload).unwrap());
                }
            });
        }
        let ask = |thread: usize| {
            for request in (0..100).map(|number| format!("{thread} {number}")) {
                for mut receiver in pair.open(request.clone(), 1 + thread).unwrap() {
                    assert!(matches!(pair.read(&mut receiver).1, Err(Error::Failed(echo)) if echo == request));
                }
            }
        };
        let outcomes = [0, 1, 2].map(|thread| scope.spawn(move || ask(thread))).map(|thread| thread.join());
        pair.producer.close(DEADLINE).unwrap();
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

#[test]
fn a_consumer_that_cannot_be_dialled_is_told_so() {
    // The port belongs to another process, which must not get the answers either.
    let stranger = Pair::new();
    let pair = Pair::behind(stranger.consumer.local_addr());
    let (_own_sender, own) = stranger.stream();
    let producer = pair.producer.clone();
    // It may find out before it has accepted the request, or even before that is sent.
    let server = thread::spawn(move || {
        while let Ok(mut request) = producer.accept() {
            _ = request.senders[0].send(b"row");
            assert!(matches!(request.senders[0].wait_closed(SOON), Err(Error::Lost { .. })));
        }
    });
    let error = pair.open("", 1).and_then(|mut receivers| pair.read(&mut receivers[0]).1).unwrap_err();
    assert!(error.to_string().contains("its answers cannot reach 127."), "{error}");
    wait_until("the producer has let go", || in_use(&pair.producer) == 0 && pair.producer.stats().len() == 1);
    pair.producer.close(DEADLINE).unwrap();
    server.join().unwrap();
    assert_eq!(own.queued_bytes(), 0);
}

#[test]
fn a_consumer_that_is_not_admitted_fails_to_open() {
    let choosy = StreamsConfig::new().map_server(|server| server.admit(|peer, _, _| peer.name() == "friend"));
    let pair = Pair::with(StreamsConfig::new(), choosy.clone());
    assert!(matches!(pair.open("", 1), Err(Error::Lost { reason: LostReason::NotAdmitted, .. })));

    // What it has asked for is welcome, whoever sends it.
    let pair = Pair::with(choosy, StreamsConfig::new());
    let (sender, mut receiver) = pair.stream();
    sender.finish().unwrap();
    assert!(pair.read(&mut receiver).1.is_ok());
}

#[test]
fn the_limit_on_open_streams_fails_only_the_call_that_passes_it() {
    let pair = Pair::with(StreamsConfig::new().map_server(|server| server.max_channels(8)), StreamsConfig::new());
    for count in [0, 16_385] {
        assert!(matches!(pair.open("", count), Err(Error::Local(taskwire::Error::InvalidSetting { .. }))));
    }
    let mut receivers = pair.open("", 7).unwrap();
    assert!(matches!(pair.open("", 2), Err(Error::Local(taskwire::Error::Lost(LostReason::ChannelLimit)))));
    receivers.extend(pair.open("", 1).unwrap());
    [pair.accept(), pair.accept()].into_iter().flat_map(|it| it.senders).for_each(|it| it.finish().unwrap());
    assert!(receivers.iter_mut().rev().all(|receiver| pair.read(receiver).1.is_ok()));
    pair.open("", 8).unwrap();
}

#[test]
fn cancelled_requests_beyond_the_limit_harm_no_live_stream() {
    let (context, mut reactor) = Context::manual().unwrap();
    let config = StreamsConfig::new().map_server(|server| server.max_channels(8).max_sessions(2));
    let [consumer, producer] = [(); 2].map(|()| Streams::bind(&context, loopback(), config.clone()).unwrap());
    let mut open = |count| reactor.block_on(consumer.open_async(producer.local_addr(), "", count)).unwrap().unwrap();
    let mut live = open(1);
    (0..5).for_each(|_| drop(open(7)));
    let mut sender = reactor.block_on(producer.accept_async()).unwrap().unwrap().senders.remove(0);
    sender.send(b"first").unwrap();
    reactor.block_on(live[0].recv_async()).unwrap().unwrap();

    // No turn lies between these, so no refusal can come back.
    let cancelled: Vec<_> = (0..5).map(|_| producer.accept_async().now_or_never().unwrap().unwrap()).collect();
    for sender in cancelled.iter().flat_map(|request| &request.senders) {
        assert!(matches!(reactor.block_on(sender.wait_closed_async()).unwrap(), Err(Error::Cancelled)));
    }
    sender.finish().unwrap();
    assert!(matches!(reactor.block_on(live[0].recv_async()).unwrap(), Ok(None)));
}

#[test]
fn another_client_cannot_write_to_a_stream_or_end_it() {
    let pair = Pair::new();
    let mut receiver = pair.open("", 1).unwrap().remove(0);
    let task = pair.consumer.stats()[0].tasks[1].task;
    let stranger = pair.context.connect_async(pair.consumer.local_addr()).unwrap();
    let mut channel = stranger.channel(TaskId(0), task).unwrap();
    channel.send(b"forged").unwrap();
    channel.finish().unwrap();
    taskwire::IConnection::close(&stranger, DEADLINE).unwrap();
    let mut sender = pair.accept().senders.remove(0);
    sender.send(b"real").and_then(|()| sender.finish()).unwrap();
    assert!(matches!(pair.read(&mut receiver), (messages, Ok(())) if messages == ["real"]));
}

#[test]
fn two_processes_with_unread_streams_from_each_other_can_close_at_once() {
    let there = Pair::new();
    let back =
        Pair { context: there.context.clone(), consumer: there.producer.clone(), producer: there.consumer.clone() };
    let _unread = [&there, &back].map(|pair| {
        let (mut sender, receiver) = pair.stream();
        overfill(&mut sender, &receiver);
        sender.finish().unwrap();
        receiver
    });
    let (near, far) = there.soon(futures::future::join(there.consumer.close_async(), there.producer.close_async()));
    near.and(far).unwrap();
}

#[test]
fn a_client_that_sends_no_proper_requests_is_dismissed() {
    let pair = Pair::new();
    for has_marker in [true, false] {
        let client = pair.context.connect_async(pair.producer.local_addr()).unwrap();
        let mut channel = client.channel(TaskId(0), TaskId(0)).unwrap();
        if has_marker { channel.send_marker(b"short") } else { channel.send(b"no header") }.unwrap();
        channel.flush(DEADLINE).unwrap();
        pair.stream();
        assert!(matches!(client.wait_closed(SOON), Err(taskwire::Error::Lost(LostReason::Violation(_)))));
    }
}

#[test]
fn closing_or_dropping_delivers_what_has_ended_and_fails_the_rest() {
    for closes in [true, false] {
        let mut pair = Pair::new();
        let [(mut ended, mut first), (mut open, mut second)] = [(); 2].map(|()| pair.stream());
        let mut waiting = pair.open("", 1).unwrap();
        overfill(&mut ended, &first);
        ended.finish().unwrap();
        let (address, newcomer) = (pair.producer.local_addr(), Pair::new());
        let producer = std::mem::replace(&mut pair.producer, pair.consumer.clone());
        let closer = thread::spawn(move || if closes { producer.close(DEADLINE) } else { Ok(()) });

        assert!(matches!(pair.read(&mut second).1, Err(Error::Lost { .. })));
        assert!(matches!(open.send(b"late"), Err(Error::Local(taskwire::Error::Closed))));
        // The close waits for the first stream, so none of these may wait for the close.
        let is_closed = |error| matches!(error, Error::Lost { reason: LostReason::ServerClosed, .. });
        assert!(pair.read(&mut waiting[0]).1.is_err_and(is_closed));
        for consumer in [&pair.consumer, &newcomer.consumer] {
            let late = pair.soon(consumer.open_async(address, "late", 1));
            assert!(late.and_then(|mut receivers| pair.read(&mut receivers[0]).1).is_err_and(is_closed));
        }
        assert!(pair.read(&mut first).1.is_ok());
        closer.join().unwrap().unwrap();
    }
}

#[test]
fn a_close_that_times_out_is_no_clean_end() {
    let pair = Pair::new();
    let (mut sender, mut receiver) = pair.stream();
    fill(&mut sender, &receiver);
    sender.finish().unwrap();
    assert!(matches!(pair.producer.close(Duration::ZERO), Err(Error::Local(taskwire::Error::TimedOut))));
    assert!(matches!(pair.read(&mut receiver).1, Err(Error::Lost { .. })));
    assert!(pair.producer.close(DEADLINE).is_err(), "a second close hides the loss");
    assert!(matches!(pair.producer.accept(), Err(Error::Local(taskwire::Error::Closed))));
    assert!(matches!(
        pair.producer.open(pair.consumer.local_addr(), "", 1),
        Err(Error::Local(taskwire::Error::Closed))
    ));
}
