//! What a session leaves behind while a stalled task still holds one of its channels.

use crate::formula::Settings;
use crate::support::{KIB, MIB, loopback, wait_until};
use crate::{Side, TaskId};
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use taskwire::internals::wire::{
    ChannelNumber, Ending, FrameBuilder, FrameKind, Hello, LinkMessage, MAGIC, Record, Seq, VERSION,
};
use taskwire::{IConnection, LostReason, Server};

const CHANNELS: u64 = 2000;

fn send(mut stream: &TcpStream, seq: u64, records: impl IntoIterator<Item = Record<'static>>) {
    let mut frame = FrameBuilder::data(Seq(seq));
    records.into_iter().for_each(|record| frame.record(&record));
    stream.write_all(&frame.finish().to_vec()).unwrap();
}

/// A session that opens as many channels as one may.
fn greedy_session(server: &Server, target: TaskId) -> TcpStream {
    let hello = Hello {
        versions: VERSION..=VERSION,
        features: 0,
        job: "".into(),
        epoch: 0,
        worker: "".into(),
        silence_timeout: Duration::from_secs(1000),
        connection: 1,
        resume: None,
        introduction: None,
    };
    let mut stream = TcpStream::connect(server.local_addr()).unwrap();
    stream.write_all(&[&MAGIC[..], &hello.encode().to_vec()].concat()).unwrap();
    stream.peek(&mut [0]).unwrap();
    send(&stream, 1, (0..CHANNELS).map(|n| Record::Open { channel: ChannelNumber(n), source: TaskId(0), target }));
    stream
}

#[test]
fn sessions_that_have_ended_do_not_keep_their_refusals() {
    const VISITORS: u64 = 20;
    let side = Side::new();
    let link = taskwire::LinkConfig::new().silence_timeout(Duration::MAX);
    let config = Settings::SMALL.server().link(link).max_channels(CHANNELS as usize);
    let server = side.context.bind_with(loopback(), config).unwrap();
    let stalled = server.register_queue(TaskId(1)).unwrap();
    let await_channels = |count| wait_until("the channels add up", || server.stats().channels.len() as u64 == count);
    let occupant = greedy_session(&server, TaskId(0));
    await_channels(CHANNELS);

    let before = side.meter.live();
    for visitor in 0..VISITORS {
        let ending = Ending::Lost(LostReason::Abandoned);
        send(&occupant, 2 + visitor, [Record::End { channel: ChannelNumber(visitor), ending }]);
        await_channels(CHANNELS - 1);
        let mut stream = greedy_session(&server, stalled.task());
        let mut goodbye = FrameBuilder::new(FrameKind::Link);
        goodbye.link_message(&LinkMessage::Goodbye(None));
        stream.write_all(&goodbye.finish().to_vec()).unwrap();
        wait_until("the visitor has left", || server.stats().connections == 1);
        await_channels(CHANNELS);
    }
    let left_behind = side.meter.live().saturating_sub(before);
    assert!(left_behind < VISITORS as usize * 4 * KIB + MIB, "{left_behind} bytes");
}
