//! Pins the bytes of `docs/protocol.md`. They are written from the specification, with checksums from zlib.

use std::time::Duration;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::*;
use taskwire::{Bytes, LostReason, TaskId};

const HELLO: &str = "01000000 0f000000 0ce8601e c8f0854b 01 02 00 036a6f62 ac02 0177 904e 03 00";
const RESUME: &str = "01000000 27000000 2bbe6752 d2d7e904 01 02 00 036a6f62 ac02 0177 904e 03 01 0807060504030201 ff000000000000000000000000000000";
const NAMED_HELLO: &str = "01000000 22000000 6bd941ce 6500e2a0 01 02 10 036a6f62 ac02 0177 904e 03 00 026d65 0102030405060708090a0b0c0d0e0f10";
const NAMED_RESUME: &str = "01000000 3a000000 68b81e8e 0924e31f 01 02 10 036a6f62 ac02 0177 904e 03 01 0807060504030201 ff000000000000000000000000000000 026d65 0102030405060708090a0b0c0d0e0f10";
const WELCOME: &str = "02000000 24000000 b6df2b72 6eba659c 01 00 0807060504030201 ff000000000000000000000000000000 05 904e 808002 808004 10";
const DATA: &str = "03000000 0c000000 2e9c72ae d20d67c3 8001 02 09 04000000 026869 00";
const LINK: &str = "04000000 03000000 1ccb8c49 06455fe9 02 0307";
const SKIPPABLE: &str = "c8000000 02000000 d0c9ffe9 04dc809d abcd";

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn stream(frames: &[&str]) -> Vec<u8> {
    [b"TASKWIRE".to_vec(), hex(&frames.concat())].concat()
}

fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<(FrameKind, Vec<u8>)>, WireError> {
    let (mut reader, mut frames) = (FrameReader::new(BufferPool::default()), Vec::new());
    for mut piece in pieces {
        while !piece.is_empty() {
            let mut keep = |frame: Frame<'_>| {
                frames.push((frame.kind, frame.body.to_vec()));
                Ok(())
            };
            reader.read(&mut piece, &mut [0; 4096], &mut keep).unwrap()?;
        }
    }
    Ok(frames)
}

#[track_caller]
fn pin_link_message(message: LinkMessage, bytes: &str) {
    let mut frame = FrameBuilder::new(FrameKind::Link);
    frame.link_message(&message);
    assert_eq!(frame.finish().to_vec()[HEADER_LEN..], hex(bytes), "{message:?}");
    assert_eq!(LinkMessage::decode_all(&hex(bytes)).collect::<Vec<_>>(), [Ok(message)]);
}

#[test]
fn handshake_frames_are_pinned_and_may_grow() {
    let (session, silence_timeout) =
        (SessionKey { incarnation: 0x0102_0304_0506_0708, id: 255 }, Duration::from_secs(10));
    let grown = |frame| [&hex(frame)[HEADER_LEN..], b"later"].concat();
    for (resume, bytes, named_bytes) in [(None, HELLO, NAMED_HELLO), (Some(session), RESUME, NAMED_RESUME)] {
        let (job, worker) = ("job".into(), "w".into());
        let hello = Hello {
            versions: 1..=2,
            features: 0,
            job,
            epoch: 300,
            worker,
            silence_timeout,
            connection: 3,
            resume,
            introduction: None,
        };
        assert_eq!(hello.encode().to_vec(), hex(bytes));
        assert_eq!(Hello::decode(&grown(bytes)).as_ref(), Ok(&hello));

        let introduction =
            Introduction { name: "me".into(), nonce: 0x100f_0e0d_0c0b_0a09_0807_0605_0403_0201, origin: None };
        let named = Hello { features: 16, introduction: Some(introduction), ..hello };
        assert_eq!(named.encode().to_vec(), hex(named_bytes));
        assert_eq!(Hello::decode(&grown(named_bytes)), Ok(named));
    }
    let limits = Limits { guaranteed_window: 32_768, max_message_size: 65_536, max_channels: 16 };
    let welcome = Welcome { version: 1, features: 0, session, received: Seq(5), silence_timeout, limits };
    assert_eq!(welcome.encode().to_vec(), hex(WELCOME));
    assert_eq!(Welcome::decode(&grown(WELCOME)), Ok(welcome));
}

