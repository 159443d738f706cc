//! Today's client against the released server's frames.

use crate::decoder::{ClientLog, Entry, encode_link, kind, link};
use crate::recording::{self, Line, Socket, lines};
use crate::scripts;
use crate::support::{loopback, wait_until};
use std::net::TcpListener;
use std::thread;
use taskwire::{AsyncClient, ClientConfig, Context};

pub fn accept(listener: &TcpListener) -> Socket {
    listener.set_nonblocking(true).unwrap();
    let mut accepted = None;
    wait_until("the client dials", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    Socket::new(accepted.unwrap().0)
}

/// Three fields only echo a number that the client is free to pick. Returns the message with today's number, or `None`
/// if the client has yet to pick it.
fn answer(recorded: &Entry, released: &ClientLog, today: &ClientLog) -> Option<Entry> {
    let mut message = recorded.clone();
    match (message.tag, &mut message.numbers[..]) {
        (link::ACK, [seq]) if *seq > 0 => *seq = today.seq,
        (link::PONG, [stamp]) => *stamp = today.ping?,
        (link::RESERVED, [channel, ticket]) => {
            *ticket = today.requests.get(channel).filter(|(_, len)| *len == released.requests[channel].1)?.0;
        }
        _ => {}
    }
    Some(message)
}

/// Sends each of the server's frames once today's client has said all that the released one had by then.
pub fn play_server(recording: &str, mut socket: Socket) {
    let (mut released, mut today) = (ClientLog::default(), ClientLog::default());
    let mut lines = lines(recording);
    let (hello, recorded) = (socket.read_first(), lines.next().unwrap().frame);
    assert_eq!(hello.kind, kind::HELLO);
    let (hello, recorded) = (&hello.entries[0], &recorded.entries[0]);
    // It may offer later versions and features besides.
    assert!((hello.numbers[0]..=hello.numbers[1]).contains(&1), "{hello:?}");
    assert_eq!((&hello.numbers[3..], &hello.blobs), (&recorded.numbers[3..], &recorded.blobs));

    for Line { is_from_client, bytes, frame } in lines {
        if is_from_client {
            released.add(&frame);
        } else if frame.kind == kind::WELCOME {
            socket.write(&bytes);
        } else {
            assert_eq!(encode_link(&frame.entries), bytes, "more than the echoes would change");
            let messages = loop {
                let messages: Option<Vec<_>> = frame.entries.iter().map(|it| answer(it, &released, &today)).collect();
                match messages.filter(|_| today.meaning.includes(&released.meaning)) {
                    Some(messages) => break messages,
                    None => today.add(&socket.read(&format!("what comes before {frame:?}"))),
                }
            };
            socket.write(&encode_link(&messages));
        }
    }
    while !today.meaning.includes(&released.meaning) {
        today.add(&socket.read("the client's last frames"));
    }
    socket.hang_up().iter().for_each(|frame| today.add(frame));
    assert_eq!(today.meaning, released.meaning);
    assert_eq!(today.spent, released.spent, "the same messages cost other credit");
}

/// It has a name, which the released server has to be able to ignore.
pub fn connect() -> (AsyncClient, TcpListener) {
    let listener = TcpListener::bind(loopback()).unwrap();
    let config = ClientConfig::new().link(scripts::link()).name("sender");
    (Context::new().unwrap().connect_async_with(listener.local_addr().unwrap(), config).unwrap(), listener)
}

fn check(recording: &str, script: fn(&AsyncClient)) {
    let (client, listener) = connect();
    // Not scoped, so that a failure here does not wait for a script that is stuck.
    let script = thread::spawn(move || script(&client));
    play_server(recording, accept(&listener));
    script.join().unwrap();
}

#[test]
fn sends_messages_markers_and_ends_and_closes_cleanly() {
    check(recording::TRAFFIC, scripts::traffic);
}

#[test]
fn asks_for_a_reservation_and_uses_it() {
    check(recording::RESERVATION, scripts::reservation);
}

#[test]
fn uses_a_loan_and_returns_it_when_recalled() {
    check(recording::RECALL, scripts::recall);
}

#[test]
fn hears_a_pause_and_its_release() {
    check(recording::PAUSE, scripts::pause);
}

#[test]
fn reports_a_refused_channel_and_dismisses_it() {
    check(recording::REFUSAL, scripts::refusal);
}

#[test]
fn reports_that_the_server_closed() {
    check(recording::SERVER_CLOSE, scripts::server_close);
}

#[test]
fn reports_a_refused_handshake() {
    check(recording::WRONG_JOB, scripts::wrong_job);
}
