//! Makes well-formed pieces of the protocol from a fuzzer's input, so that it gets past checksums and parsers.

use crate::dice::Dice;
use std::sync::Arc;
use std::time::Duration;
use taskwire::internals::wire::{
    Ask, ChannelNumber, Ending, FrameKind, Grant, Header, Hello, Limits, LinkMessage, Mismatch, Offer, Options,
    Payment, Places, Record, Seq, Tenure, Ticket, Welcome,
};
use taskwire::{LostReason, TaskId};

pub const WINDOW: usize = 4096;
pub const MAX_MESSAGE_SIZE: usize = 64 * 1024;
pub const MAX_CHANNELS: usize = 4;
/// Any part of it is also a run of empty messages.
pub static ZEROES: [u8; 2 * MAX_MESSAGE_SIZE] = [0; 2 * MAX_MESSAGE_SIZE];

/// Mostly small, or near a limit.
pub fn number(dice: &mut Dice<'_>) -> u64 {
    match dice.index(16) {
        small @ 0..=7 => small as u64,
        8..=10 => dice.pick(&[1024, 2000, WINDOW, 5000, 8192, 20_000, MAX_MESSAGE_SIZE]) as u64,
        11..=13 => dice.number(0..=0xffff),
        14 => u64::MAX - dice.number(0..=255),
        _ => dice.number(0..=u64::MAX),
    }
}

/// The wire has no size above 32 bits.
fn size(dice: &mut Dice<'_>) -> usize {
    number(dice) as u32 as usize
}

pub fn payload<'a>(dice: &mut Dice<'a>) -> &'a [u8] {
    if dice.one_in(2) {
        let len = dice.size(0..=31);
        dice.bytes(len)
    } else {
        &ZEROES[..size(dice) % ZEROES.len()]
    }
}

pub fn task(dice: &mut Dice<'_>) -> TaskId {
    TaskId(dice.pick(&[0, 0, 0, 1, 1, 2, 3, u32::MAX]))
}

pub fn channel(dice: &mut Dice<'_>) -> ChannelNumber {
    ChannelNumber(dice.pick(&[0, 0, 0, 1, 1, 2, 3, 4, 5, u64::MAX]))
}

pub fn tenure(dice: &mut Dice<'_>) -> Tenure {
    dice.pick(&[Tenure::Leased, Tenure::Shared, Tenure::Finished])
}

fn text(dice: &mut Dice<'_>) -> Arc<str> {
    let len = dice.size(0..=7);
    String::from_utf8_lossy(dice.bytes(len)).into()
}

fn reason(dice: &mut Dice<'_>) -> LostReason {
    use LostReason::*;
    match dice.index(8) {
        4 => WrongPeer(text(dice)),
        5 => Incompatible(text(dice)),
        6 => Violation(text(dice)),
        7 => dice.pick(&[Other, Unreachable, Tls, Disconnected])(text(dice)),
        3 => dice.pick(&[Aborted, Evicted, NotAdmitted, ServerGone, ReactorStopped]),
        0 | 1 => dice.pick(&[Abandoned, ClientClosed, ServerClosed, SessionExpired, ServerRestarted]),
        _ => dice.pick(&[SessionLimit, ChannelLimit, NoQueue, QueueDropped, MessageTooLarge]),
    }
}

pub fn record<'a>(dice: &mut Dice<'a>) -> Record<'a> {
    let channel = channel(dice);
    match dice.index(15) {
        0 => {
            Record::Open { channel, source: task(dice), target: task(dice), tenure: tenure(dice), credit: number(dice) }
        }
        1 => Record::Segment { channel, run: payload(dice) },
        2 => Record::Begin { channel, len: size(dice), payment: dice.pick(&[Payment::Credit, Payment::Reservation]) },
        3 => Record::Fragment { channel, bytes: payload(dice) },
        4 => Record::Marker { channel, payload: payload(dice) },
        5 => Record::End { channel, ending: Ending::Finished },
        6 => Record::End { channel, ending: Ending::Lost(reason(dice)) },
        7 => Record::Blocked { channel, ticket: Ticket(number(dice)), len: size(dice), backlog: number(dice) },
        8 => Record::Forfeit { channel, credit: number(dice) },
        9 => Record::Dismiss { channel },
        10 => Record::Control { source: task(dice), target: task(dice), payload: payload(dice) },
        11 => Record::Urgent { channel, payload: payload(dice) },
        13 => Record::Ask(
            task(dice),
            Ask { spent: number(dice), wanted: number(dice), unfinished: number(dice), next: task(dice) },
        ),
        14 => Record::Tenure { channel, tenure: tenure(dice) },
        _ => Record::Progress { channel, time: number(dice) },
    }
}

