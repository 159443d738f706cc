//! What a peer may not do with urgent markers, progress and their notices, and the nearest thing that it may.

use crate::pair::{MOMENT, SOURCE, TARGET, WINDOW};
use crate::targets::codec::{broken_rule, data, decode_link, frames, link};
use crate::targets::invent::{ALL_FEATURES, ZEROES, plain_hello, plain_welcome};
use std::io::{Read, Write};
use taskwire::internals::network::{Network, Path, Socket};
use taskwire::internals::wire::{
    ChannelNumber, Ending, FrameKind, LinkMessage, MAGIC, MARKER_OVERHEAD, MARKER_WINDOW, MAX_MARKER_LEN, PROGRESS,
    PROGRESS_COST, Payment, Record, Seq, URGENT,
};
use taskwire::{AsyncClient, ClientConfig, IConnection, ServerConfig, TaskId};

const CHANNEL: ChannelNumber = ChannelNumber(0);
const OPEN: Record = Record::Open { channel: CHANNEL, source: SOURCE, target: TARGET };
const SOME_PROGRESS: Record = Record::Progress { channel: CHANNEL, time: 7 };
const BEGIN: Record = Record::Begin { channel: CHANNEL, len: 2000, payment: Payment::Credit };
const HALF: Record = Record::Fragment { channel: CHANNEL, bytes: &[0; 1000] };

fn urgent(len: usize) -> Record<'static> {
    Record::Urgent { channel: CHANNEL, payload: &ZEROES[..len] }
}

/// Empty messages that cost this much.
fn run(cost: usize) -> Record<'static> {
    Record::Segment { channel: CHANNEL, run: &ZEROES[..cost] }
}

/// The rule that the other end of `socket` says was broken.
fn complaint(socket: &mut Socket) -> Option<String> {
    let mut heard = Vec::new();
    _ = socket.read_to_end(&mut heard);
    let links = frames(&heard, usize::MAX).0.into_iter().filter(|(kind, _)| *kind == FrameKind::Link);
    links.flat_map(|(_, body)| decode_link(&body).unwrap()).find_map(|message| broken_rule(&message))
}

