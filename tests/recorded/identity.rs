//! Aborts against the released server, and the released client under `admit`, `evict` and `set_epoch`.
//!
//! That version shows the text of an outcome whose code it does not know, so each new one needs a text.

use crate::client::{accept, connect};
use crate::decoder::{ClientLog, Entry, Frame, Item, ServerLog, encode_link, kind, link, record};
use crate::recording::{self, Line, Socket, lines};
use crate::scripts::{self, TARGET};
use crate::support::{DEADLINE, serve};
use std::net::TcpStream;
use taskwire::{
    AsyncClient, Channel, Delivery, IConnection, LostReason, Outbound, Server, ServerConfig, TaskId, TaskQueue,
};

const WRONG_PEER: u64 = 6;
const ABORTED: u64 = 14;
const EVICTED: u64 = 15;
const NOT_ADMITTED: u64 = 16;

/// Reads up to the first entry with this tag in a frame of this kind.
fn read_until(socket: &mut Socket, (kind, tag): (u8, u8), mut note: impl FnMut(&Frame)) -> Entry {
    loop {
        let frame = socket.read(&format!("tag {tag} in a frame of kind {kind}"));
        note(&frame);
        if let Some(entry) = frame.entries.into_iter().find(|entry| frame.kind == kind && entry.tag == tag) {
            return entry;
        }
    }
}

#[track_caller]
fn assert_outcome(entry: &Entry, code: u64) {
    assert!(entry.numbers.last() == Some(&code) && !entry.blobs[0].is_empty(), "{entry:?}");
}

/// Today's client, which has sent one message on the released server's credit.
fn client_with_a_channel() -> (AsyncClient, Channel, Socket, ClientLog) {
    let (client, listener) = connect();
    let mut channel = client.channel(TaskId(1), TARGET).unwrap();
    channel.send(b"held").unwrap();
    let (mut socket, mut log) = (accept(&listener), ClientLog::default());
    socket.read_first();
    let answer = |is_wanted: fn(&Frame) -> bool| {
        lines(recording::SERVER_CLOSE).find(|line| !line.is_from_client && is_wanted(&line.frame)).unwrap().bytes
    };
    socket.write(&answer(|frame| frame.kind == kind::WELCOME));
    read_until(&mut socket, (kind::DATA, record::OPEN), |frame| log.add(frame));
    socket.write(&answer(|frame| frame.entries[0].tag == link::CREDIT));
    read_until(&mut socket, (kind::DATA, record::SEGMENT), |frame| log.add(frame));
    (client, channel, socket, log)
}

#[test]
fn an_aborted_channel_ends_as_lost_and_its_client_closes_cleanly() {
    let (client, mut channel, mut socket, mut log) = client_with_a_channel();
    channel.send(&[0; 10_000]).unwrap();
    channel.abort();
    assert_outcome(&read_until(&mut socket, (kind::DATA, record::END), |frame| log.add(frame)), ABORTED);
    socket.write(&encode_link(&[Entry { tag: link::ACK, numbers: vec![log.seq], blobs: Vec::new() }]));
    client.flush(DEADLINE).unwrap();
    let closing = std::thread::spawn(move || client.close(DEADLINE));
    assert_eq!(read_until(&mut socket, (kind::LINK, link::GOODBYE), |frame| log.add(frame)).numbers, [0]);
    socket.hang_up();
    closing.join().unwrap().unwrap();
    assert_eq!(log.meaning.channels[&0].1, [Item::Message(b"held".into()), Item::End(ABORTED)]);
}

#[test]
fn an_aborted_client_says_goodbye() {
    let (client, _channel, mut socket, _) = client_with_a_channel();
    client.abort();
    assert_outcome(&read_until(&mut socket, (kind::LINK, link::GOODBYE), |_| {}), ABORTED);
    socket.hang_up();
    client.close(DEADLINE).unwrap();
}

