//! A server, with one client that sends anything and one that must not suffer for it.

use super::codec::{broken_rule, data, decode_link, frames, link};
use super::invent::{self, MAX_MESSAGE_SIZE, WINDOW};
use super::{Reached, name_of};
use crate::calls::once;
use crate::dice::Dice;
use std::io::{Read, Write};
use std::task::Poll;
use std::time::Duration;
use taskwire::internals::network::{Network, Path, Shape, Socket};
use taskwire::internals::wire::{
    Ask, ChannelNumber, FrameKind, Hello, LinkMessage, MAGIC, Payment, Record, Seq, Ticket, Welcome,
};
use taskwire::{
    ClientConfig, Delivery, IConnection, LinkConfig, Marker, QueueConfig, Server, ServerConfig, TaskId, TaskQueue,
};

const BUDGET: usize = 128 * 1024;
const MAX_CHANNELS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(2);
const TASKS: usize = 3;
/// The server does not admit it as a source.
const BARRED: TaskId = TaskId(3);
const NAME: &str = "stranger";
const BYSTANDER: TaskId = TaskId(100);

/// The client that the input plays.
#[derive(Default)]
struct Stranger {
    path: Path,
    socket: Option<Socket>,
    connections: u64,
    session: u128,
    /// Its server's, once it has had a welcome.
    incarnation: Option<u64>,
    /// How many places it has asked for in order.
    asked: u64,
    seq: Seq,
    heard: Vec<u8>,
    reached: Reached,
}

impl Stranger {
    fn write(&mut self, bytes: &[u8]) {
        self.socket.iter_mut().for_each(|socket| _ = socket.write(bytes));
    }

    fn read(&mut self) {
        self.socket.iter_mut().for_each(|socket| _ = socket.read_to_end(&mut self.heard));
    }

    /// Whatever it has been told, a server writes well-formed frames.
    fn hang_up(&mut self) {
        // The bytes left unread decide how the server sees the hang-up, so this reads no more of them.
        let (frames, error) = frames(&std::mem::take(&mut self.heard), usize::MAX);
        assert_eq!(error, None, "the server wrote a malformed frame");
        for (kind, body) in frames {
            if kind == FrameKind::Welcome {
                Welcome::decode(&body).unwrap();
                continue;
            }
            for message in decode_link(&body).unwrap() {
                self.reached.extend(broken_rule(&message));
                if let LinkMessage::Refuse { reason, .. } | LinkMessage::Goodbye(Some(reason)) = &message {
                    self.reached.insert(name_of(reason));
                }
                self.reached.insert(match message {
                    LinkMessage::Places(_, places) if places.is_refused => "a refused request".into(),
                    LinkMessage::Grant(_, grant) if grant.is_retired => "a retired channel".into(),
                    _ => name_of(&message),
                });
            }
        }
        self.socket = None;
    }

    fn dial(&mut self, network: &mut Network) {
        self.hang_up();
        self.socket = network.connect_bare(&self.path);
        self.connections += 1;
        self.write(&MAGIC);
    }

    fn greet(&mut self, network: &mut Network, hello: &Hello) {
        self.dial(network);
        self.write(&hello.encode().to_vec());
        network.run_for(Duration::ZERO);
        self.read();
        if let Some((FrameKind::Welcome, body)) = frames(&self.heard, usize::MAX).0.first() {
            let welcome = Welcome::decode(body).unwrap();
            if self.session == hello.session && hello.resume.is_none() && welcome.received > Seq(0) {
                self.reached.insert("a session found after a lost welcome".into());
            }
            (self.session, self.incarnation, self.seq) = (hello.session, Some(welcome.incarnation), welcome.received);
        }
    }

    /// Asks for a new session. With a name it is the successor of the earlier ones.
    fn start(&mut self, network: &mut Network, name: &str) {
        self.greet(network, &Hello { name: name.into(), ..invent::plain_hello(self.connections.into(), 0, None) });
    }

    /// Goes back to its session, perhaps as if the welcome had been lost.
    fn resume(&mut self, network: &mut Network, was_welcomed: bool) {
        let incarnation = self.incarnation.filter(|_| was_welcomed);
        self.greet(network, &invent::plain_hello(self.session, self.connections + 1, incarnation));
    }

    /// Asks for a place, and uses it without waiting for the answer.
    fn open(&mut self, channel: ChannelNumber, dice: &mut Dice<'_>) {
        let (target, tenure, credit) = (invent::task(dice), invent::tenure(dice), dice.pick(&[0, WINDOW as u64]));
        let wanted = self.asked + dice.pick(&[1, 1, 3]);
        let source = dice.pick(&[TaskId(0), TaskId(0), TaskId(1), BARRED]);
        let ask = Ask { spent: self.asked, wanted, unfinished: 1, next: source };
        self.asked = ask.wanted;
        self.send(&[Record::Ask(target, ask), Record::Open { channel, source, target, tenure, credit }]);
    }

