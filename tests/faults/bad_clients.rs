//! A bad client costs its own connection, a count and at most a line in the log.

use crate::log;
use crate::mock::{Peer, ask, data_frame, hello, link_frame, open};
use crate::rig::*;
use crate::support::{KIB, serve, wait_until};
use std::net::Shutdown;
use std::time::Instant;
use taskwire::internals::wire::{
    ChannelNumber, Ending, FrameKind, HEADER_LEN, Header, LinkMessage, MAGIC, Payment, Record, Seq,
};
use taskwire::{AsyncClient, Delivery, IConnection, LinkConfig, LostReason, Server, ServerConfig, TaskId, TaskQueue};

const CHANNEL: ChannelNumber = ChannelNumber(0);

/// A server with an honest client, which must never notice the others.
pub struct Target {
    pub server: Server,
    queue: TaskQueue,
    bystander: (AsyncClient, TaskQueue),
    events: Events,
}

impl Target {
    pub fn new(link: LinkConfig) -> Self {
        log::start(tracing::Level::WARN);
        let events = Events::default();
        let config = ServerConfig::new().link(events.watch(link)).guaranteed_window(4 * KIB).max_channels(50);
        let (context, server) = serve(config);
        let client = context.connect_async_with(server.local_addr(), client_config(quiet_link())).unwrap();
        let bystander = (client, server.register_queue(TaskId(99)).unwrap());
        assert_flows(&bystander.0, &bystander.1);
        Self { queue: server.register_queue(TASK).unwrap(), server, bystander, events }
    }

    fn connect(&self) -> Peer {
        Peer::connect(self.server.local_addr())
    }

    fn join(&self) -> Peer {
        Peer::join(self.server.local_addr())
    }

    #[track_caller]
    fn assert_unharmed_after(&self, incidents: u64) {
        wait_until("only the bystander is connected", || self.server.stats().connections == 1);
        assert_flows(&self.bystander.0, &self.bystander.1);
        let stats = self.server.stats();
        assert_eq!((stats.rejected_connections + stats.checksum_failures, stats.resumes), (incidents, 0));
    }

    #[track_caller]
    pub fn assert_logged(&self, cause: &str) {
        wait_until("a warning is logged", || !self.events.warnings().is_empty());
        assert!(self.events.warnings()[0].contains(cause), "{:?} lacks {cause:?}", self.events.warnings());
    }
}

fn header(kind: u8, body_len: u32) -> [u8; HEADER_LEN] {
    let mut bytes = Header { kind: FrameKind::Data, body_len, body_crc: 0 }.encode();
    bytes[0] = kind;
    let checksum = crc32fast::hash(&bytes[..12]);
    bytes[12..].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn a_stranger_is_dropped_at_its_first_wrong_bytes() {
    let after_magic = |bytes: &[u8]| [&MAGIC, bytes].concat();
    let mut noise = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let openings = [
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(), "does not speak"),
        (b"SSH-2.0-OpenSSH_9.6\r\n".to_vec(), "does not speak"),
        (b"\x16\x03\x01\x02\x00\x01".to_vec(), "uses TLS"),
        (b"\n".to_vec(), "does not speak"),
        (noise.clone(), "does not speak"),
        (after_magic(&noise), "checksum"),
        (after_magic(&header(1, u32::MAX)), "size limit"),
        (after_magic(&header(1, 100_000)), "size limit"),
        (after_magic(&header(0x55, 0)), "unknown frame kind"),
        (after_magic(&data_frame(1, &[open(0, TASK)])), "hello"),
    ];
    for (opening, cause) in openings {
        let target = Target::new(quiet_link());
        let mut stranger = target.connect();
        stranger.write(&opening);
        assert_eq!(stranger.frame(), None, "a stranger learns nothing");
        drop(stranger);
        target.assert_logged(cause);
        target.assert_unharmed_after(1);
        assert_eq!(target.server.stats().sessions, 1);
    }
}

#[test]
fn a_flood_of_probes_is_counted_in_full_and_logged_once_a_second() {
    let (target, started) = (Target::new(quiet_link()), Instant::now());
    for _ in 0..200 {
        let mut probe = target.connect();
        probe.write(b"GET / HTTP/1.1\r\n\r\n");
        probe.expect_hang_up();
    }
    target.assert_unharmed_after(200);
    target.assert_logged("127.0.0.1");
    assert!(target.events.warnings().len() as u64 <= 1 + started.elapsed().as_secs());
}

