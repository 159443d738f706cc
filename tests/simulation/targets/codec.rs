//! The codec alone.

use super::invent;
use crate::dice::Dice;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::{
    EncodedFrame, Frame, FrameBuilder, FrameKind, FrameReader, HEADER_LEN, Hello, LinkMessage, MAGIC, Placed,
    Recipient, Record, Seq, VERSION, Welcome, WireError, data_frame, messages,
};
use taskwire::{Bytes, LostReason};

pub type Frames = Vec<(FrameKind, Vec<u8>)>;

/// Has a place for any fragment, and puts each frame together again.
#[derive(Default)]
struct Collector {
    frames: Frames,
    place: Vec<u8>,
}

impl Recipient for Collector {
    fn on_frame(&mut self, frame: Frame<'_>) -> Result<(), WireError> {
        let mut body = frame.body.to_vec();
        if let Some(placed) = frame.placed {
            let first = data_frame(frame.body)?.1.next();
            let Some(Ok(Record::Fragment { channel, bytes: gap @ [] })) = first else { panic!("{first:?} was placed") };
            assert_eq!(placed, Placed { channel, len: self.place.len() });
            let at = gap.as_ptr().addr() - frame.body.as_ptr().addr();
            body.splice(at - 4..at, (placed.len as u32).to_le_bytes().into_iter().chain(self.place.drain(..)));
        }
        self.frames.push((frame.kind, body));
        Ok(())
    }

    fn place(&mut self, placed: Placed) -> Option<&mut [u8]> {
        self.place.resize(placed.len, 0);
        Some(&mut self.place)
    }
}

/// The frames in `stream` up to its first fault, read at most `step` bytes at a time.
pub fn frames(stream: &[u8], step: usize) -> (Frames, Option<WireError>) {
    read_all(FrameReader::new(BufferPool::default()), stream, step)
}

pub fn read_all(mut reader: FrameReader, mut stream: &[u8], step: usize) -> (Frames, Option<WireError>) {
    let (mut scratch, mut collector) = (vec![0; step.min(stream.len()).max(1)], Collector::default());
    if step.is_multiple_of(2) {
        reader.expect_placed();
    }
    loop {
        let (mut offered, len) = (&stream[..step.min(stream.len())], step.min(stream.len()));
        match reader.read(&mut offered, &mut scratch, &mut collector) {
            Ok(Ok(_)) => stream = &stream[len - offered.len()..],
            Ok(Err(error)) => return (collector.frames, Some(error)),
            Err(_) => return (collector.frames, None),
        }
    }
}

