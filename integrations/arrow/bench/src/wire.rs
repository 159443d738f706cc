//! taskwire-arrow, with a queue that aligns.

use crate::{Tally, proxy};
use std::thread;
use std::time::Duration;
use taskwire::{ClientConfig, Context, IConnection, LinkConfig, QueueConfig, TaskId};
use taskwire_arrow::{ALIGNMENT, BatchReceiver, BatchSender, Event};

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Tcp,
    /// Whatever the default settings pick.
    OneHost,
    Gigabit,
}

/// Returns the share of the batches that were decoded in place.
pub fn run(tally: &mut Tally<'_>, path: Path, compress: bool) -> f64 {
    let server = Context::new().unwrap().bind("127.0.0.1:0").unwrap();
    let queue = server.register_queue_with(TaskId(2), QueueConfig::new().align(ALIGNMENT)).unwrap();
    let address = if path == Path::Gigabit { proxy::gigabit_link(server.local_addr()) } else { server.local_addr() };
    let link = if path == Path::OneHost { LinkConfig::new() } else { LinkConfig::new().shared_memory(false) };
    let config = ClientConfig::new().link(link).compress(compress);
    let client = Context::new().unwrap().connect_async_with(address, config).unwrap();

    let (table, passes) = tally.input();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut sender = BatchSender::new(client.channel(TaskId(1), TaskId(2)).unwrap());
            table.repeated(passes).for_each(|batch| sender.send(batch).unwrap());
            let is_shared = client.stats().shared_memory_sessions > 0;
            assert_eq!(is_shared, path == Path::OneHost && cfg!(target_os = "linux"), "the wrong path was timed");
            sender.finish().unwrap();
            client.close(Duration::from_secs(60)).unwrap();
        });
        let (mut receiver, mut in_place) = (BatchReceiver::new(queue.clone()), 0_u32);
        loop {
            match receiver.recv().unwrap() {
                Event::Rows(rows) => {
                    tally.add(rows.batch());
                    in_place += u32::from(rows.is_in_place());
                }
                Event::End(_) => return f64::from(in_place) / (table.batches.len() * passes) as f64,
                other => panic!("{other:?}"),
            }
        }
    })
}
