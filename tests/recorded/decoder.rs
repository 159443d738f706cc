//! Version 1 of the wire, written from `docs/protocol.md` so that it shares no mistake with the crate's codec.

use std::collections::BTreeMap;

pub const MAGIC: &[u8] = b"TASKWIRE";
pub const HEADER_LEN: usize = 16;

pub mod kind {
    pub const HELLO: u8 = 1;
    pub const WELCOME: u8 = 2;
    pub const DATA: u8 = 3;
    pub const LINK: u8 = 4;
}

pub mod record {
    pub const OPEN: u8 = 1;
    pub const SEGMENT: u8 = 2;
    pub const BEGIN: u8 = 3;
    pub const BEGIN_RESERVED: u8 = 4;
    pub const FRAGMENT: u8 = 5;
    pub const MARKER: u8 = 6;
    pub const END: u8 = 7;
    pub const BLOCKED: u8 = 8;
    pub const FORFEIT: u8 = 9;
    pub const DISMISS: u8 = 10;
    pub const CONTROL: u8 = 11;
}

pub mod link {
    pub const ACK: u8 = 1;
    pub const PING: u8 = 3;
    pub const PONG: u8 = 4;
    pub const GOODBYE: u8 = 5;
    pub const CREDIT: u8 = 6;
    pub const CONTROL_CREDIT: u8 = 7;
    pub const RESERVED: u8 = 8;
    pub const REFUSE: u8 = 10;
    pub const PAUSE: u8 = 11;
    pub const RELEASE: u8 = 12;
}

// A letter for each field: `v` is a var, `1`, `4` and `8` are integers of that many bytes, `b` is a blob, and `r` is
// bytes after a `u32` length. The lists go by tag, from 1.
pub const RECORDS: [&str; 11] = ["v44", "vr", "vv", "vv", "vr", "vb", "v1b", "vvvv", "vv", "v", "44b"];
pub const LINK_MESSAGES: [&str; 12] = ["v", "", "v", "v", "1b", "vvvv", "v", "vv", "v", "vv1b", "4", "4"];
const HELLO: &str = "vvvbvbvv1";
const WELCOME: &str = "vv888vvvvv";

/// A record, a link message, or the body of a handshake frame.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub tag: u8,
    pub numbers: Vec<u64>,
    pub blobs: Vec<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: u8,
    /// 0 unless it is a data frame.
    pub seq: u64,
    pub entries: Vec<Entry>,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take(&mut self, len: u64) -> Vec<u8> {
        self.0.split_off(..len as usize).expect("a field is cut short").to_vec()
    }

    fn integer(&mut self, len: u64) -> u64 {
        self.take(len).iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    }

    fn var(&mut self) -> u64 {
        let byte = self.integer(1);
        if byte < 0x80 { byte } else { byte & 0x7f | self.var() << 7 }
    }

    fn entry(&mut self, tag: u8, layout: &str) -> Entry {
        let mut entry = Entry { tag, ..Entry::default() };
        for field in layout.bytes() {
            match field {
                b'v' => entry.numbers.push(self.var()),
                b'b' | b'r' => {
                    let len = if field == b'b' { self.var() } else { self.integer(4) };
                    entry.blobs.push(self.take(len));
                }
                digit => entry.numbers.push(self.integer((digit - b'0').into())),
            }
        }
        entry
    }

    fn entries(&mut self, layouts: &[&str]) -> Vec<Entry> {
        let mut entries = Vec::new();
        while !self.0.is_empty() {
            let tag = self.integer(1) as u8;
            let layout = layouts.get(usize::from(tag).wrapping_sub(1)).expect("a tag that version 1 does not have");
            entries.push(self.entry(tag, layout));
        }
        entries
    }
}

fn with_header(kind: u8, body: &[u8]) -> Vec<u8> {
    let start = [kind.into(), body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes).concat();
    [&start[..], &crc32fast::hash(&start).to_le_bytes(), body].concat()
}

pub fn body_len(header: &[u8]) -> usize {
    Fields(&header[4..]).integer(4) as usize
}

pub fn decode(bytes: &[u8]) -> Frame {
    let (kind, mut body) = (bytes[0], Fields(&bytes[HEADER_LEN..]));
    assert_eq!(bytes[..HEADER_LEN], with_header(kind, body.0)[..HEADER_LEN], "the header is wrong");
    let (seq, entries) = match kind {
        kind::HELLO => (0, vec![body.entry(0, HELLO)]),
        kind::WELCOME => (0, vec![body.entry(0, WELCOME)]),
        kind::DATA => (body.var(), body.entries(&RECORDS)),
        kind::LINK => (0, body.entries(&LINK_MESSAGES)),
        128.. => (0, Vec::new()),
        _ => panic!("version 1 has no frame of kind {kind}"),
    };
    Frame { kind, seq, entries }
}

pub fn encode_link(messages: &[Entry]) -> Vec<u8> {
    fn put_var(body: &mut Vec<u8>, mut value: u64) {
        while value >= 0x80 {
            body.push(value as u8 | 0x80);
            value >>= 7;
        }
        body.push(value as u8);
    }
    let mut body = Vec::new();
    for message in messages {
        body.push(message.tag);
        for (at, field) in LINK_MESSAGES[usize::from(message.tag) - 1].bytes().enumerate() {
            match field {
                b'v' => put_var(&mut body, message.numbers[at]),
                b'b' => {
                    put_var(&mut body, message.blobs[0].len() as u64);
                    body.extend(&message.blobs[0]);
                }
                digit => body.extend(&message.numbers[at].to_le_bytes()[..usize::from(digit - b'0')]),
            }
        }
    }
    with_header(kind::LINK, &body)
}