#[test]
fn a_client_that_breaks_a_rule_loses_its_session_and_its_consumer_is_told() {
    let records = |records: &[Record<'_>]| data_frame(2, records);
    let begin = |len, payment| Record::Begin { channel: CHANNEL, len, payment };
    let marker = Record::Marker { channel: CHANNEL, payload: &[0; 8 * KIB] };
    let control = Record::Control { source: SOURCE, target: TASK, payload: &[0; 60 * KIB] };
    let finish = Record::End { channel: CHANNEL, ending: Ending::Finished };
    let offences = [
        (header(3, u32::MAX).to_vec(), "size limit"),
        (header(0x55, 0).to_vec(), "unknown frame kind"),
        (hello().encode().to_vec(), "handshake"),
        (data_frame(3, &[]), "skipped"),
        (link_frame(&[LinkMessage::Ack(Seq(1))]), "server's message"),
        (records(&[Record::Segment { channel: CHANNEL, run: &[0; 4 * KIB + 1] }]), "without credit"),
        (records(&[Record::Segment { channel: CHANNEL, run: b"\x09short" }]), "whole messages"),
        (records(&[Record::Segment { channel: ChannelNumber(5), run: b"\0" }]), "not open"),
        (records(&[begin(1 << 20, Payment::Credit)]), "without credit"),
        (records(&[begin(1 << 20, Payment::Reservation)]), "without its reservation"),
        (records(&[begin(u32::MAX as usize, Payment::Reservation)]), "out of range"),
        (records(&[begin(2000, Payment::Credit), finish]), "middle of a message"),
        (records(&[Record::Fragment { channel: CHANNEL, bytes: b"stray" }]), "no message"),
        (records(&[Record::Forfeit { channel: CHANNEL, credit: u64::MAX }]), "without credit"),
        (records(&vec![marker; 3]), "without credit"),
        (records(&vec![control; 6]), "without credit"),
        (records(&[open(0, TASK)]), "twice"),
        (records(&[open(1, TASK)]), "without a place"),
    ];
    for (offence, rule) in offences {
        let target = Target::new(quiet_link());
        let mut offender = target.join();
        offender.send(&[ask(TASK), open(0, TASK)]);
        offender.write(&offence);
        let reason = offender.goodbye();
        assert!(matches!(&reason, LostReason::Violation(text) if text.contains(rule)), "{reason} lacks {rule:?}");
        drop(offender);

        let loss = std::iter::from_fn(|| target.queue.try_recv().ok()).find_map(|delivery| match delivery {
            Delivery::Lost(lost) => Some(lost.reason().clone()),
            _ => None,
        });
        assert_eq!(loss, Some(reason));
        target.assert_logged(rule);
        target.assert_unharmed_after(1);
        let stats = target.server.stats();
        assert_eq!((stats.sessions, stats.channels.len(), stats.borrowed_bytes), (1, 1, 0), "{rule}");
    }
}

#[test]
fn a_frame_that_is_cut_short_or_damaged_delivers_nothing() {
    let target = Target::new(quiet_link());
    let frame = data_frame(1, &[ask(TASK), open(0, TASK), Record::Segment { channel: CHANNEL, run: b"\x02hi" }]);
    for at in 0..frame.len() {
        let (mut truncating, mut damaging) = (target.join(), target.join());
        truncating.write(&frame[..at]);
        truncating.stream.shutdown(Shutdown::Write).unwrap();
        truncating.expect_hang_up();
        let mut damaged = frame.clone();
        damaged[at] ^= 1;
        damaging.write(&damaged);
        damaging.expect_hang_up();
    }
    target.assert_logged("checksum");
    target.assert_unharmed_after(frame.len() as u64);
    assert_eq!(target.server.stats().checksum_failures, frame.len() as u64);
    assert!(target.queue.try_recv().is_err());
}

#[test]
fn silent_connections_do_not_keep_a_real_client_waiting() {
    let target = Target::new(quiet_link());
    let _silent: Vec<_> = (0..200).map(|_| target.connect()).collect();
    wait_until("all are accepted", || target.server.stats().connections == 201);
    assert_flows(&Scoped::default().connect_async(target.server.local_addr()).unwrap(), &target.queue);
}

#[test]
fn silent_and_dribbling_connections_expire_on_one_deadline_for_the_whole_handshake() {
    let target = Target::new(quiet_link().handshake_timeout(ms(150)));
    let earlier = target.server.stats().rejected_connections;
    let mut peers: Vec<_> = (0..40).map(|_| target.connect()).collect();
    peers[..20].iter_mut().for_each(|peer| peer.write(&MAGIC));
    let mut unfinished = header(1, 2048).into_iter().chain(std::iter::repeat_n(0, 2047));
    wait_until("all have expired", || {
        let byte = unfinished.next();
        peers[..20].iter_mut().for_each(|peer| peer.write(byte.as_slice()));
        target.server.stats().rejected_connections == earlier + 40
    });
    peers.iter_mut().for_each(Peer::expect_hang_up);
    target.assert_logged("handshake timed out");
    target.assert_unharmed_after(earlier + 40);
}