#[test]
fn an_introduction_is_optional_but_whole_and_its_name_is_short() {
    let body = hex(NAMED_HELLO).split_off(HEADER_LEN);
    let start = hex(HELLO).len() - HEADER_LEN;
    assert_eq!(Hello::decode(&body[..start]).unwrap().introduction, None);
    (start + 1..body.len()).for_each(|end| assert!(Hello::decode(&body[..end]).is_err(), "cut at {end}"));
    for (len, prefix, is_legal) in [(0, "00", true), (255, "ff01", true), (256, "8002", false)] {
        let body = [&body[..start], &hex(prefix), &vec![b'a'; len], &[0; 16]].concat();
        assert_eq!(Hello::decode(&body).is_ok(), is_legal, "a name of {len} bytes");
    }
}

#[test]
fn data_and_link_frames_are_pinned() {
    let mut data = FrameBuilder::data(Seq(128));
    ["hi", ""]
        .into_iter()
        .for_each(|payload| data.message(ChannelNumber(9), payload.len(), [Bytes::from(payload).into()]));
    let mut link = FrameBuilder::new(FrameKind::Link);
    [LinkMessage::AckRequest, LinkMessage::Ping(7)].iter().for_each(|message| link.link_message(message));
    let written = [EncodedFrame::magic(), data.finish(), link.finish()].map(|frame| frame.to_vec());
    assert_eq!(written.concat(), stream(&[DATA, LINK]));
}

#[test]
fn every_record_is_pinned() {
    let (channel, source, target) = (ChannelNumber(300), TaskId(1), TaskId(0x0a0b_0c0d));
    for (record, bytes) in [
        (Record::Open { channel, source, target }, "01 ac02 01000000 0d0c0b0a"),
        (Record::Segment { channel, run: b"\x01a" }, "02 ac02 02000000 0161"),
        (Record::Begin { channel, len: 1024, payment: Payment::Credit }, "03 ac02 8008"),
        (Record::Begin { channel, len: 1024, payment: Payment::Reservation }, "04 ac02 8008"),
        (Record::Fragment { channel, bytes: b"ab" }, "05 ac02 02000000 6162"),
        (Record::Marker { channel, payload: b"ab" }, "06 ac02 026162"),
        (Record::End { channel, ending: Ending::Finished }, "07 ac02 0000"),
        (Record::End { channel, ending: Ending::Lost(LostReason::Abandoned) }, "07 ac02 0100"),
        (Record::Blocked { channel, ticket: Ticket(2), len: 3, backlog: 4 }, "08 ac02 02 03 04"),
        (Record::Forfeit { channel, credit: 127 }, "09 ac02 7f"),
        (Record::Dismiss { channel }, "0a ac02"),
        (Record::Control { source, target, payload: b"a" }, "0b 01000000 0d0c0b0a 0161"),
        (Record::Urgent { channel, payload: b"ab" }, "0c ac02 026162"),
        (Record::Progress { channel, time: 1_700_000_000 }, "0d ac02 80e2cfaa06"),
    ] {
        let (mut frame, body) = (FrameBuilder::data(Seq(1)), hex(&format!("01 {bytes}")));
        frame.record(&record);
        assert_eq!(frame.finish().to_vec()[HEADER_LEN..], body, "{record:?}");
        assert_eq!(data_frame(&body).unwrap().1.collect::<Vec<_>>(), [Ok(record)]);
    }
}

