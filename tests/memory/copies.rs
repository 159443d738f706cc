//! A copy needs a buffer, so a side that allocates less than a message has not copied it.

use crate::Side;
use crate::support::{DEADLINE, KIB, MIB, loopback, next, wait_until};
use taskwire::{Bytes, Delivery, IConnection, Outbound, QueueConfig, TaskId};

const TASK: TaskId = TaskId(7);

#[test]
fn a_large_message_in_parts_is_copied_on_neither_side_of_an_aligned_queue() {
    for len in [20 * KIB, 100 * KIB, 3 * MIB] {
        let (sending, receiving) = (Side::new(), Side::new());
        let server = receiving.context.bind(loopback()).unwrap();
        let queue = server.register_queue_with(TASK, QueueConfig::new().align(64)).unwrap();
        let client = sending.context.connect_async(server.local_addr()).unwrap();
        let (mut channel, parts) = (client.channel(TASK, TASK).unwrap(), vec![Bytes::from(vec![7; len / 4]); 4]);
        channel.send(b"").unwrap();
        channel.flush(DEADLINE).unwrap();
        next(&queue);

        let before = [&sending, &receiving].map(|side| side.meter.peak());
        sending.meter.charge(|| channel.send_parts(&parts)).unwrap();
        wait_until("the message has arrived", || server.stats().messages == 2);
        let Ok(Delivery::Batch(batch)) = receiving.meter.charge(|| queue.try_recv()) else { panic!("no batch") };
        assert!(batch.iter().eq([vec![7; len]]));
        let (sender, receiver) = (sending.meter.peak() - before[0], receiving.meter.peak() - before[1]);
        assert!(sender < 8 * KIB, "the sender took {sender} bytes for {len}");
        // A pooled buffer is up to a quarter larger than its message.
        assert!(receiver < len + (len / 4).min(512 * KIB) + 8 * KIB, "the receiver took {receiver} bytes for {len}");
    }
}

#[test]
fn a_stalled_queue_holds_no_padding() {
    let receiving = Side::new();
    let server = receiving.context.bind(loopback()).unwrap();
    let _queue = server.register_queue_with(TASK, QueueConfig::new().align(4096)).unwrap();
    let client = taskwire::Context::new().unwrap().connect_async(server.local_addr()).unwrap();
    let (mut channel, before) = (client.channel(TASK, TASK).unwrap(), receiving.meter.live());
    (0..4096).for_each(|_| channel.send(&[7; 256]).unwrap());
    wait_until("the messages have arrived", || server.stats().messages == 4096);
    let taken = receiving.meter.live() - before;
    assert!((MIB / 2..3 * MIB).contains(&taken), "a mebibyte of messages took {taken} bytes");
    client.flush(DEADLINE).unwrap();
}
