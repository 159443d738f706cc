//! Ways to move one table from a thread to another over loopback.

mod bare;
mod flight;
#[path = "../../../../tests/support/loopback.rs"]
mod loopback;
#[path = "../../../../tests/support/proxy.rs"]
mod proxy;
mod table;
mod tally;
mod wire;

pub use table::{Contents, Table};
use tally::Tally;
use wire::Path;

/// The batch sizes that are compared, in rows.
pub const SIZES: [usize; 3] = [64, 1024, 8192];

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    /// Over TCP, as between two hosts.
    Taskwire,
    /// With the default settings, which take shared memory within one host.
    TaskwireOnOneHost,
    /// Over TCP, with `compress`, and with or without a relay that passes 1 Gbit/s.
    TaskwireWith { compress: bool, gigabit: bool },
    /// With this many threads in each end's runtime, and HTTP/2 windows of this size.
    Flight { threads: usize, window_mib: u32 },
    /// `StreamWriter` and `StreamReader`, with 256 KiB of buffer each.
    BareBuffered,
    /// `StreamEncoder` and vectored writes, and reads straight into a reused buffer.
    BareDirect,
}

pub struct Outcome {
    pub rows_per_second: f64,
    /// The share of the batches that taskwire-arrow decoded in place.
    pub in_place: Option<f64>,
}

impl Transport {
    /// Connects, sends the table once to warm up, and then times `passes` more.
    pub fn run(self, table: &Table, passes: usize) -> Outcome {
        let mut tally = Tally::new(table, passes);
        let mut in_place = None;
        match self {
            Self::Taskwire => in_place = Some(wire::run(&mut tally, Path::Tcp, false)),
            Self::TaskwireOnOneHost => in_place = Some(wire::run(&mut tally, Path::OneHost, false)),
            Self::TaskwireWith { compress, gigabit } => {
                let path = if gigabit { Path::Gigabit } else { Path::Tcp };
                in_place = Some(wire::run(&mut tally, path, compress));
            }
            Self::Flight { threads, window_mib } => flight::run(&mut tally, threads, window_mib << 20),
            Self::BareBuffered => bare::run_buffered(&mut tally),
            Self::BareDirect => bare::run_direct(&mut tally),
        }
        Outcome { rows_per_second: tally.rate(), in_place }
    }
}