#[test]
fn every_link_message_is_pinned() {
    use LinkMessage::*;
    let channel = ChannelNumber(300);
    pin_link_message(Ack(Seq(u64::MAX)), "01 ffffffffffffffffff01");
    pin_link_message(AckRequest, "02");
    pin_link_message(Ping(0), "03 00");
    pin_link_message(Pong(128), "04 8001");
    pin_link_message(Goodbye(None), "05 0000");
    pin_link_message(Credit { channel, data: 1, markers: 2, lead: 3 }, "06 ac02 01 02 03");
    pin_link_message(ControlCredit(5), "07 05");
    pin_link_message(Reserved { channel, ticket: Ticket(6) }, "08 ac02 06");
    pin_link_message(Recall(channel), "09 ac02");
    pin_link_message(Refuse { channel, accepted: 4, reason: LostReason::QueueDropped }, "0a ac02 04 0b00");
    pin_link_message(Pause(TaskId(7)), "0b 07000000");
    pin_link_message(Release(TaskId(7)), "0c 07000000");
    pin_link_message(UrgentCredit { channel, limit: 16_384 }, "0d ac02 808001");
    pin_link_message(Sized { channel, window: 512 }, "0e ac02 8004");
    pin_link_message(RefuseControl { count: 2, last: 300 }, "0f 02 ac02");
    pin_link_message(Place(channel), "10 ac02");
}

#[test]
fn every_feature_bit_is_pinned() {
    let channel = ChannelNumber(0);
    assert_eq!(NO_BODY_CRC, 1);
    assert_eq!(Record::Urgent { channel, payload: b"" }.features(), 2);
    assert_eq!(LinkMessage::UrgentCredit { channel, limit: 0 }.features(), 2);
    assert_eq!(Record::Progress { channel, time: 0 }.features(), 4);
    assert_eq!(LinkMessage::Sized { channel, window: 0 }.features(), 8);
    assert_eq!(LinkMessage::RefuseControl { count: 0, last: 0 }.features(), 16);
    assert_eq!(LinkMessage::Place(channel).features(), 32);
    assert_eq!(LZ4, 64);
}

#[test]
fn every_reason_is_pinned_and_an_unknown_one_keeps_its_text() {
    use LostReason::*;
    for (reason, bytes) in [
        (Abandoned, "0100"),
        (ClientClosed, "0200"),
        (ServerClosed, "0300"),
        (SessionExpired, "0400"),
        (ServerRestarted, "0500"),
        (WrongPeer("a".into()), "060161"),
        (Incompatible("a".into()), "070161"),
        (SessionLimit, "0800"),
        (ChannelLimit, "0900"),
        (NoQueue, "0a00"),
        (QueueDropped, "0b00"),
        (MessageTooLarge, "0c00"),
        (Violation("a".into()), "0d0161"),
        (Other("a".into()), "ff0161"),
    ] {
        pin_link_message(LinkMessage::Goodbye(Some(reason)), &format!("05 {bytes}"));
    }
    for (bytes, text) in [("05 c8 0161", "a"), ("05 c8 00", "outcome 200")] {
        let unknown = LinkMessage::decode_all(&hex(bytes)).next();
        assert_eq!(unknown, Some(Ok(LinkMessage::Goodbye(Some(Other(text.into()))))));
    }
}

#[test]
fn a_reason_that_the_first_release_lacks_is_pinned_and_has_a_text_for_it() {
    for (reason, code, text) in [
        (LostReason::Aborted, "0e", "the sender aborted"),
        (LostReason::Evicted, "0f", "the server evicted the session"),
        (LostReason::NotAdmitted, "10", "the server does not admit this sender to the task"),
    ] {
        let message = LinkMessage::Goodbye(Some(reason));
        let digits: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
        pin_link_message(message.clone(), &format!("05 {code} {:02x} {digits}", text.len()));
        assert_eq!(LinkMessage::decode_all(&hex(&format!("05 {code} 00"))).next(), Some(Ok(message)));
    }
}

#[test]
fn each_length_has_one_prefix() {
    for (len, prefix) in [(0, "00"), (254, "fe"), (255, "ff ff000000"), (65_536, "ff 00000100")] {
        let mut written = vec![0; messages::encoded_len(len) - len];
        messages::put_prefix(&mut written, len);
        assert_eq!(written, hex(prefix));
    }
    assert_eq!(messages::split_first(&hex("ff 01000000 61")), None);
}