/// Sends each record in a frame of its own, to a server with two places and a queue that nobody reads.
fn tell_server(features: u64, records: &[Record<'_>]) -> Option<String> {
    let mut network = Network::new(0);
    let config = ServerConfig::new().guaranteed_window(WINDOW).max_window(WINDOW).max_channels(2);
    let server = network.bind(config).unwrap();
    let _queue = server.register_queue(TARGET).unwrap();
    let mut socket = network.connect_bare(&Path::default()).unwrap();
    socket.write_all(&[&MAGIC[..], &plain_hello(features, 0, None).encode().to_vec()].concat()).unwrap();
    for (seq, record) in (1..).zip(records) {
        network.run_for(MOMENT / 10);
        socket.write_all(&data(Seq(seq), std::slice::from_ref(record)).to_vec()).unwrap();
    }
    network.run_for(MOMENT);
    complaint(&mut socket)
}

/// A client, and the socket of a server that has just agreed to `features`.
fn greet_client(network: &mut Network, features: u64) -> (AsyncClient, Socket) {
    network.bind_bare();
    let client = network.connect(ClientConfig::new(), &Path::default()).unwrap();
    network.run_for(MOMENT);
    let mut socket = network.accept_bare().unwrap();
    socket.write_all(&[&MAGIC[..], &plain_welcome(features, Seq(0)).encode().to_vec()].concat()).unwrap();
    (client, socket)
}

/// The last record, and only that, has to break a rule with these words in it.
#[track_caller]
fn check(features: u64, records: &[Record<'_>], rule: &str) {
    assert_eq!(tell_server(features, &records[..records.len() - 1]), None);
    let complaint = tell_server(features, records);
    assert!(complaint.as_ref().is_some_and(|text| text.contains(rule)), "{complaint:?} lacks {rule:?}");
}

#[test]
fn each_signal_needs_its_own_feature() {
    check(ALL_FEATURES & !URGENT, &[OPEN, SOME_PROGRESS, urgent(0)], "feature");
    check(ALL_FEATURES & !PROGRESS, &[OPEN, urgent(0), SOME_PROGRESS], "feature");
}

#[test]
fn urgent_markers_stop_at_their_credit_and_use_no_other() {
    let half = (MARKER_WINDOW / 2 - MARKER_OVERHEAD) as usize;
    let marker = Record::Marker { channel: CHANNEL, payload: &ZEROES[..half] };
    let records = [OPEN, urgent(half), urgent(half), marker.clone(), marker, run(WINDOW), urgent(0)];
    check(ALL_FEATURES, &records, "without credit");
}

#[test]
fn an_urgent_marker_has_a_size_limit() {
    assert_eq!(tell_server(ALL_FEATURES, &[OPEN, urgent(MAX_MARKER_LEN)]), None);
    check(ALL_FEATURES, &[OPEN, urgent(MAX_MARKER_LEN + 1)], "size limit");
}

#[test]
fn progress_costs_once_after_a_message_and_may_overdraw() {
    let rest = WINDOW - 1 - PROGRESS_COST as usize;
    let records = [OPEN, SOME_PROGRESS, run(1), SOME_PROGRESS, SOME_PROGRESS, run(rest), SOME_PROGRESS, run(1)];
    check(ALL_FEATURES, &records, "without credit");
}

#[test]
fn only_an_urgent_marker_may_come_between_fragments() {
    check(ALL_FEATURES, &[OPEN, BEGIN, urgent(1), HALF, urgent(1), HALF, BEGIN, HALF, SOME_PROGRESS], "interrupted");
}

#[test]
fn a_signal_needs_a_channel_that_is_open_and_has_had_credit() {
    let finish = |channel| Record::End { channel, ending: Ending::Finished };
    let others = [1, 2].map(ChannelNumber);
    // Their ends are never taken, so they keep both places.
    let fill = others.map(|channel| [Record::Open { channel, source: SOURCE, target: TARGET }, finish(channel)]);
    for signal in [urgent(0), SOME_PROGRESS] {
        check(ALL_FEATURES, &[OPEN, finish(CHANNEL), signal.clone()], "not open");
        check(ALL_FEATURES, &[fill.as_flattened(), &[OPEN, signal.clone()]].concat(), "before it had credit");
        let without_queue = Record::Open { channel: CHANNEL, source: SOURCE, target: TaskId(99) };
        check(ALL_FEATURES, &[without_queue, signal], "before it had credit");
    }
}

#[test]
fn each_notice_needs_its_own_feature() {
    let channel = CHANNEL;
    use LinkMessage::{Place, Sized, UrgentCredit};
    for notice in [UrgentCredit { channel, limit: 1 }, Sized { channel, window: 1 }, Place(channel)] {
        for (features, is_refused) in [(notice.features(), None), (ALL_FEATURES & !notice.features(), Some(true))] {
            let network = &mut Network::new(0);
            let (_client, mut socket) = greet_client(network, features);
            socket.write_all(&link(std::slice::from_ref(&notice)).to_vec()).unwrap();
            network.run_for(MOMENT);
            assert_eq!(complaint(&mut socket).map(|rule| rule.contains("feature")), is_refused, "{notice:?}");
        }
    }
}

#[test]
fn progress_at_the_highest_limit_overflows_nothing() {
    let network = &mut Network::new(0);
    let (client, mut socket) = greet_client(network, ALL_FEATURES);
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    network.run_for(MOMENT);
    // The forfeit spends all of it but the guaranteed window.
    let credit = LinkMessage::Credit { channel: CHANNEL, data: u64::MAX, markers: 0, lead: 0 };
    socket.write_all(&link(&[credit, LinkMessage::Recall(CHANNEL)]).to_vec()).unwrap();
    network.run_for(MOMENT);
    channel.try_send(&ZEROES[..WINDOW - 10]).unwrap();
    channel.send_progress(1).unwrap();
    network.run_for(MOMENT);
    assert_eq!(client.stats().channels[0].credit, 0);
}

#[test]
#[cfg(feature = "lz4")]
fn a_compressed_frame_needs_its_feature_and_has_to_expand_to_a_legal_length_that_it_claims() {
    use crate::targets::codec::frames;
    use crate::targets::lz4::{claiming, expand};
    use taskwire::internals::wire::{FrameKind, MAX_BODY_LEN};

    // One literal, a match that repeats it, and the five literals that a block ends with.
    let block = |len: usize| {
        let extra = len - 1 - 5 - 19;
        [&[0x1f, 7, 1, 0][..], &vec![0xff; extra / 255], &[(extra % 255) as u8, 0x50, 7, 7, 7, 7, 7]].concat()
    };
    let read = |claimed: usize, len| expand(&claiming(claimed as u32, &block(len)), &Default::default(), usize::MAX);
    assert!(read(MAX_BODY_LEN, MAX_BODY_LEN) == (vec![(FrameKind::Data, vec![7; MAX_BODY_LEN])], None));
    for (claimed, len, rule) in [
        (MAX_BODY_LEN + 1, MAX_BODY_LEN + 1, "size limit"),
        (u32::MAX as usize, 100, "size limit"),
        (MAX_BODY_LEN, 100 << 20, "does not expand"),
        (100, 101, "does not expand"),
        (101, 100, "does not expand"),
    ] {
        let (frames, error) = read(claimed, len);
        assert!(frames.is_empty() && error.unwrap().to_string().contains(rule), "{claimed} for {len}: {error:?}");
    }
    let (_, error) = frames(&[&MAGIC[..], &claiming(100, &block(100))].concat(), usize::MAX);
    assert!(error.unwrap().to_string().contains("feature"));
}