fn server(config: ServerConfig) -> (Server, TaskQueue) {
    let (_, server) = serve(config.link(scripts::link()).guaranteed_window(256 << 10));
    let queue = server.register_queue(TARGET).unwrap();
    (server, queue)
}

/// Sends the released client's hello. Returns the answer, and that client's data frames.
fn greet(server: &Server, recording: &str) -> (Socket, Frame, Vec<Line>) {
    let mut socket = Socket::new(TcpStream::connect(server.local_addr()).unwrap());
    let mut sent = lines(recording).filter(|line| line.is_from_client);
    socket.write(&sent.next().unwrap().bytes);
    let answer = socket.read_first();
    (socket, answer, sent.filter(|line| line.frame.kind == kind::DATA).collect())
}

#[test]
fn a_channel_that_is_not_admitted_is_refused_and_a_control_message_is_dropped_unsaid() {
    let (server, queue) = server(ServerConfig::new().admit(|peer, _, _| !peer.name().is_empty()));
    let (mut socket, _, frames) = greet(&server, recording::PAUSE);
    let has_control = |line: &Line| line.frame.entries.iter().any(|entry| entry.tag == record::CONTROL);
    let count = frames.iter().position(has_control).unwrap() + 1;
    frames[..count].iter().for_each(|line| socket.write(&line.bytes));
    // The decoder fails on any notice that the first release lacks.
    let mut log = ServerLog::default();
    while log.acked < count as u64 {
        log.add(&socket.read("the acknowledgement"));
    }
    assert_outcome(log.messages.iter().find(|message| message.tag == link::REFUSE).unwrap(), NOT_ADMITTED);
    let stats = server.stats();
    assert_eq!((stats.discarded_messages, stats.sessions), (1, 1));
    assert!(queue.try_recv().is_err() && server.control_queue().try_recv().is_err());
}

/// `end` has to end a released client's session with a goodbye of `code`. Returns why its consumer lost the channel.
fn end_session(server: &Server, queue: &TaskQueue, code: u64, end: impl FnOnce()) -> LostReason {
    let (mut socket, _, frames) = greet(server, recording::SERVER_CLOSE);
    socket.write(&frames[0].bytes);
    read_until(&mut socket, (kind::LINK, link::CREDIT), |_| {});
    socket.write(&frames[1].bytes);
    let held = queue.recv_timeout(DEADLINE).unwrap();
    assert_eq!((held.peer().name(), held.peer().epoch()), ("", 300));

    end();
    let mut log = ServerLog::default();
    assert_outcome(&read_until(&mut socket, (kind::LINK, link::GOODBYE), |frame| log.add(frame)), code);
    assert_eq!(log.acked, 2, "what the server holds has to be confirmed first");
    let Ok(Delivery::Lost(lost)) = queue.recv_timeout(DEADLINE) else { panic!("the channel is not lost") };
    assert_eq!(lost.peer(), held.peer());
    lost.reason().clone()
}

#[test]
fn a_client_is_evicted_by_the_empty_name_and_may_come_back() {
    let (server, queue) = server(ServerConfig::new());
    let evict = || assert_eq!((server.evict("worker"), server.evict("")), (0, 1));
    assert_eq!(end_session(&server, &queue, EVICTED, evict), LostReason::Evicted);
    assert_eq!(greet(&server, recording::SERVER_CLOSE).1.kind, kind::WELCOME);
}

#[test]
fn a_new_epoch_ends_a_client_and_keeps_it_out() {
    let (server, queue) = server(ServerConfig::new());
    assert!(matches!(end_session(&server, &queue, WRONG_PEER, || server.set_epoch(301)), LostReason::WrongPeer(_)));
    let (_, refusal, _) = greet(&server, recording::SERVER_CLOSE);
    assert_eq!((refusal.kind, refusal.entries[0].tag), (kind::LINK, link::GOODBYE));
    assert_outcome(&refusal.entries[0], WRONG_PEER);
    assert_eq!(refusal.entries[0].blobs, [b"the client is of epoch 300, the server of epoch 301"]);
}
