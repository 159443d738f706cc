//! What a peer may not do with places, urgent markers and progress, and the nearest thing that it may.

use crate::pair::{MOMENT, SOURCE, TARGET, WINDOW};
use crate::targets::codec::{broken_rule, data, decode_link, frames, link};
use crate::targets::invent::{MAX_MESSAGE_SIZE, ZEROES, plain_hello, plain_welcome};
use std::io::{Read, Write};
use taskwire::internals::network::{Network, Path, Shape, Socket};
use taskwire::internals::wire::{
    Ask, ChannelNumber, Ending, FrameKind, Grant, LinkMessage, MAGIC, MARKER_OVERHEAD, MARKER_WINDOW, MAX_MARKER_LEN,
    PROGRESS_COST, Payment, Places, Record, Seq, Tenure, messages,
};
use taskwire::{AsyncClient, ClientConfig, IConnection, LinkConfig, ServerConfig, TaskId};

const CHANNEL: ChannelNumber = ChannelNumber(0);
const ASK: Record = ask(TARGET, 0, 1);
const OPEN: Record = open(0, TARGET, WINDOW);
const SOME_PROGRESS: Record = Record::Progress { channel: CHANNEL, time: 7 };
const BEGIN: Record = Record::Begin { channel: CHANNEL, len: 2000, payment: Payment::Credit };
const HALF: Record = Record::Fragment { channel: CHANNEL, bytes: &[0; 1000] };

const fn ask(task: TaskId, spent: u64, wanted: u64) -> Record<'static> {
    Record::Ask(task, Ask { spent, wanted, unfinished: wanted, next: TaskId(0) })
}