/// What a channel carries.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Message(Vec<u8>),
    Marker(Vec<u8>),
    /// With its outcome code.
    End(u64),
    Forfeit(u64),
    Dismiss,
}

/// A source task and a target task.
pub type Pair = (u64, u64);

/// What a client has said, whichever way it was cut into frames, runs and fragments.
#[derive(Debug, Default, PartialEq)]
pub struct Meaning {
    pub channels: BTreeMap<u64, (Pair, Vec<Item>)>,
    pub control: Vec<(Pair, Vec<u8>)>,
    pub goodbye: Option<u64>,
}

impl Meaning {
    pub fn includes(&self, other: &Self) -> bool {
        let has = |(number, (_, items)): (_, &(_, Vec<_>))| {
            self.channels.get(number).is_some_and(|(_, own)| own.len() >= items.len())
        };
        other.channels.iter().all(has) && self.control.len() >= other.control.len() && self.goodbye >= other.goodbye
    }
}

/// What a limit of credit applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Account {
    Data(u64),
    Markers(u64),
    Control,
}

/// Follows a client's frames.
#[derive(Default)]
pub struct ClientLog {
    pub meaning: Meaning,
    pub seq: u64,
    pub ping: Option<u64>,
    pub spent: BTreeMap<Account, u64>,
    /// The ticket and the length of each channel's latest request.
    pub requests: BTreeMap<u64, (u64, u64)>,
    /// The length of each message in fragments, and what has come of it.
    begun: BTreeMap<u64, (usize, Vec<u8>)>,
}

impl ClientLog {
    pub fn add(&mut self, frame: &Frame) {
        if frame.kind == kind::DATA {
            self.seq += 1;
            assert_eq!(frame.seq, self.seq, "a gap in the sequence numbers");
        }
        for entry in &frame.entries {
            match (frame.kind, entry.tag) {
                (kind::DATA, _) => self.add_record(entry),
                (kind::LINK, link::PING) => self.ping = Some(entry.numbers[0]),
                (kind::LINK, link::GOODBYE) => self.meaning.goodbye = Some(entry.numbers[0]),
                _ => {}
            }
        }
    }

    fn add_record(&mut self, Entry { tag, numbers, blobs }: &Entry) {
        let (channel, bytes) = (numbers[0], blobs.concat());
        let mut spend = |account, cost| *self.spent.entry(account).or_default() += cost;
        let mut push = |item| self.meaning.channels.get_mut(&channel).expect("the channel is not open").1.push(item);
        match *tag {
            record::OPEN => _ = self.meaning.channels.insert(channel, ((numbers[1], numbers[2]), Vec::new())),
            record::SEGMENT => {
                spend(Account::Data(channel), bytes.len() as u64);
                let mut run = Fields(&bytes);
                while !run.0.is_empty() {
                    let len = Some(run.integer(1)).filter(|&len| len < 0xff).unwrap_or_else(|| run.integer(4));
                    push(Item::Message(run.take(len)));
                }
            }
            record::BEGIN | record::BEGIN_RESERVED => {
                spend(Account::Data(channel), if *tag == record::BEGIN { numbers[1] + 5 } else { 0 });
                self.begun.insert(channel, (numbers[1] as usize, Vec::new()));
            }
            record::FRAGMENT => {
                let (len, message) = self.begun.get_mut(&channel).expect("no message was begun");
                message.extend(bytes);
                if message.len() >= *len {
                    push(Item::Message(std::mem::take(message)));
                }
            }
            record::MARKER => {
                spend(Account::Markers(channel), bytes.len() as u64 + 128);
                push(Item::Marker(bytes));
            }
            record::END => push(Item::End(numbers[1])),
            record::BLOCKED => _ = self.requests.insert(channel, (numbers[1], numbers[2])),
            record::FORFEIT => {
                spend(Account::Data(channel), numbers[1]);
                push(Item::Forfeit(numbers[1]));
            }
            record::DISMISS => push(Item::Dismiss),
            record::CONTROL => {
                spend(Account::Control, bytes.len() as u64 + 128);
                self.meaning.control.push(((numbers[0], numbers[1]), bytes));
            }
            _ => unreachable!("`decode` knows no other tag"),
        }
    }
}

/// Follows a server's link messages.
#[derive(Default)]
pub struct ServerLog {
    pub messages: Vec<Entry>,
    pub acked: u64,
    pub limits: BTreeMap<Account, u64>,
}

impl ServerLog {
    pub fn add(&mut self, frame: &Frame) {
        assert!(frame.kind == kind::LINK || frame.entries.is_empty(), "a server sent {frame:?}");
        for message @ Entry { tag, numbers, .. } in &frame.entries {
            let mut raise = |account, to: u64| {
                let limit = self.limits.entry(account).or_default();
                *limit = to.max(*limit);
            };
            match *tag {
                link::ACK => self.acked = numbers[0],
                link::CREDIT => {
                    raise(Account::Data(numbers[0]), numbers[1]);
                    raise(Account::Markers(numbers[0]), numbers[2]);
                }
                link::CONTROL_CREDIT => raise(Account::Control, numbers[0]),
                _ => {}
            }
            self.messages.push(message.clone());
        }
    }

    pub fn covers(&self, client: &ClientLog) -> bool {
        client.spent.iter().all(|(account, spent)| self.limits.get(account).is_some_and(|limit| limit >= spent))
    }
}
