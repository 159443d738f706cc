//! Today's server against the released client's frames.

use crate::decoder::{Account, ClientLog, Entry, Frame, Item, Meaning, Pair, ServerLog, kind, link, record};
use crate::recording::{self, Line, Socket, lines};
use crate::scripts::{self, OTHER_TARGET, TARGET};
use crate::support::{DEADLINE, KIB, MIB, serve};
use std::collections::BTreeMap;
use std::net::TcpStream;
use std::time::Duration;
use taskwire::{Delivery, IConnection, LostReason, QueueConfig, Server, ServerConfig, TaskId, TaskQueue};

const SERVER_CLOSED: u64 = 3;

fn window(bytes: usize) -> ServerConfig {
    ServerConfig::new().link(scripts::link()).guaranteed_window(bytes).max_window(bytes).budget(0)
}

fn pair(source: TaskId, target: TaskId) -> Pair {
    (source.0.into(), target.0.into())
}

struct Worker {
    server: Server,
    queues: Vec<TaskQueue>,
    delivered: BTreeMap<Pair, Vec<Item>>,
}

impl Worker {
    fn new(config: ServerConfig, queue: QueueConfig) -> Self {
        let (_, server) = serve(config);
        let queues = [TARGET, OTHER_TARGET].map(|task| server.register_queue_with(task, queue.clone()).unwrap());
        Self { server, queues: queues.into(), delivered: BTreeMap::new() }
    }

    fn take_all(&mut self) {
        for queue in &self.queues {
            while let Ok(delivery) = queue.try_recv() {
                let (source, items) = match delivery {
                    Delivery::Batch(it) => (it.source(), it.iter().map(|it| Item::Message(it.to_vec())).collect()),
                    Delivery::Marker(it) => (it.source(), vec![Item::Marker(it.payload().to_vec())]),
                    Delivery::End(it) => (it.source(), vec![Item::End(0)]),
                    Delivery::Lost(it) => match it.reason() {
                        LostReason::Abandoned => (it.source(), vec![Item::End(1)]),
                        LostReason::ServerClosed => (it.source(), vec![Item::End(SERVER_CLOSED)]),
                        other => panic!("a channel was lost: {other}"),
                    },
                    #[allow(unreachable_patterns, reason = "deliveries may grow")]
                    other => panic!("{other:?}"),
                };
                self.delivered.entry(pair(source, queue.task())).or_default().extend(items);
            }
        }
    }

    /// Does what made the released server send this message.
    fn provoke(&mut self, message: &Entry) {
        match message.tag {
            link::RELEASE => self.take_all(),
            link::REFUSE => {
                self.take_all();
                self.queues.retain(|queue| queue.task() != TARGET);
            }
            link::GOODBYE => _ = self.server.close(Duration::ZERO),
            _ => {}
        }
    }

    /// Sends each of the client's frames once today's server has allowed it, and has answered those before it as the
    /// released one did. Returns what the client said.
    fn play_client(&mut self, recording: &str) -> Meaning {
        let mut socket = Socket::new(TcpStream::connect(self.server.local_addr()).unwrap());
        let (mut client, mut today) = (ClientLog::default(), ServerLog::default());
        for Line { is_from_client, bytes, frame } in lines(recording) {
            if is_from_client {
                client.add(&frame);
                while !today.covers(&client) || !has_first_credit(&today, &frame) {
                    today.add(&socket.read("credit"));
                }
                socket.write(&bytes);
            } else if frame.kind == kind::WELCOME {
                let welcome = socket.read_first();
                assert_eq!(welcome.kind, kind::WELCOME);
                let (numbers, recorded) = (&welcome.entries[0].numbers, &frame.entries[0].numbers);
                assert_eq!(numbers[..2], [1, 0], "the version and the features");
                // The others are the session's random key, and the window, which each test sets.
                [5, 6, 8, 9].into_iter().for_each(|at| assert_eq!(numbers[at], recorded[at], "field {at}"));
            } else {
                for message in &frame.entries {
                    self.provoke(message);
                    while !has_said(&today, message) {
                        today.add(&socket.read(&format!("{message:?}")));
                    }
                }
            }
        }
        socket.hang_up().iter().for_each(|frame| today.add(frame));
        let complaints = |log: &ServerLog| {
            let all = log.messages.iter().filter(|it| matches!(it.tag, link::REFUSE | link::GOODBYE));
            let mut all: Vec<_> = all.cloned().collect();
            all.dedup();
            all
        };
        let mut released = ServerLog::default();
        let answers = lines(recording).filter(|line| !line.is_from_client && line.frame.kind == kind::LINK);
        answers.for_each(|line| released.add(&line.frame));
        assert_eq!(complaints(&today), complaints(&released));
        client.meaning
    }