pub fn control(dice: &mut Dice<'_>) -> LinkMessage {
    match dice.index(16) {
        1 => LinkMessage::Ack(Seq(number(dice))),
        2 => LinkMessage::AckRequest,
        3 => LinkMessage::Ping(number(dice)),
        4 => LinkMessage::Pong(number(dice)),
        5 => LinkMessage::Goodbye(dice.one_in(2).then(|| reason(dice))),
        6 => LinkMessage::ControlCredit(number(dice)),
        7 | 8 => LinkMessage::Places(
            task(dice),
            Places {
                limit: number(dice),
                credit: number(dice),
                is_refused: dice.one_in(2),
                passed_over: dice.one_in(2).then(|| task(dice)),
            },
        ),
        9 => LinkMessage::Refuse { channel: channel(dice), accepted: number(dice), reason: reason(dice) },
        10 => LinkMessage::Pause(task(dice)),
        11 => LinkMessage::Release(task(dice)),
        14 => LinkMessage::RefuseControl { count: number(dice), last: number(dice) },
        15 => LinkMessage::Mismatch(match dice.index(4) {
            0 => Mismatch::Job(text(dice)),
            1 => Mismatch::Epoch(number(dice)),
            2 => Mismatch::Worker(text(dice)),
            _ => Mismatch::Identity,
        }),
        _ => LinkMessage::Grant(channel(dice), grant(dice)),
    }
}

fn grant(dice: &mut Dice<'_>) -> Grant {
    Grant {
        data: number(dice),
        markers: number(dice),
        urgent: number(dice),
        lead: number(dice),
        window: dice.one_in(2).then(|| number(dice)),
        reserved: Ticket(number(dice)),
        recalls: number(dice),
        is_placed: dice.one_in(2),
        is_retired: dice.one_in(2),
    }
}

fn options(dice: &mut Dice<'_>) -> Options {
    Options { no_body_crc: dice.one_in(2), lz4: dice.one_in(2) }
}

/// A hello that a server with the default identity accepts.
pub fn plain_hello(session: u128, connection: u64, resume: Option<u64>) -> Hello {
    let (options, job, epoch, worker, name, origin) = Default::default();
    let silence_timeout = Duration::from_secs(1);
    Hello { options, job, epoch, worker, name, silence_timeout, connection, session, resume, origin, offer: None }
}

pub fn hello(dice: &mut Dice<'_>) -> Hello {
    let hello = Hello {
        options: options(dice),
        job: text(dice),
        epoch: number(dice),
        worker: text(dice),
        name: text(dice),
        silence_timeout: Duration::from_millis(number(dice)),
        connection: number(dice),
        session: u128::from(number(dice)) << 64 | u128::from(number(dice)),
        resume: dice.one_in(2).then(|| number(dice)),
        origin: None,
        offer: None,
    };
    let offer = Offer { name: hello.session, server_proof: !hello.session, client_proof: 1, ends: [[2; 18], [3; 18]] };
    Hello { offer: hello.options.no_body_crc.then_some(offer), ..hello }
}

pub fn plain_welcome(received: Seq) -> Welcome {
    Welcome {
        options: Options::default(),
        incarnation: 0,
        received,
        silence_timeout: Duration::from_secs(1),
        limits: Limits { guaranteed_window: WINDOW, max_message_size: MAX_MESSAGE_SIZE, max_channels: MAX_CHANNELS },
    }
}

pub fn welcome(dice: &mut Dice<'_>) -> Welcome {
    Welcome {
        options: options(dice),
        incarnation: number(dice),
        received: Seq(number(dice)),
        silence_timeout: Duration::from_millis(number(dice)),
        limits: Limits { guaranteed_window: size(dice), max_message_size: size(dice), max_channels: size(dice) },
    }
}

/// Any bytes: bare, behind a header that claims any length, or as the body of a frame whose checksums are right.
pub fn garbage(dice: &mut Dice<'_>) -> Vec<u8> {
    use FrameKind::*;
    let (kind, len) = (dice.pick(&[Data, Link, Hello, Welcome, Compressed]), dice.size(0..=63));
    let body = dice.bytes(len);
    let body_len = match dice.index(8) {
        7 => return body.to_vec(),
        6 => number(dice) as u32,
        _ => body.len() as u32,
    };
    [&Header { kind, body_len, body_crc: crc32fast::hash(body) }.encode(), body].concat()
}
