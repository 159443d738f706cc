//! A simulated [`Network`], on which an engine can test its recovery without sockets or processes.
//!
//! Its clock jumps from one event to the next, and its faults come from a seed. `docs/testing.md` is the manual. This
//! test sends numbers while connections break at random, and checks that each arrives once and in order.
//!
//! ```
//! use std::error::Error;
//! use std::time::Duration;
//! use taskwire::testing::Network;
//! use taskwire::{Delivery, TaskId};
//!
//! for seed in 0..10 {
//!     let mut network = Network::new(seed);
//!     let (source, sink) = (network.host("source"), network.host("sink"));
//!     network.set_random_faults(Some(Duration::from_secs(2)));
//!
//!     let queue = network.context(sink).bind("0.0.0.0:7000")?.register_queue(TaskId(2))?;
//!     let mut channel = network.context(source).connect_async("sink:7000")?.channel(TaskId(1), TaskId(2))?;
//!
//!     let clock = network.clock();
//!     network.spawn(source, async move {
//!         for number in 0..1000u32 {
//!             channel.send_async(&number.to_le_bytes()).await.unwrap();
//!             clock.sleep(Duration::from_millis(10)).await;
//!         }
//!         channel.finish().unwrap();
//!     });
//!
//!     let received = network.block_on(Duration::from_secs(600), async {
//!         let mut numbers = Vec::new();
//!         loop {
//!             match queue.recv_async().await? {
//!                 Delivery::Batch(batch) => numbers.extend(batch.iter().map(<[u8]>::to_vec)),
//!                 Delivery::End(_) => return Ok::<_, Box<dyn Error>>(numbers),
//!                 other => return Err(format!("seed {seed}: {other:?}").into()),
//!             }
//!         }
//!     })??;
//!     assert!(received.into_iter().eq((0..1000u32).map(u32::to_le_bytes)), "seed {seed}");
//! }
//! # Ok::<(), Box<dyn Error>>(())
//! ```

mod clock;
mod hosts;
mod network;
mod process;
mod tasks;

pub use clock::{Clock, TimedOut};
pub use hosts::Host;
pub use network::Network;
pub use tasks::Task;