    /// Everything that the client said has to come out of the queues, and nothing else.
    fn check(mut self, recording: &str) {
        let control = self.server.control_queue();
        let said = self.play_client(recording);
        self.server.close(DEADLINE).unwrap();
        self.take_all();

        let mut expected = BTreeMap::new();
        for (pair, mut items) in said.channels.into_values() {
            if !matches!(items.last(), Some(Item::End(_) | Item::Dismiss)) {
                items.push(Item::End(SERVER_CLOSED));
            }
            items.retain(|item| !matches!(item, Item::Forfeit(_) | Item::Dismiss));
            expected.insert(pair, items);
        }
        assert!(!expected.is_empty());
        assert_eq!(self.delivered, expected);
        let control = std::iter::from_fn(|| control.try_recv().ok());
        let control: Vec<_> = control.map(|it| (pair(it.source(), it.target()), it.payload().to_vec())).collect();
        assert_eq!(control, said.control);
    }
}

/// Until its first credit a channel may only be opened, or ended as lost.
fn has_first_credit(server: &ServerLog, frame: &Frame) -> bool {
    let is_allowed = |it: &Entry| match it.tag {
        record::OPEN | record::CONTROL => true,
        record::END if it.numbers[1] != 0 => true,
        _ => server.limits.contains_key(&Account::Data(it.numbers[0])),
    };
    frame.kind != kind::DATA || frame.entries.iter().all(is_allowed)
}

/// How much credit to give, and when to recall it, is a server's own choice. Its other answers are not.
fn has_said(server: &ServerLog, message: &Entry) -> bool {
    match message.tag {
        link::ACK => server.acked >= message.numbers[0],
        link::PONG | link::GOODBYE | link::RESERVED | link::REFUSE | link::PAUSE | link::RELEASE => {
            server.messages.contains(message)
        }
        _ => true,
    }
}

#[test]
fn delivers_messages_markers_ends_and_control_messages() {
    Worker::new(window(256 * KIB), QueueConfig::new()).check(recording::TRAFFIC);
}

#[test]
fn reserves_room_for_a_message_above_the_window() {
    Worker::new(window(4 * KIB), QueueConfig::new()).check(recording::RESERVATION);
}

#[test]
fn sends_no_new_notice_from_a_queue_with_a_target_delay() {
    let queue = QueueConfig::new().target_delay(Duration::from_millis(100));
    Worker::new(window(4 * KIB), queue).check(recording::RESERVATION);
}

#[test]
fn takes_requests_for_credit_and_a_forfeit() {
    // The window covers all that the released server lent, so that the rules for loans are free to change.
    Worker::new(window(MIB), QueueConfig::new()).check(recording::RECALL);
}

#[test]
fn pauses_and_releases_the_client() {
    Worker::new(window(4 * KIB), QueueConfig::new().capacity(4 * KIB)).check(recording::PAUSE);
}

#[test]
fn refuses_a_channel_and_goes_on_after_its_dismissal() {
    Worker::new(window(4 * KIB), QueueConfig::new()).check(recording::REFUSAL);
}

#[test]
fn says_goodbye_when_it_closes() {
    Worker::new(window(4 * KIB), QueueConfig::new()).check(recording::SERVER_CLOSE);
}

#[test]
fn refuses_a_client_of_another_job() {
    let (_, server) = serve(ServerConfig::new().link(scripts::link().job("other")));
    let [hello, recorded] = &lines(recording::WRONG_JOB).collect::<Vec<_>>()[..] else { panic!("expected two frames") };
    let mut socket = Socket::new(TcpStream::connect(server.local_addr()).unwrap());
    socket.write(&hello.bytes);
    // The text is for people, and may change.
    let codes = |frame: &Frame| (frame.kind, frame.entries[0].tag, frame.entries[0].numbers.clone());
    assert_eq!(codes(&socket.read_first()), codes(&recorded.frame));
}
