//! Arbitrary schemas arrive as they were sent.

use crate::arbitrary::Arbitrary;
use crate::link::*;
use crate::support::proxy::{Direction, Faults};
use crate::support::{DEADLINE, serve};
use crate::values::rows;
use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use futures::executor::block_on;
use std::collections::HashMap;
use std::thread;
use std::time::Instant;
use taskwire::{ServerConfig, TaskId};
use taskwire_arrow::{Backlog, BatchReceiver, BatchSender, Event};

/// Sends in the form that `seed` picks.
fn send(sender: &mut BatchSender, batch: &RecordBatch, seed: u64) {
    match seed % 3 {
        0 => sender.send(batch).unwrap(),
        1 => block_on(sender.send_async(batch)).unwrap(),
        _ => {
            let started = Instant::now();
            while let Err(error) = sender.try_send(batch) {
                assert!(error.is_full() && started.elapsed() < DEADLINE, "{error}");
                thread::yield_now();
            }
        }
    }
}

/// Each seed's batches go on a channel of their own, and the channels take turns. Returns how many batches were split.
fn exchange(link: &Link, streams: &[(u64, Vec<RecordBatch>)]) -> usize {
    let mut receiver = BatchReceiver::new(link.queue(TARGET));
    let mut received = HashMap::<_, Vec<Vec<RecordBatch>>>::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut cuts = fastrand::Rng::with_seed(streams[0].0);
            for group in streams.chunks(3) {
                let cut_at = Some(link.bytes_sent() as u64 + cuts.u64(..20_000));
                link.proxy.set_faults(Direction::ToServer, Faults { cut_at, ..Faults::default() });
                let open = |(seed, _): &(u64, _)| BatchSender::new(link.channel(TaskId(*seed as u32)));
                let mut senders: Vec<_> = group.iter().map(open).collect();
                for turn in 0..group.iter().map(|(_, batches)| batches.len()).max().unwrap() {
                    for ((seed, batches), sender) in group.iter().zip(&mut senders) {
                        let Some(batch) = batches.get(turn) else { continue };
                        send(sender, batch, *seed);
                        sender.send_marker(b"").unwrap();
                        assert_eq!(sender.backlog(), Backlog::Empty);
                    }
                }
                senders.into_iter().for_each(|mut sender| sender.flush(DEADLINE).and(sender.finish()).unwrap());
            }
        });
        let (mut pieces, mut ended) = (HashMap::<_, Vec<_>>::new(), 0);
        while ended < streams.len() {
            match event(&mut receiver) {
                Event::Rows(rows) => pieces.entry(rows.source()).or_default().push(rows.into_batch()),
                Event::Marker(end) => received.entry(end.source()).or_default().extend(pieces.remove(&end.source())),
                Event::End(_) => ended += 1,
                other => panic!("{other:?}"),
            }
        }
    });
    assert_eq!(receiver.decoder().channels(), 0);

    for (seed, sent) in streams {
        let received = &received[&TaskId(*seed as u32)];
        assert_eq!(received.len(), sent.len(), "seed {seed}");
        for (pieces, sent) in received.iter().zip(sent) {
            for piece in pieces {
                assert_eq!(piece.schema(), sent.schema(), "seed {seed}");
                piece.columns().iter().for_each(|column| column.to_data().validate_full().unwrap());
            }
            assert!(rows(pieces) == rows([sent]), "seed {seed}: {:?}", sent.schema());
        }
    }
    received.values().flatten().filter(|pieces| pieces.len() > 1).count()
}

#[test]
fn changing_schemas_survive_cut_connections() {
    let stream = |seed| {
        let mut arbitrary = Arbitrary::new(seed);
        (seed, [arbitrary.stream(4, 40), arbitrary.stream(4, 40)].concat())
    };
    let link = Link::new();
    assert_eq!(exchange(&link, &(0..240).map(stream).collect::<Vec<_>>()), 0);
    assert!(link.proxy.connections_accepted() > 20);
}

#[test]
fn split_batches_survive_cut_connections() {
    let link = Link::narrow();
    let streams: Vec<_> = (1000..1030).map(|seed| (seed, Arbitrary::new(seed).stream(4, 3000))).collect();
    assert!(exchange(&link, &streams) >= 10);
    assert!(link.proxy.connections_accepted() > 3);
}

#[test]
fn each_schema_starts_a_stream_that_arrow_reads() {
    let (_, server) = serve(ServerConfig::new());
    let is_schema = |payload: &[u8]| arrow_ipc::root_as_message(&payload[8..]).unwrap().header_as_schema().is_some();
    for seed in 0..100 {
        let mut arbitrary = Arbitrary::new(seed);
        let sent = [arbitrary.stream(4, 40), arbitrary.stream(4, 40)].concat();
        let mut read = Vec::new();
        for stream in encode(&server, &sent).chunk_by(|_, next| !is_schema(next)).map(<[_]>::concat) {
            let batches = StreamReader::try_new(&stream[..], None).unwrap().collect::<Result<Vec<_>, _>>();
            read.extend(batches.unwrap_or_else(|error| panic!("seed {seed}: {error}")));
        }
        assert!(read.iter().map(RecordBatch::schema).eq(sent.iter().map(RecordBatch::schema)), "seed {seed}");
        assert!(rows(&read) == rows(&sent), "seed {seed}");
    }
}