const fn open(channel: u64, target: TaskId, credit: usize) -> Record<'static> {
    let (channel, credit) = (ChannelNumber(channel), credit as u64);
    Record::Open { channel, source: SOURCE, target, tenure: Tenure::Leased, credit }
}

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
fn tell_server(records: &[Record<'_>]) -> Option<String> {
    let mut network = Network::new(0);
    let config = ServerConfig::new().guaranteed_window(WINDOW).max_window(WINDOW).max_channels(2);
    let server = network.bind(config.link(LinkConfig::new().max_message_size(MAX_MESSAGE_SIZE))).unwrap();
    let _queue = server.register_queue(TARGET).unwrap();
    let mut socket = network.connect_bare(&Path::new(Shape { capacity: 1 << 20, ..Shape::default() })).unwrap();
    socket.write_all(&[&MAGIC[..], &plain_hello(1, 0, None).encode().to_vec()].concat()).unwrap();
    for (seq, record) in (1..).zip(records) {
        network.run_for(MOMENT / 10);
        socket.write_all(&data(Seq(seq), std::slice::from_ref(record)).to_vec()).unwrap();
    }
    network.run_for(MOMENT);
    complaint(&mut socket)
}

/// A client, and the socket of a server that has just welcomed it.
fn greet_client(network: &mut Network) -> (AsyncClient, Socket) {
    network.bind_bare();
    let client = network.connect(ClientConfig::new(), &Path::default()).unwrap();
    network.run_for(MOMENT);
    let mut socket = network.accept_bare().unwrap();
    socket.write_all(&[&MAGIC[..], &plain_welcome(Seq(0)).encode().to_vec()].concat()).unwrap();
    (client, socket)
}

/// The last record, and only that, has to break a rule with these words in it.
#[track_caller]
fn check(records: &[Record<'_>], rule: &str) {
    assert_eq!(tell_server(&records[..records.len() - 1]), None);
    let complaint = tell_server(records);
    assert!(complaint.as_ref().is_some_and(|text| text.contains(rule)), "{complaint:?} lacks {rule:?}");
}

#[test]
fn a_channel_needs_a_place_that_was_granted_for_its_task_and_is_not_used_or_given_up() {
    let second = open(1, TARGET, 0);
    check(&[OPEN], "without a place");
    check(&[ask(TaskId(8), 0, 1), OPEN], "without a place");
    check(&[ASK, OPEN, second.clone()], "without a place");
    check(&[ASK, ask(TARGET, 1, 1), OPEN], "without a place");
    check(&[ask(TaskId(8), 0, 1), ask(TARGET, 0, 2), OPEN, second], "without a place");
}

#[test]
fn a_channel_starts_with_no_more_than_the_guaranteed_window() {
    check(&[ask(TARGET, 0, 2), OPEN, open(1, TARGET, WINDOW + 1)], "too much credit");
}

#[test]
fn a_request_never_goes_back() {
    check(&[ask(TARGET, 5, 9), ask(TARGET, 5, 9), ask(TARGET, 4, 9)], "went back");
    check(&[ask(TARGET, 5, 9), ask(TARGET, 5, 8)], "went back");
    check(&[ask(TARGET, 5, 9), OPEN, ask(TARGET, 5, 9)], "went back");
    check(&[ask(TARGET, 0, u64::MAX), ask(TARGET, u64::MAX, u64::MAX), ask(TARGET, 2, 1)], "went back");
}

#[test]
fn a_session_has_no_more_requests_than_the_server_has_places() {
    let [a, b, c] = [10, 11, 12].map(TaskId);
    check(&[ask(a, 0, 5), ask(b, 0, 5), ask(b, 0, 6), ask(a, 5, 5), ask(c, 0, 1), ask(a, 5, 6)], "too many tasks");
}

#[test]
fn refused_channels_count_until_they_are_dismissed() {
    // Credit for a task without a queue has a channel refused.
    let (task, dismiss) = (TaskId(99), Record::Dismiss { channel: CHANNEL });
    let [a, b, c, d] = [0, 1, 2, 3].map(|channel| open(channel, task, 1));
    check(&[ask(task, 0, 4), a, b, dismiss, c, d], "more channels");
}

#[test]
fn a_run_holds_no_message_above_the_size_limit() {
    let segment = |len| {
        let mut run = vec![0; 1 + messages::encoded_len(len)];
        messages::put_prefix(&mut run[1..], len);
        run
    };
    // The longest that is legal gets as far as the check of its credit.
    for (len, rule) in [(MAX_MESSAGE_SIZE, "without credit"), (MAX_MESSAGE_SIZE + 1, "out of range")] {
        check(&[ASK, OPEN, Record::Segment { channel: CHANNEL, run: &segment(len) }], rule);
    }
}

#[test]
fn urgent_markers_stop_at_their_credit_and_use_no_other() {
    let half = (MARKER_WINDOW / 2 - MARKER_OVERHEAD) as usize;
    let marker = Record::Marker { channel: CHANNEL, payload: &ZEROES[..half] };
    let records = [ASK, OPEN, urgent(half), urgent(half), marker.clone(), marker, run(WINDOW), urgent(0)];
    check(&records, "without credit");
}

#[test]
fn an_urgent_marker_has_a_size_limit() {
    assert_eq!(tell_server(&[ASK, OPEN, urgent(MAX_MARKER_LEN)]), None);
    check(&[ASK, OPEN, urgent(MAX_MARKER_LEN + 1)], "size limit");
}

#[test]
fn progress_costs_once_after_a_message_and_may_overdraw() {
    let rest = WINDOW - 1 - PROGRESS_COST as usize;
    let records = [ASK, OPEN, SOME_PROGRESS, run(1), SOME_PROGRESS, SOME_PROGRESS, run(rest), SOME_PROGRESS, run(1)];
    check(&records, "without credit");
}

#[test]
fn only_an_urgent_marker_may_come_between_fragments() {
    check(&[ASK, OPEN, BEGIN, urgent(1), HALF, urgent(1), HALF, BEGIN, HALF, SOME_PROGRESS], "interrupted");
}

#[test]
fn a_signal_needs_a_channel_that_is_open_and_has_had_credit() {
    let finish = |channel| Record::End { channel, ending: Ending::Finished };
    for signal in [urgent(0), SOME_PROGRESS] {
        check(&[ASK, OPEN, finish(CHANNEL), signal.clone()], "not open");
        check(&[ask(TaskId(99), 0, 1), open(0, TaskId(99), 0), signal], "before it had credit");
    }
}

#[test]
fn progress_at_the_highest_limit_overflows_nothing() {
    let network = &mut Network::new(0);
    let (client, mut socket) = greet_client(network);
    let mut channel = client.channel(SOURCE, TARGET).unwrap();
    network.run_for(MOMENT);
    let places = LinkMessage::Places(TARGET, Places { limit: 1, ..Places::default() });
    socket.write_all(&link(&[places]).to_vec()).unwrap();
    network.run_for(MOMENT);
    // The forfeit spends all of it but the guaranteed window.
    let grant = LinkMessage::Grant(CHANNEL, Grant { data: u64::MAX, recalls: 1, ..Grant::default() });
    socket.write_all(&link(&[grant]).to_vec()).unwrap();
    network.run_for(MOMENT);
    channel.try_send(&ZEROES[..WINDOW - 10]).unwrap();
    channel.send_progress(1).unwrap();
    network.run_for(MOMENT);
    assert_eq!(client.stats().channels[0].credit, 0);
}

#[test]
#[cfg(feature = "lz4")]
fn a_compressed_frame_needs_agreement_and_has_to_expand_to_a_legal_length_that_it_claims() {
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
    assert!(error.unwrap().to_string().contains("not agreed"));
}
