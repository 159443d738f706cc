//! Spouts, bolts and their executors, on top of the transport.
//!
//! A [`Topology`] connects [`Spout`]s, which produce tuples, to [`Bolt`]s, which process them. It runs on any number of
//! workers in this process with [`Topology::start`], or as one [`Worker`] per process. The harness uses nothing but
//! this crate's public API, so it also shows how an engine sits on the transport. `docs/harness.md` is its manual.
//!
//! ```
//! use std::sync::mpsc;
//! use taskwire::harness::{Bolt, Collector, Grouping, Next, Spout, SpoutCollector, TaskResult, Topology};
//!
//! struct Numbers(std::ops::RangeInclusive<u64>);
//!
//! impl Spout for Numbers {
//!     type Output = u64;
//!
//!     fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
//!         let Some(number) = self.0.next() else { return Ok(Next::Done) };
//!         out.emit(number)?;
//!         Ok(Next::More)
//!     }
//! }
//!
//! struct Sum(u64, mpsc::Sender<u64>);
//!
//! impl Bolt for Sum {
//!     type Input = u64;
//!     type Output = ();
//!
//!     fn execute(&mut self, number: u64, _: &mut Collector<()>) -> TaskResult {
//!         self.0 += number;
//!         Ok(())
//!     }
//!
//!     fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
//!         Ok(self.1.send(self.0)?)
//!     }
//! }
//!
//! let (report, sums) = mpsc::channel();
//! let mut topology = Topology::builder("sum");
//! topology.spout("numbers", 1, || Numbers(1..=1000));
//! topology.bolt("sum", 3, move || Sum(0, report.clone())).input("numbers", Grouping::shuffle());
//! topology.build()?.start(2)?.wait()?;
//! assert_eq!(sums.try_iter().sum::<u64>(), 500_500);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Each layer imports only from those listed before it: model, store, control, flow, task, worker, topology.
mod control;
mod flow;
mod model;
mod store;
mod task;
mod topology;
mod worker;

#[cfg(feature = "serde")]
pub use model::codec::Serde;
pub use model::codec::{Array, Codec, List};
pub use model::config::ErrorPolicy;
pub use model::config::{TopologyConfig, WorkerConfig};
pub use model::error::{BoxError, RunError, Stopped, TaskResult, TopologyError};
pub use model::event::{Event, ThrottleState};
pub use model::meters::{Counter, Gauge};
pub use model::report::{TaskMetrics, TaskName, TaskReport, TaskStatus};
pub use model::stream::Grouping;
pub use model::stream::Stream;
pub use store::{Damage, DirectoryStore, Store, StoreError};
pub use task::{
    Anchor, Bolt, Collector, Next, Spout, SpoutCollector, State, TaskContext, TaskHook, Window, WindowBolt, Windows,
};
pub use topology::{BoltBuilder, SpoutBuilder, Topology, TopologyBuilder};
pub use worker::{Running, Worker};
