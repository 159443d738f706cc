//! Pins the bytes of `docs/internals/protocol.md`. They are written from the specification, with checksums from zlib.

use std::time::Duration;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::*;
use taskwire::{Bytes, LostReason, TaskId};

const HELLO: &str = "01000000 25000000 d907b7f1 51fccb6e 02 02 00 01 036a6f62 ac02 0177 026d65 904e 03 0102030405060708090a0b0c0d0e0f10 00 00 00";
const RESUME: &str = "01000000 27000000 3d2446e4 ede1822f 02 02 00 01 036a6f62 ac02 0177 026d65 904e 03 0102030405060708090a0b0c0d0e0f10 01 8102 00 00";
const WELCOME: &str = "02000000 0e000000 cb8ec066 6c06a8a7 01 00 8102 05 904e 808002 808004 10";
const DATA: &str = "03000000 0c000000 2e9c72ae d20d67c3 8001 02 09 04000000 026869 00";
const LINK: &str = "04000000 03000000 1ccb8c49 06455fe9 02 0307";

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
fn handshake_frames_are_pinned() {
    let (silence_timeout, body) = (Duration::from_secs(10), |frame| hex(frame).split_off(HEADER_LEN));
    for (resume, bytes) in [(None, HELLO), (Some(257), RESUME)] {
        let hello = Hello {
            options: Options { no_body_crc: false, lz4: true },
            job: "job".into(),
            epoch: 300,
            worker: "w".into(),
            name: "me".into(),
            silence_timeout,
            connection: 3,
            session: 0x100f_0e0d_0c0b_0a09_0807_0605_0403_0201,
            resume,
            origin: None,
            offer: None,
        };
        assert_eq!(hello.encode().to_vec(), hex(bytes));
        assert_eq!(Hello::decode(&body(bytes)), Ok(hello));
    }
    let limits = Limits { guaranteed_window: 32_768, max_message_size: 65_536, max_channels: 16 };
    let options = Options { no_body_crc: true, lz4: false };
    let welcome = Welcome { options, incarnation: 257, received: Seq(5), silence_timeout, limits };
    assert_eq!(welcome.encode().to_vec(), hex(WELCOME));
    assert_eq!(Welcome::decode(&body(WELCOME)), Ok(welcome));
}

#[test]
fn the_origin_of_a_meshs_client_is_pinned() {
    let body = hex(&format!("{} 01 8102 07 00", HELLO.strip_suffix("00 00").unwrap())).split_off(HEADER_LEN);
    let hello = Hello::decode(&body).unwrap();
    assert_eq!(hello.origin.map(|origin| (origin.incarnation, origin.serial)), Some((257, 7)));
    assert_eq!(hello.encode().to_vec()[HEADER_LEN..], body);
}

#[test]
fn an_offer_of_shared_memory_is_pinned() {
    let numbers = ["01", "02", "03"].map(|low| format!("{low}{}", "00".repeat(15))).concat();
    let ends = "00000000000000000000ffff7f000001 0101 00000000000000000000000000000001 0700";
    let body = hex(&format!("{} 01 {numbers} {ends}", HELLO.strip_suffix("00").unwrap())).split_off(HEADER_LEN);
    let hello = Hello::decode(&body).unwrap();
    let ends = Offer::ends("127.0.0.1:257".parse().unwrap(), "[::1]:7".parse().unwrap());
    assert_eq!(hello.offer, Some(Offer { name: 1, server_proof: 2, client_proof: 3, ends }));
    assert_eq!(hello.encode().to_vec()[HEADER_LEN..], body);
}

