//! iceoryx2 between processes: a service for each lane, whose publisher waits for room and whose subscriber polls.
//! A message is copied once, into shared memory, and is read there.

use crate::link::*;
use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Its ports can move to another thread.
type Ipc = ipc_threadsafe::Service;

pub struct Iceoryx;
pub struct IceoryxTx(Publisher<Ipc, [u8], ()>);
pub struct IceoryxRx(Subscriber<Ipc, [u8], ()>);

impl Contender for Iceoryx {
    type Tx = IceoryxTx;
    type Rx = IceoryxRx;

    fn link(shape: Shape) -> Result<Vec<Lane<IceoryxTx, IceoryxRx>>> {
        static SERVICES: AtomicU32 = AtomicU32::new(0);
        set_log_level(LogLevel::Error);
        // Making a node also removes the files that dead ones have left, as each earlier run has.
        let node = NodeBuilder::new().create::<Ipc>()?;
        let one = |_| {
            let name = format!("peers/{}/{}", std::process::id(), SERVICES.fetch_add(1, Relaxed));
            let service = node.service_builder(&name.as_str().try_into()?).publish_subscribe::<[u8]>();
            let service = service.enable_safe_overflow(false).max_publishers(1).max_subscribers(1).history_size(0);
            let service = service.subscriber_max_buffer_size(shape.depth()).create()?;
            let subscriber = service.subscriber_builder().create()?;
            // A batch is closed by the message that passes its size.
            let publisher = service.publisher_builder().initial_max_slice_len(2 * shape.size + 8);
            let publisher = publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?;
            // Until it has looked, a subscriber is not connected.
            subscriber.receive()?;
            Ok(lane(IceoryxTx(publisher), IceoryxRx(subscriber)))
        };
        (0..shape.lanes).map(one).collect()
    }
}

impl Tx for IceoryxTx {
    fn send(&mut self, _: usize, msg: &[u8]) -> Result {
        match self.0.loan_slice_uninit(msg.len())?.write_from_slice(msg).send()? {
            0 => Err("a message was dropped".into()),
            _ => Ok(()),
        }
    }
}

impl Rx for IceoryxRx {
    fn recv(&mut self, mut each: impl FnMut(&[u8])) -> Result {
        loop {
            match self.0.receive()? {
                Some(sample) => {
                    each(sample.payload());
                    return Ok(());
                }
                None => std::thread::yield_now(),
            }
        }
    }
}