    fn send(&mut self, records: &[Record<'_>]) {
        self.seq = self.seq.next();
        self.write(&data(self.seq, records).to_vec());
    }

    /// Some of the steps of a message in fragments. Chance would seldom make their lengths agree.
    fn send_large(&mut self, dice: &mut Dice<'_>, network: &mut Network) {
        let (channel, len) = (invent::channel(dice), dice.pick(&[2 * WINDOW, WINDOW / 2, MAX_MESSAGE_SIZE]));
        let half = Record::Fragment { channel, bytes: &invent::ZEROES[..len / 2] };
        let signals =
            [Record::Urgent { channel, payload: &invent::ZEROES[..WINDOW] }, Record::Progress { channel, time: 1 }];
        let steps = [
            Record::Blocked { channel, ticket: Ticket(1), len, backlog: len as u64 },
            Record::Begin { channel, len, payment: dice.pick(&[Payment::Reservation, Payment::Credit]) },
            half.clone(),
            half,
        ];
        if !dice.one_in(2) {
            self.open(channel, dice);
        }
        for step in steps.into_iter().skip(dice.index(3)).take(4 - dice.index(4)) {
            self.send(&[step]);
            if dice.one_in(8) {
                self.send(&[dice.pick(&signals)]);
            }
            network.run_for(Duration::ZERO);
        }
    }

    /// Signals among data on one channel, which chance would seldom keep within its credit.
    fn send_signals(&mut self, dice: &mut Dice<'_>) {
        let channel = invent::channel(dice);
        if !dice.one_in(2) {
            self.open(channel, dice);
        }
        for _ in 0..dice.size(1..=8) {
            let payload = &invent::ZEROES[..dice.pick(&[1, 400, WINDOW])];
            let records = [
                Record::Segment { channel, run: payload },
                Record::Urgent { channel, payload },
                Record::Progress { channel, time: 1 },
                Record::Marker { channel, payload },
            ];
            self.send(&[dice.pick(&records)]);
        }
    }

    fn act(&mut self, dice: &mut Dice<'_>, network: &mut Network) {
        match dice.index(16) {
            8 => self.send_large(dice, network),
            7 => self.send_signals(dice),
            5 | 6 => self.open(invent::channel(dice), dice),
            0..=4 => {
                let records: Vec<_> = (0..dice.pick(&[1, 1, 2, 3])).map(|_| invent::record(dice)).collect();
                self.send(&records);
            }
            9 => self.write(&data(Seq(invent::number(dice)), &[invent::record(dice)]).to_vec()),
            10 => self.write(&link(&[invent::control(dice)]).to_vec()),
            11 => self.write(&invent::garbage(dice)),
            12 => self.resume(network, !dice.one_in(4)),
            13 => self.start(network, dice.pick(&[NAME, NAME, ""])),
            14 => {
                let hello = invent::hello(dice);
                self.greet(network, &Hello { resume: hello.resume.or(self.incarnation), ..hello });
            }
            _ if dice.one_in(2) => self.dial(network),
            _ => self.hang_up(),
        }
    }
}

/// The consumers of the tasks that the stranger sends to.
struct Consumers {
    queues: [Option<TaskQueue>; TASKS],
    markers: Vec<Marker>,
    reached: Reached,
}

impl Consumers {
    fn register(&mut self, task: usize, server: &Server) {
        let config = match task {
            0 => QueueConfig::new().capacity(4 * WINDOW),
            1 => QueueConfig::new().capacity(4 * WINDOW).target_delay(Duration::from_millis(100)),
            _ => QueueConfig::new(),
        };
        self.queues[task].get_or_insert_with(|| server.register_queue_with(TaskId(task as u32), config).unwrap());
    }