pub fn data(seq: Seq, records: &[Record<'_>]) -> EncodedFrame {
    let mut frame = FrameBuilder::data(seq);
    records.iter().for_each(|record| frame.record(record));
    frame.finish()
}

pub fn link(messages: &[LinkMessage]) -> EncodedFrame {
    let mut frame = FrameBuilder::new(FrameKind::Link);
    messages.iter().for_each(|message| frame.link_message(message));
    frame.finish()
}

fn decode_data(body: &[u8]) -> Result<(Seq, Vec<Record<'_>>), WireError> {
    let (seq, records) = data_frame(body)?;
    Ok((seq, records.collect::<Result<_, _>>()?))
}

pub fn decode_link(body: &[u8]) -> Result<Vec<LinkMessage>, WireError> {
    LinkMessage::decode_all(body).collect()
}

/// The rule that a goodbye says was broken.
pub fn broken_rule(message: &LinkMessage) -> Option<String> {
    if let LinkMessage::Goodbye(Some(LostReason::Violation(rule))) = message { Some(rule.to_string()) } else { None }
}

fn body(frame: &EncodedFrame) -> Vec<u8> {
    frame.to_vec().split_off(HEADER_LEN)
}

/// Any stream decodes the same however it is split, and what decodes means the same once it is encoded again.
pub fn decoder(input: &[u8]) {
    let mut dice = Dice::Scripted(input);
    let step = dice.size(1..=64);
    let mut stream = if dice.one_in(64) { Vec::new() } else { MAGIC.to_vec() };
    while !dice.is_spent() {
        stream.extend(invent::garbage(&mut dice));
    }
    let whole = frames(&stream, usize::MAX);
    assert_eq!(frames(&stream, step), whole);
    whole.0.iter().for_each(|(kind, body)| _ = decode_twice(*kind, body));
}

fn decode_twice(kind: FrameKind, bytes: &[u8]) -> Result<(), WireError> {
    match kind {
        FrameKind::Hello => {
            let hello = Hello::decode(bytes)?;
            assert_eq!(Hello::versions(bytes), Ok(VERSION..=VERSION));
            assert_eq!(Hello::decode(&body(&hello.encode())), Ok(hello));
        }
        FrameKind::Welcome => {
            let welcome = Welcome::decode(bytes)?;
            assert_eq!(Welcome::decode(&body(&welcome.encode())), Ok(welcome));
        }
        FrameKind::Link => {
            let messages = decode_link(bytes)?;
            assert_eq!(decode_link(&body(&link(&messages))), Ok(messages));
        }
        FrameKind::Data => {
            check_scan(bytes);
            let (seq, records) = decode_data(bytes)?;
            assert_eq!(decode_data(&body(&data(seq, &records))), Ok((seq, records)));
        }
        FrameKind::Compressed => panic!("a frame of kind {kind:?} was passed on"),
    }
    Ok(())
}

/// The server's quick count has to agree with the consumer's walk.
fn check_scan(run: &[u8]) {
    let (mut rest, mut walked) = (run, messages::Extent::default());
    while let Some((payload, after)) = messages::split_first(rest) {
        (walked.count, walked.len, rest) = (walked.count + 1, walked.len + messages::encoded_len(payload.len()), after);
    }
    assert_eq!(messages::scan(run), walked);
}

/// Whatever is encoded comes back the same, and a flipped bit anywhere is noticed.
pub fn round_trip(input: &[u8]) {
    let dice = &mut Dice::Scripted(input);
    let (hello, welcome, seq) = (invent::hello(dice), invent::welcome(dice), Seq(invent::number(dice)));
    let records: Vec<_> = (0..dice.index(4)).map(|_| invent::record(dice)).collect();
    let notices: Vec<_> = (0..dice.index(8)).map(|_| invent::control(dice)).collect();
    let payloads: Vec<_> = (0..dice.size(1..=3)).map(|_| invent::payload(dice)).collect();
    let mut segment = FrameBuilder::data(seq);
    for payload in &payloads {
        segment.message(Default::default(), payload.len(), [Bytes::copy_from_slice(payload).into()]);
    }

    let encoded = [
        EncodedFrame::magic(),
        hello.encode(),
        welcome.encode(),
        data(seq, &records),
        link(&notices),
        segment.finish(),
    ];
    let mut stream = encoded.map(|frame| frame.to_vec()).concat();
    let step = dice.pick(&[usize::MAX, 4096, 100]);
    let (read, error) = frames(&stream, step);
    assert_eq!((read.len(), error), (5, None));
    assert_eq!(Hello::decode(&read[0].1), Ok(hello));
    assert_eq!(Welcome::decode(&read[1].1), Ok(welcome));
    assert_eq!(decode_data(&read[2].1), Ok((seq, records)));
    assert_eq!(decode_link(&read[3].1), Ok(notices));
    let [Record::Segment { mut run, .. }] = decode_data(&read[4].1).unwrap().1[..] else { panic!("not one segment") };
    for payload in payloads {
        let (first, rest) = messages::split_first(run).unwrap();
        assert_eq!(first, payload);
        run = rest;
    }
    assert!(run.is_empty());

    let at = dice.index(stream.len());
    stream[at] ^= 1 << dice.index(8);
    let (before, error) = frames(&stream, step);
    assert!(read.starts_with(&before) && error.is_some_and(|error| error.is_damage() || at < MAGIC.len()));
}
