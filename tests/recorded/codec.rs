//! Today's codec against every recorded frame.

use crate::decoder::{LINK_MESSAGES, RECORDS, kind};
use crate::recording::{ALL, lines};
use std::collections::BTreeSet;
use taskwire::internals::wire::{
    FrameBuilder, FrameKind, HEADER_LEN, Header, Hello, LinkMessage, MAX_BODY_LEN, Welcome, data_frame,
};

fn encode_again(bytes: &[u8]) -> Vec<u8> {
    let (header, body) = bytes.split_first_chunk::<HEADER_LEN>().unwrap();
    let frame = match Header::decode(header, MAX_BODY_LEN).unwrap().kind {
        FrameKind::Hello => Hello::decode(body).unwrap().encode(),
        FrameKind::Welcome => Welcome::decode(body).unwrap().encode(),
        FrameKind::Data => {
            let (seq, records) = data_frame(body).unwrap();
            let mut frame = FrameBuilder::data(seq);
            records.for_each(|record| frame.record(&record.unwrap()));
            frame.finish()
        }
        FrameKind::Link => {
            let mut frame = FrameBuilder::new(FrameKind::Link);
            LinkMessage::decode_all(body).for_each(|message| frame.link_message(&message.unwrap()));
            frame.finish()
        }
        other => panic!("no frame was recorded as {other:?}"),
    };
    frame.to_vec()
}

#[test]
fn every_frame_decodes_and_encodes_to_the_same_bytes() {
    for line in ALL.into_iter().flat_map(lines) {
        assert!(encode_again(&line.bytes) == line.bytes, "{:?}", line.frame);
    }
}

#[test]
fn the_recordings_hold_every_record_and_link_message() {
    for (kind, count) in [(kind::DATA, RECORDS.len()), (kind::LINK, LINK_MESSAGES.len())] {
        let frames = ALL.into_iter().flat_map(lines).map(|line| line.frame).filter(|frame| frame.kind == kind);
        let tags: BTreeSet<_> = frames.flat_map(|frame| frame.entries).map(|entry| entry.tag).collect();
        assert_eq!(tags, (1..=count as u8).collect(), "in frames of kind {kind}");
    }
}