#[test]
fn a_handshake_frame_has_exactly_its_fields_and_a_name_is_short() {
    let [hello, welcome] = [RESUME, WELCOME].map(|frame| hex(&format!("{frame} 00")).split_off(HEADER_LEN));
    (0..=hello.len()).for_each(|end| assert_eq!(Hello::decode(&hello[..end]).is_ok(), end == hello.len() - 1));
    (0..=welcome.len()).for_each(|end| assert_eq!(Welcome::decode(&welcome[..end]).is_ok(), end == welcome.len() - 1));
    for (len, prefix, is_legal) in [(0, "00", true), (255, "ff01", true), (256, "8002", false)] {
        let body = hex(&HELLO.replace("026d65", &format!("{prefix}{}", "61".repeat(len))));
        assert_eq!(Hello::decode(&body[HEADER_LEN..]).is_ok(), is_legal, "a name of {len} bytes");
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
        (
            Record::Open { channel, source, target, tenure: Tenure::Leased, credit: 128 },
            "01 ac02 01000000 0d0c0b0a 00 8001",
        ),
        (Record::Segment { channel, run: b"\x01a" }, "02 ac02 02000000 0161"),
        (Record::Begin { channel, len: 1024, payment: Payment::Credit }, "03 ac02 8008 00"),
        (Record::Begin { channel, len: 1024, payment: Payment::Reservation }, "03 ac02 8008 01"),
        (
            Record::Ask(target, Ask { spent: 1, wanted: 300, unfinished: 2, next: TaskId(7) }),
            "04 0d0c0b0a 01 ac02 02 07000000",
        ),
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
        (Record::Tenure { channel, tenure: Tenure::Shared }, "0e ac02 01"),
        (Record::Tenure { channel, tenure: Tenure::Finished }, "0e ac02 02"),
    ] {
        let (mut frame, body) = (FrameBuilder::data(Seq(1)), hex(&format!("01 {bytes}")));
        frame.record(&record);
        assert_eq!(frame.finish().to_vec()[HEADER_LEN..], body, "{record:?}");
        assert_eq!(data_frame(&body).unwrap().1.collect::<Vec<_>>(), [Ok(record)]);
    }
}

#[test]
fn every_link_message_is_pinned() {
    use LinkMessage::{Ack, AckRequest, ControlCredit, Goodbye, Pause, Ping, Pong, Refuse, RefuseControl, Release};
    let channel = ChannelNumber(300);
    pin_link_message(Ack(Seq(u64::MAX)), "01 ffffffffffffffffff01");
    pin_link_message(AckRequest, "02");
    pin_link_message(Ping(0), "03 00");
    pin_link_message(Pong(128), "04 8001");
    pin_link_message(Goodbye(None), "05 0000");
    pin_link_message(LinkMessage::Mismatch(Mismatch::Job("a".into())), "06 00 0161");
    pin_link_message(LinkMessage::Mismatch(Mismatch::Epoch(300)), "06 01 ac02");
    pin_link_message(LinkMessage::Mismatch(Mismatch::Worker("a".into())), "06 02 0161");
    pin_link_message(LinkMessage::Mismatch(Mismatch::Identity), "06 03");
    let grant = Grant { data: 1, markers: 2, urgent: 3, lead: 4, reserved: Ticket(5), recalls: 6, ..Grant::default() };
    pin_link_message(LinkMessage::Grant(channel, Grant { is_placed: true, ..grant }), "07 ac02 01020304 00 0506 01 00");
    let timed = Grant { window: Some(512), is_retired: true, ..grant };
    pin_link_message(LinkMessage::Grant(channel, timed), "07 ac02 01020304 01 8004 0506 00 01");
    pin_link_message(Refuse { channel, accepted: 4, reason: LostReason::QueueDropped }, "08 ac02 04 0b00");
    let places = Places { limit: 300, credit: 2, is_refused: true, passed_over: Some(TaskId(8)) };
    pin_link_message(LinkMessage::Places(TaskId(7), places), "09 07000000 ac02 02 01 01 08000000");
    pin_link_message(Pause(TaskId(7)), "0a 07000000");
    pin_link_message(Release(TaskId(7)), "0b 07000000");
    pin_link_message(ControlCredit(5), "0c 05");
    pin_link_message(RefuseControl { count: 2, last: 300 }, "0d 02 ac02");
}

#[test]
fn every_reason_is_pinned() {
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
        (Aborted, "0e00"),
        (Evicted, "0f00"),
        (NotAdmitted, "1000"),
        (ServerGone, "1100"),
        (ReactorStopped, "1200"),
        (Unreachable("a".into()), "130161"),
        (Tls("a".into()), "140161"),
        (Disconnected("a".into()), "150161"),
        (Other("a".into()), "160161"),
    ] {
        pin_link_message(LinkMessage::Goodbye(Some(reason)), &format!("05 {bytes}"));
    }
}

#[test]
fn an_unknown_tag_code_or_flag_is_a_violation() {
    for bytes in ["00", "0e", "05 1700", "06 04", "09 07000000 01 01 02"] {
        assert!(matches!(LinkMessage::decode_all(&hex(bytes)).next(), Some(Err(WireError::Violation(_)))), "{bytes}");
    }
    for bytes in ["01 00 01", "01 0f 01", "01 0e 01 03", "01 03 01 8008 02"] {
        assert!(matches!(data_frame(&hex(bytes)).unwrap().1.next(), Some(Err(WireError::Violation(_)))), "{bytes}");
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
    let bytes = stream(&[HELLO, WELCOME, DATA, LINK]);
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