    fn take(&mut self, task: usize) -> bool {
        let Some(Ok(delivery)) = self.queues[task].as_ref().map(TaskQueue::try_recv) else {
            return false;
        };
        assert_ne!(delivery.source(), BARRED, "what is not admitted was delivered");
        match delivery {
            Delivery::Batch(batch) => {
                assert!(batch.len() > 0 && batch.iter().count() == batch.len(), "a batch miscounts its messages");
                assert!(batch.messages().zip(&batch).take(8).all(|(owned, borrowed)| owned.payload() == borrowed));
            }
            Delivery::Marker(marker) => self.markers.push(marker),
            Delivery::Urgent(urgent) => {
                let view = urgent.overtaken();
                assert_eq!(view.iter().count(), view.len(), "a view miscounts its messages");
                assert!(view.markers().all(|(in_front, _)| in_front <= view.len()), "a marker lies beyond its view");
                self.reached.extend((!view.is_empty()).then(|| "an urgent marker that passed messages".into()));
            }
            Delivery::Progress(_) => _ = self.reached.insert("Progress".into()),
            _ => {}
        }
        true
    }
}

fn check_bounds(server: &Server) {
    let stats = server.stats();
    assert!(stats.channels.len() <= MAX_CHANNELS, "too many channels: {stats:?}");
    assert!(stats.borrowed_bytes <= (BUDGET + TASKS * MAX_MESSAGE_SIZE) as u64, "above the budget: {stats:?}");
    let held = stats.channels.iter().map(|channel| channel.queued_bytes + channel.credit);
    let above_floors: u64 = held.map(|held| held.saturating_sub(WINDOW as u64 + 5)).sum();
    assert!(above_floors <= stats.borrowed_bytes, "memory is not on loan: {stats:?}");
}

/// Whatever a client sends, the server keeps its bounds, serves others, and gets everything back afterwards.
pub fn server_session(input: &[u8]) -> Reached {
    let (dice, mut network) = (&mut Dice::Scripted(input), Network::new(0));
    let link = LinkConfig::new().max_message_size(MAX_MESSAGE_SIZE);
    let link = link.handshake_timeout(TIMEOUT).silence_timeout(TIMEOUT).session_timeout(TIMEOUT);
    let config = ServerConfig::new().link(link).guaranteed_window(WINDOW).budget(BUDGET).max_channels(MAX_CHANNELS);
    let config = config.admit(|_, source, _| source != BARRED).max_channels_per_peer(MAX_CHANNELS - 1);
    let config = config.budget_per_peer(BUDGET / 2);
    let server = network.bind(config).unwrap();
    let mut consumers = Consumers { queues: Default::default(), markers: Vec::new(), reached: Reached::new() };
    (0..2).for_each(|task| consumers.register(task, &server));

    let shape = Shape { latency: Duration::ZERO, capacity: 1 << 20, longest_transfer: None };
    let queue = server.register_queue(BYSTANDER).unwrap();
    let bystander = network.connect(ClientConfig::new(), &Path::new(shape)).unwrap();
    let mut channel = bystander.channel(BYSTANDER, BYSTANDER).unwrap();
    let mut exchange = |network: &mut Network, payload: &'static [u8]| {
        channel.try_send(payload).unwrap();
        network.run_for(Duration::ZERO);
        let Ok(Delivery::Batch(batch)) = queue.try_recv() else { panic!("another client was held up") };
        assert!(batch.iter().eq([payload]));
    };
    exchange(&mut network, b"before");

    let mut stranger = Stranger { path: Path::new(shape), ..Stranger::default() };
    stranger.start(&mut network, dice.pick(&[NAME, NAME, ""]));
    assert!(stranger.incarnation.is_some(), "the handshake failed");
    while !dice.is_spent() {
        match dice.index(16) {
            0..=8 => stranger.act(dice, &mut network),
            9 | 10 => _ = consumers.take(dice.index(TASKS)),
            11 => consumers.markers.clear(),
            12 => assert!(server.control_queue().try_recv().ok().is_none_or(|message| message.source() != BARRED)),
            13 if dice.one_in(2) => consumers.queues[dice.index(TASKS)] = None,
            13 => consumers.register(dice.index(TASKS), &server),
            14 => network.run_for(dice.millis(&[30, 110, 250, 2100])),
            _ if dice.one_in(8) => _ = server.evict(NAME),
            _ => stranger.read(),
        }
        network.run_for(Duration::ZERO);
        check_bounds(&server);
    }
    exchange(&mut network, b"after");
    channel.finish().unwrap();

    stranger.read();
    stranger.hang_up();
    _ = once(bystander.close_async());
    network.run_for(3 * TIMEOUT);
    assert!(
        matches!(once(bystander.close_async()), Poll::Ready(Ok(()))) && bystander.stats().resumes == 0,
        "another client suffered"
    );
    assert!(matches!(queue.try_recv(), Ok(Delivery::End(_))));
    for task in 0..TASKS {
        consumers.register(task, &server);
        consumers.markers.clear();
        while consumers.take(task) {
            consumers.markers.clear();
        }
    }
    let stats = server.stats();
    let is_empty = stats.channels.is_empty();
    assert!(is_empty && stats.borrowed_bytes + stats.sessions + stats.connections == 0, "not given back: {stats:?}");
    &stranger.reached | &consumers.reached
}
