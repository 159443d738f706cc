//! Makes well-formed pieces of the protocol from a fuzzer's input, so that it gets past checksums and parsers.

use crate::dice::Dice;
use std::sync::Arc;
use std::time::Duration;
use taskwire::internals::wire::{
    ChannelNumber, Ending, FrameKind, Header, Hello, Introduction, Limits, LinkMessage, NAMED, PLACED, PROGRESS,
    Payment, Record, SIZED, Seq, SessionKey, Ticket, URGENT, VERSION, Welcome,
};
use taskwire::{LostReason, TaskId};

pub const WINDOW: usize = 4096;
pub const MAX_MESSAGE_SIZE: usize = 64 * 1024;
/// Those that a session without TLS can have.
pub const ALL_FEATURES: u64 = URGENT | PROGRESS | SIZED | NAMED | PLACED;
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

pub fn features(dice: &mut Dice<'_>) -> u64 {
    dice.pick(&[ALL_FEATURES, ALL_FEATURES, ALL_FEATURES, NAMED, 0, URGENT, PROGRESS, SIZED])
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
        7 => Other(text(dice)),
        3 => dice.pick(&[Aborted, Evicted, NotAdmitted]),
        0 | 1 => dice.pick(&[Abandoned, ClientClosed, ServerClosed, SessionExpired, ServerRestarted]),
        _ => dice.pick(&[SessionLimit, ChannelLimit, NoQueue, QueueDropped, MessageTooLarge]),
    }
}

pub fn record<'a>(dice: &mut Dice<'a>) -> Record<'a> {
    let channel = channel(dice);
    match dice.index(13) {
        0 => Record::Open { channel, source: task(dice), target: task(dice) },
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
        _ => Record::Progress { channel, time: number(dice) },
    }
}

pub fn control(dice: &mut Dice<'_>) -> LinkMessage {
    match dice.index(16) {
        0 => LinkMessage::Credit {
            channel: channel(dice),
            data: number(dice),
            markers: number(dice),
            lead: number(dice),
        },
        1 => LinkMessage::Ack(Seq(number(dice))),
        2 => LinkMessage::AckRequest,
        3 => LinkMessage::Ping(number(dice)),
        4 => LinkMessage::Pong(number(dice)),
        5 => LinkMessage::Goodbye(dice.one_in(2).then(|| reason(dice))),
        6 => LinkMessage::ControlCredit(number(dice)),
        7 => LinkMessage::Reserved { channel: channel(dice), ticket: Ticket(number(dice)) },
        8 => LinkMessage::Recall(channel(dice)),
        9 => LinkMessage::Refuse { channel: channel(dice), accepted: number(dice), reason: reason(dice) },
        10 => LinkMessage::Pause(task(dice)),
        11 => LinkMessage::Release(task(dice)),
        12 => LinkMessage::UrgentCredit { channel: channel(dice), limit: number(dice) },
        14 => LinkMessage::RefuseControl { count: number(dice), last: number(dice) },
        15 => LinkMessage::Place(channel(dice)),
        _ => LinkMessage::Sized { channel: channel(dice), window: number(dice) },
    }
}

fn key(dice: &mut Dice<'_>) -> SessionKey {
    SessionKey { incarnation: number(dice), id: u128::from(number(dice)) << 64 | u128::from(number(dice)) }
}

/// A hello that a server with the default identity accepts.
pub fn plain_hello(features: u64, connection: u64, resume: Option<SessionKey>) -> Hello {
    let (job, worker, silence_timeout) = ("".into(), "".into(), Duration::from_secs(1));
    Hello {
        versions: VERSION..=VERSION,
        features,
        job,
        epoch: 0,
        worker,
        silence_timeout,
        connection,
        resume,
        introduction: None,
    }
}

pub fn hello(dice: &mut Dice<'_>) -> Hello {
    let (versions, features) = (number(dice)..=number(dice), number(dice));
    Hello {
        versions,
        features,
        job: text(dice),
        epoch: number(dice),
        worker: text(dice),
        silence_timeout: Duration::from_millis(number(dice)),
        connection: number(dice),
        resume: dice.one_in(2).then(|| key(dice)),
        introduction: (features & NAMED != 0 && !dice.one_in(4)).then(|| Introduction {
            name: text(dice),
            nonce: key(dice).id,
            origin: None,
        }),
    }
}

pub fn plain_welcome(features: u64, received: Seq) -> Welcome {
    Welcome {
        version: VERSION,
        features,
        session: SessionKey { incarnation: 0, id: 0 },
        received,
        silence_timeout: Duration::from_secs(1),
        limits: Limits { guaranteed_window: WINDOW, max_message_size: MAX_MESSAGE_SIZE, max_channels: 4 },
    }
}

pub fn welcome(dice: &mut Dice<'_>) -> Welcome {
    Welcome {
        version: VERSION,
        features: number(dice),
        session: key(dice),
        received: Seq(number(dice)),
        silence_timeout: Duration::from_millis(number(dice)),
        limits: Limits { guaranteed_window: size(dice), max_message_size: size(dice), max_channels: size(dice) },
    }
}

/// Any bytes: bare, behind a header that claims any length, or as the body of a frame whose checksums are right.
pub fn garbage(dice: &mut Dice<'_>) -> Vec<u8> {
    use FrameKind::*;
    let (kind, len) = (dice.pick(&[Data, Link, Hello, Welcome, Skippable]), dice.size(0..=63));
    let body = dice.bytes(len);
    let body_len = match dice.index(8) {
        7 => return body.to_vec(),
        6 => number(dice) as u32,
        _ => body.len() as u32,
    };
    [&Header { kind, body_len, body_crc: crc32fast::hash(body) }.encode(), body].concat()
}
