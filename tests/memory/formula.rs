//! The bound that `docs/settings.md` publishes, term by term.
//!
//! The factor 5/4 is for pooled buffers, which are up to a quarter larger than their contents.

use crate::support::{KIB, MIB};
use taskwire::{ClientConfig, LinkConfig, ServerConfig};

/// Idle buffers.
pub const POOL: usize = 16 * MIB;
/// Read buffers that are kept alive by batches of less than half their size.
const PINNED: usize = 16 * MIB;
/// A channel's markers with the progress between them, and its urgent markers.
const MARKERS: usize = (3 + 1) * 16 * KIB;
/// Each request for places, refused channel and channel that was lost before its queue came.
pub const REMEMBERED: usize = 512;
const CONTROL_WINDOW: usize = 256 * KIB;
/// Remembers which control messages were refused.
const REFUSED_CONTROL: usize = 96 * KIB;
/// One frame, while it is incomplete.
const READ_BUFFER: usize = 640 * KIB;
/// What each end of a connection in shared memory maps: both rings, and their headers.
const RINGS: usize = MIB + 64 * KIB + 2 * 4 * KIB;
const MOST_RINGS: usize = 64;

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
        // A queued batch can keep a buffer of twice its length alive, and its entry in the queue takes the rest.
        let queued = (channels * self.guaranteed_window + self.budget) * 9 / 4;
        // Messages that no window covers share one limit, but a task whose consumer is receiving always gets one.
        let reserved = (channels * largest).min(self.budget.max(self.max_message_size) + read_tasks * largest) * 5 / 4;
        let bookkeeping = 4 * KIB * (channels + tasks) + 16 * KIB * sessions;
        queued + reserved + channels * MARKERS + READ_BUFFER * sessions + bookkeeping + context(largest)
    }

    /// All the clients and their one context.
    pub fn clients_bound(self, load: Load) -> usize {
        let channels = load.channels.div_ceil(load.sessions);
        // One buffer may exceed the budget, or a larger message could never go.
        let buffered = (channels * self.guaranteed_buffer + self.budget + load.largest) * 5 / 4;
        // Frames have their own copies of short messages. The last may cross the limit, as may those cut up for a bad link.
        let replay = (self.budget / 4).max(MIB) * 5 / 4 + 2 * MIB;
        let markers = channels * MARKERS;
        let bookkeeping = 4 * KIB * channels + 16 * KIB;
        let control = 2 * CONTROL_WINDOW + REFUSED_CONTROL;
        load.sessions * (buffered + replay + markers + control + READ_BUFFER + bookkeeping) + context(load.largest)
    }
}

/// With one I/O thread.
fn context(largest: usize) -> usize {
    POOL + PINNED + 64 * KIB + if largest > 4 * MIB { 2 * largest } else { 0 }
}

/// What control messages add to a server. Sessions that have ended can leave 16 MiB in its queue.
pub fn control_bound(sessions: usize) -> usize {
    2 * (CONTROL_WINDOW * sessions + 16 * MIB)
}

#[test]
fn the_manual_gives_the_totals_for_default_settings() {
    let (manual, defaults, largest) = (include_str!("../../docs/settings.md"), Settings::DEFAULT, MIB);
    assert_eq!(format!("{:?}", defaults.server()), format!("{:?}", ServerConfig::new()));
    assert_eq!(format!("{:?}", defaults.client()), format!("{:?}", ClientConfig::new()));

    for (workers, tasks) in [(3, 4), (8, 8), (64, 16)] {
        let channels = workers * tasks * tasks;
        let load = Load { sessions: workers, channels, tasks, read_tasks: tasks, largest };
        let both_sides = defaults.server_bound(load) + control_bound(workers) + defaults.clients_bound(load);
        let rings = RINGS * ((workers - 1) + (workers - 1).min(MOST_RINGS));
        let total = (both_sides + rings - context(largest)).div_ceil(MIB);
        let row = format!("| {workers} | {tasks} | {channels} | {total} |");
        assert!(manual.replace(',', "").contains(&row), "the manual lacks {row}");
    }

    let idle = Load { sessions: 1, channels: 0, tasks: 0, read_tasks: 0, largest };
    let [usual, small] = [defaults, Settings { budget: 16 * MIB, ..defaults }]
        .map(|settings| (settings.clients_bound(idle) - context(largest)).div_ceil(MIB));
    let sentence = format!("a client can take {usual} MiB, or {small} MiB with a `budget` of 16 MiB");
    assert!(manual.contains(&sentence), "the manual lacks: {sentence}");
}