#[test]
fn a_stream_split_at_any_byte_reads_the_same_and_any_flipped_bit_is_caught() {
    let bytes = stream(&[HELLO, SKIPPABLE, WELCOME, DATA, LINK]);
    let frames =
        [(FrameKind::Hello, HELLO), (FrameKind::Welcome, WELCOME), (FrameKind::Data, DATA), (FrameKind::Link, LINK)];
    let frames = frames.map(|(kind, frame)| (kind, hex(frame).split_off(HEADER_LEN)));
    for at in 0..bytes.len() {
        assert_eq!(read([&bytes[..at], &bytes[at..]]).unwrap(), frames, "split at {at}");
        assert_eq!(read(bytes.chunks(at + 1)).unwrap(), frames, "pieces of {}", at + 1);
        for bit in 0..8 {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << bit;
            assert!(read([&damaged[..]]).is_err_and(|error| error.is_damage() || error == WireError::BadMagic));
        }
    }
}

#[test]
fn random_messages_survive_the_builder_and_the_reader() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut frame, mut sent) = (FrameBuilder::data(Seq(seed)), Vec::new());
        for _ in 0..20 {
            let mut payload = vec![0; random.usize(..16_384) >> random.u32(..14)];
            random.fill(&mut payload);
            let channel = ChannelNumber(random.u64(..2) << random.u32(..64));
            frame.message(channel, payload.len(), [Bytes::from(payload.clone()).into()]);
            sent.push((channel, payload));
        }
        let bytes = [stream(&[HELLO]), frame.finish().to_vec()].concat();
        let (frames, mut arrived) = (read(bytes.chunks(random.usize(1..5000))).unwrap(), Vec::new());
        let (seq, records) = data_frame(&frames[1].1).unwrap();
        for record in records {
            let Ok(Record::Segment { channel, mut run }) = record else { panic!("seed {seed}: {record:?}") };
            while let Some((payload, rest)) = messages::split_first(run) {
                arrived.push((channel, payload.to_vec()));
                run = rest;
            }
        }
        assert!(seq == Seq(seed) && arrived == sent, "seed {seed}");
    }
}

#[test]
fn a_fragment_that_begins_its_frame_is_read_straight_into_its_place() {
    use std::io::{self, IoSliceMut, Read};
    use std::ops::Range;

    /// Counts the bytes that it writes to these addresses.
    struct Source<'a>(&'a [u8], Range<*const u8>, usize);
    struct Message(Vec<u8>, usize);

    impl Read for Source<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).inspect(|read| self.2 += read * usize::from(self.1.contains(&buffer.as_ptr())))
        }

        fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
            buffers.iter_mut().map(|buffer| self.read(buffer)).sum()
        }
    }

    impl Recipient for Message {
        fn on_frame(&mut self, frame: Frame<'_>) -> Result<(), WireError> {
            self.1 += frame.placed.map_or(0, |placed| placed.len);
            Ok(())
        }

        fn place(&mut self, placed: Placed) -> Option<&mut [u8]> {
            Some(&mut self.0[self.1..][..placed.len])
        }
    }

    let (sent, channel) = ((0..60_000).map(|n| (n % 251) as u8).collect::<Vec<_>>(), ChannelNumber(0));
    let mut bytes = stream(&[LINK]);
    for (seq, part) in (1..).zip(sent.chunks(20_000)) {
        let mut frame = FrameBuilder::data(Seq(seq));
        frame.record(&Record::Fragment { channel, bytes: part });
        frame.record(&Record::Progress { channel, time: seq });
        bytes.extend(frame.finish().to_vec());
    }
    let (mut reader, mut message) = (FrameReader::new(BufferPool::default()), Message(vec![0; sent.len()], 0));
    let (mut source, mut reads) = (Source(&bytes, message.0.as_ptr_range(), 0), 0);
    reader.expect_placed();
    while !source.0.is_empty() {
        reader.read(&mut source, &mut [0; 4096], &mut message).unwrap().unwrap();
        reads += 1;
    }
    assert!(message.0 == sent && message.1 == sent.len());
    // Up to 18 bytes of each come along with the fields in front of them.
    assert_eq!((source.2, reads), (sent.len() - 3 * 18, 2 + 3));
}
