//! The bound that `docs/memory.md` publishes, term by term.

use crate::support::{KIB, MIB};
use taskwire::{ClientConfig, LinkConfig, ServerConfig};

pub const POOL: usize = 16 * MIB;
const PINNED: usize = 16 * MIB;
/// A channel's markers with the progress between them, and its urgent markers.
const MARKERS: usize = (3 + 1) * 16 * KIB;
/// Each request for places, refused channel and channel that was lost before its queue came.
pub const REMEMBERED: usize = 512;
const CONTROL_WINDOW: usize = 256 * KIB;
const READ_BUFFER: usize = 640 * KIB;

#[derive(Clone, Copy)]
pub struct Settings {
    guaranteed_window: usize,
    guaranteed_buffer: usize,
    budget: usize,
    max_message_size: usize,
}

/// How many of each are open at once.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub sessions: usize,
    pub channels: usize,
    pub tasks: usize,
    pub read_tasks: usize,
    pub largest: usize,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        guaranteed_window: 32 * KIB,
        guaranteed_buffer: 64 * KIB,
        budget: 128 * MIB,
        max_message_size: 64 * MIB,
    };
    pub const SMALL: Self =
        Self { guaranteed_window: 4 * KIB, guaranteed_buffer: 4 * KIB, budget: 256 * KIB, max_message_size: MIB };

    fn link(self) -> LinkConfig {
        LinkConfig::new().max_message_size(self.max_message_size)
    }

    pub fn server(self) -> ServerConfig {
        ServerConfig::new().link(self.link()).guaranteed_window(self.guaranteed_window).budget(self.budget)
    }

    pub fn client(self) -> ClientConfig {
        ClientConfig::new().link(self.link()).guaranteed_buffer(self.guaranteed_buffer).budget(self.budget)
    }

    /// A server and its context, without the control lane. Each session has one connection, and no channel is refused,
    /// lost or waiting for a place.
    pub fn server_bound(self, load: Load) -> usize {
        let Load { sessions, channels, tasks, read_tasks, largest } = load;
        let queued = (channels * self.guaranteed_window + self.budget) * 9 / 4;
        let reserved = (channels * largest).min(self.budget.max(self.max_message_size) + read_tasks * largest) * 5 / 4;
        let bookkeeping = 4 * KIB * (channels + tasks) + 16 * KIB * sessions;
        queued + reserved + channels * MARKERS + READ_BUFFER * sessions + bookkeeping + context(largest)
    }

    /// All the clients and their one context.
    pub fn clients_bound(self, load: Load) -> usize {
        let channels = load.channels.div_ceil(load.sessions);
        let buffered = (channels * self.guaranteed_buffer + self.budget + load.largest) * 5 / 4;
        let replay = (self.budget / 4).max(MIB) * 5 / 4 + 2 * MIB;
        let markers = channels * MARKERS;
        let bookkeeping = 4 * KIB * channels + 16 * KIB;
        load.sessions * (buffered + replay + markers + 2 * CONTROL_WINDOW + READ_BUFFER + bookkeeping)
            + context(load.largest)
    }
}

/// With one I/O thread.
fn context(largest: usize) -> usize {
    POOL + PINNED + 64 * KIB + if largest > 4 * MIB { 2 * largest } else { 0 }
}

/// What control messages add to a server.
pub fn control_bound(sessions: usize) -> usize {
    2 * (CONTROL_WINDOW * sessions + 16 * MIB)
}
