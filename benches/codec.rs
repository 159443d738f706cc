//! Encoding and decoding a full frame of messages, with its checksums.

mod support;

use std::hint::black_box;
use std::time::Instant;
use support::{interleave, is_selected, million_per_second};
use taskwire::Bytes;
use taskwire::internals::BufferPool;
use taskwire::internals::wire::{
    ChannelNumber, EncodedFrame, Frame, FrameBuilder, FrameKind, FrameReader, Record, Seq, data_frame, messages,
};

const RUN_LEN: usize = 256 * 1024;

fn encode(payload: &[u8], count: usize) -> EncodedFrame {
    let stride = messages::encoded_len(payload.len());
    let mut run = vec![0; count * stride];
    for space in run.chunks_exact_mut(stride) {
        messages::put_prefix(space, payload.len()).copy_from_slice(payload);
    }
    let (run, mut frame) = (Bytes::from(run), FrameBuilder::data(Seq(1)));
    frame.run(ChannelNumber(0), &run, || run.clone().into());
    frame.finish()
}

/// Returns how many messages `bytes` held.
fn decode(reader: &mut FrameReader, mut bytes: &[u8], scratch: &mut [u8]) -> usize {
    let mut count = 0;
    while !bytes.is_empty() {
        let read = reader.read(&mut bytes, scratch, &mut |frame: Frame<'_>| {
            let records = (frame.kind == FrameKind::Data).then(|| data_frame(frame.body)).transpose()?;
            for record in records.into_iter().flat_map(|(_, records)| records) {
                if let Record::Segment { run, .. } = record? {
                    count += messages::scan(run).count;
                }
            }
            Ok(())
        });
        read.unwrap().unwrap();
    }
    count
}

fn rate(messages: usize, mut step: impl FnMut()) -> f64 {
    million_per_second(messages, |steps| {
        let started = Instant::now();
        (0..steps).for_each(|_| step());
        started.elapsed()
    })
}

fn main() {
    for size in [16, 100, 1024, 64 * 1024].into_iter().filter(|size| is_selected(&size.to_string())) {
        let (payload, count) = (vec![7; size], RUN_LEN / size);
        let (mut reader, mut scratch) = (FrameReader::new(BufferPool::default()), vec![0; 32 * 1024]);
        // A connection's first frame has to be small.
        let opening = [EncodedFrame::magic().to_vec(), FrameBuilder::new(FrameKind::Link).finish().to_vec()].concat();
        decode(&mut reader, &opening, &mut scratch);
        let bytes = encode(&payload, count).to_vec();
        let [encoded, decoded] = interleave(|| {
            [
                rate(count, || _ = black_box(encode(black_box(&payload), count))),
                rate(count, || assert_eq!(decode(&mut reader, black_box(&bytes), &mut scratch), count)),
            ]
        });
        println!("{size} B, million messages a second: encoded {encoded}, decoded {decoded}");
    }
}
