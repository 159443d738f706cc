//! A batch's buffers are shared with the channel, and its arrays lie in the message that was received.

use crate::link::*;
use crate::support::{DEADLINE, next, wait_until};
use arrow_array::{Array, ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringArray, StringViewArray};
use arrow_buffer::Buffer;
use std::sync::Arc;
use taskwire::{Delivery, QueueConfig};
use taskwire_arrow::{ALIGNMENT, BatchReceiver, BatchSender, Decoder, Event};

fn table(rows: i64) -> RecordBatch {
    let texts = || (0..rows).map(|row| format!("the text of row {row}"));
    let columns: [(_, ArrayRef); 4] = [
        ("key", Arc::new(Int64Array::from_iter_values(0..rows))),
        ("price", Arc::new(Decimal128Array::from_iter_values(0..rows.into()))),
        ("text", Arc::new(StringArray::from_iter_values(texts()))),
        ("view", Arc::new(StringViewArray::from_iter_values(texts()))),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn buffers(batch: &RecordBatch) -> Vec<Buffer> {
    batch.columns().iter().flat_map(|column| column.to_data().buffers().to_vec()).collect()
}

#[test]
fn the_channel_holds_the_arrays_own_buffers_until_the_server_has_them() {
    for rows in [1024, 8192] {
        let link = Link::new();
        let (mut sender, mut receiver) = link.ends();
        sender.send(&table(rows)).unwrap();
        sender.flush(DEADLINE).unwrap();
        batch(&mut receiver);

        link.proxy.set_target(None);
        link.proxy.cut();
        let buffers = {
            let sent = table(rows);
            sender.send(&sent).unwrap();
            buffers(&sent)
        };
        assert!(buffers.iter().all(|buffer| buffer.strong_count() == 2));
        link.proxy.set_target(Some(link.server.local_addr()));
        assert!(batch(&mut receiver) == table(rows));
        wait_until("the buffers are let go", || buffers.iter().all(|buffer| buffer.strong_count() == 1));
    }
}

#[test]
fn received_arrays_point_into_their_message() {
    let link = Link::new();
    let (mut sender, queue) = (BatchSender::new(link.channel(SOURCE)), link.queue(TARGET));
    let sizes = [64, 1024, 1025, 8192, 1024];
    sizes.iter().for_each(|&rows| sender.send(&table(rows)).unwrap());
    sender.finish().unwrap();

    let (mut decoder, mut sizes) = (Decoder::new(), sizes.into_iter());
    while let Delivery::Batch(messages) = next(&queue) {
        let payloads: Vec<_> = messages.iter().map(<[u8]>::as_ptr_range).collect();
        for rows in decoder.decode(messages.clone()).map(Result::unwrap) {
            assert!(rows.is_in_place() && *rows.batch() == table(sizes.next().unwrap()));
            for start in buffers(rows.batch()).iter().map(Buffer::as_ptr) {
                assert!(start.addr() % ALIGNMENT == 0 && payloads.iter().any(|payload| payload.contains(&start)));
            }
        }
    }
    assert_eq!(sizes.len(), 0);
}

#[test]
fn a_queue_that_does_not_align_costs_a_copy_and_says_so() {
    let link = Link::new();
    let mut receiver = BatchReceiver::new(link.server.register_queue_with(TARGET, QueueConfig::new()).unwrap());
    let mut sender = BatchSender::new(link.channel(SOURCE));
    (0..32).for_each(|_| sender.send(&table(4)).unwrap());
    let is_copied = |_: &_| {
        let Event::Rows(rows) = event(&mut receiver) else { panic!("expected rows") };
        assert_eq!(*rows.batch(), table(4));
        !rows.is_in_place()
    };
    assert!((0..32).filter(is_copied).count() > 0);
}
