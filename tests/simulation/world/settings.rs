//! Small random settings, so that a short run meets every limit.

use super::ledger::Ledger;
use crate::dice::Dice;
use std::time::Duration;
use taskwire::internals::network::Shape;
use taskwire::{ClientConfig, LinkConfig, LostReason, QueueConfig, ServerConfig, TaskId};

pub const KIB: usize = 1024;
/// No message is longer.
pub const LONGEST_MESSAGE: usize = 600 * KIB;
/// Faults stop after this long.
pub const LONGEST_CHAOS: Duration = Duration::from_secs(20);
/// Few, so that clients often share one.
pub const NAMES: [&str; 4] = ["", "a", "b", "b"];
/// A timeout that the faults cannot outlast.
const AMPLE: Duration = Duration::from_secs(60);
const AMPLE_BUDGET: usize = 64 << 20;
const AMPLE_COUNT: usize = 1000;

#[derive(Debug)]
pub struct Settings {
    /// Whether things may happen that lose messages. Otherwise every fault has to be repaired.
    pub is_harsh: bool,
    /// Whether windows, pipes and some messages are larger than a frame.
    pub is_large: bool,
    /// Whether links are long and wide, and budgets ample, so that a window can open beyond its default.
    pub is_long: bool,
    pub guaranteed_window: usize,
    /// `None` leaves it, the capacity and the clients' buffers at their defaults, which a long link may stretch.
    pub max_window: Option<usize>,
    pub target_delay: Option<Duration>,
    pub budget: usize,
    pub max_message_size: usize,
    pub max_channels: usize,
    pub max_sessions: usize,
    pub max_channels_per_peer: Option<usize>,
    pub budget_per_peer: Option<usize>,
    /// Whether the server refuses what [`is_barred`] says.
    pub has_admit: bool,
    pub session_timeout: Duration,
    pub task_count: usize,
    pub queue: QueueConfig,
    /// If there is one, the first task reads through an aligner.
    pub aligner: Option<AlignerSettings>,
    has_names: bool,
    queue_timeout: Duration,
    silence_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct AlignerSettings {
    pub max_in_flight: Option<usize>,
}

#[derive(Debug)]
pub struct ClientSettings {
    pub name: &'static str,
    pub epoch: u64,
    pub waits_for_epoch: bool,
    pub guaranteed_buffer: usize,
    pub budget: usize,
    pub max_message_size: usize,
    pub shape: Shape,
    #[cfg_attr(not(feature = "lz4"), expect(dead_code))]
    compresses: bool,
    max_buffer: Option<usize>,
    silence_timeout: Duration,
}

pub fn is_barred(name: &str, source: TaskId) -> bool {
    source.0 % 4 == 3 && name != "a"
}

impl Settings {
    pub fn choose(dice: &mut Dice<'_>, ledger: &mut Ledger) -> Self {
        let (is_harsh, is_large) = (dice.one_in(2), dice.one_in(32));
        let mut tighten = |reasons: &[LostReason]| {
            let is_tight = is_harsh && dice.one_in(4);
            reasons.iter().filter(|_| is_tight).for_each(|reason| ledger.excuse(reason));
            is_tight
        };
        let is_hasty = tighten(&[LostReason::SessionExpired, LostReason::Unreachable("".into())]);
        let wants_queue_soon = tighten(&[LostReason::NoQueue]);
        // At a limit a session may give way, which its client takes for an expiry.
        let at_a_limit = [LostReason::Evicted, LostReason::SessionExpired];
        let is_cramped = tighten(&[&at_a_limit[..], &[LostReason::SessionLimit]].concat());
        let limits_peers = tighten(&at_a_limit);
        let has_admit = tighten(&[LostReason::NotAdmitted]);
        // A limit on channels is no cause for a loss, as long as no client has a successor.
        let has_few_places = is_cramped || dice.one_in(3);
        let has_names = is_cramped || limits_peers || !has_few_places;
        let limits_peers = limits_peers || !has_names && dice.one_in(4);
        let scale = if is_large { 32 * KIB } else { KIB };
        let guaranteed_window = dice.pick(&[4, 4, 5, 8]) * scale;
        let is_long = is_large && dice.one_in(4);
        let is_capped = !is_long && !dice.one_in(6);
        let target_delay = dice.one_in(3).then(|| dice.millis(&[1, 20, 100, 2000]));
        let align = dice.pick(&[1, 1, 1, 8, 64, 4096]);
        ledger.align = align;
        let queue = target_delay.into_iter().fold(QueueConfig::new().align(align), QueueConfig::target_delay);
        let queue = if is_capped { queue.capacity(dice.pick(&[4, 8, 32]) * scale) } else { queue };
        let settings = Self {
            has_names,
            is_harsh,
            is_large,
            is_long,
            guaranteed_window,
            max_window: is_capped.then(|| guaranteed_window * dice.pick(&[1, 2, 8])),
            target_delay,
            budget: if is_long { AMPLE_BUDGET } else { dice.pick(&[0, 16, 128, 1024]) * scale },
            max_message_size: if is_large { LONGEST_MESSAGE } else { 64 * KIB },
            max_channels: if has_few_places { dice.size(1..=8) } else { AMPLE_COUNT },
            max_sessions: if is_cramped { dice.size(2..=6) } else { AMPLE_COUNT },
            max_channels_per_peer: limits_peers.then(|| dice.size(2..=6)),
            budget_per_peer: (!is_long && dice.one_in(4)).then(|| dice.pick(&[0, 3, 20]) * scale),
            has_admit,
            session_timeout: if is_hasty { dice.millis(&[50, 300, 2000]) } else { AMPLE },
            task_count: dice.size(1..=3),
            queue: dice.pick(&[queue.clone(), queue.clone().watermarks(0.0, 0.1), queue.without_watermarks()]),
            queue_timeout: if wants_queue_soon { dice.millis(&[20, 200]) } else { 10 * AMPLE },
            silence_timeout: dice.millis(&[300, 1000, 3000]),
            aligner: dice.one_in(3).then(|| AlignerSettings { max_in_flight: dice.one_in(8).then_some(8 * KIB) }),
        };
        ledger.places = settings.has_tight_limits().then(|| settings.places_for_one());
        settings
    }

    pub fn has_tight_limits(&self) -> bool {
        self.max_channels < AMPLE_COUNT || self.max_channels_per_peer.is_some()
    }

    /// The most channels that one client can have at the server.
    pub fn places_for_one(&self) -> usize {
        self.max_channels.min(self.max_channels_per_peer.unwrap_or(usize::MAX))
    }

    /// An aligner gives its queue one by default.
    pub fn has_target_delay(&self, task: TaskId) -> bool {
        self.target_delay.is_some() || self.aligner_of(task).is_some()
    }

    pub fn aligner_of(&self, task: TaskId) -> Option<AlignerSettings> {
        self.aligner.filter(|_| task == TaskId(0))
    }

    pub fn tasks(&self) -> impl Iterator<Item = TaskId> + use<> {
        (0..self.task_count as u32).map(TaskId)
    }

    pub fn any_task(&self, dice: &mut Dice<'_>) -> TaskId {
        TaskId(dice.index(self.task_count) as u32)
    }

    fn link(&self, epoch: u64) -> LinkConfig {
        LinkConfig::new()
            .epoch(epoch)
            .session_timeout(self.session_timeout)
            .handshake_timeout(Duration::from_millis(300))
    }

    pub fn server(&self, epoch: u64, hook: impl FnOnce(LinkConfig) -> LinkConfig) -> ServerConfig {
        let mut config = self.max_window.into_iter().fold(ServerConfig::new(), ServerConfig::max_window);
        config = self.max_channels_per_peer.into_iter().fold(config, ServerConfig::max_channels_per_peer);
        config = self.budget_per_peer.into_iter().fold(config, ServerConfig::budget_per_peer);
        if self.has_admit {
            config = config.admit(|peer, source, _| !is_barred(peer.name(), source));
        }
        config
            .link(hook(self.link(epoch).silence_timeout(self.silence_timeout).max_message_size(self.max_message_size)))
            .guaranteed_window(self.guaranteed_window)
            .budget(self.budget)
            .max_channels(self.max_channels)
            .max_sessions(self.max_sessions)
    }

    pub fn choose_client(&self, epoch: u64, dice: &mut Dice<'_>) -> ClientSettings {
        let scale = if self.is_large { 32 * KIB } else { KIB };
        let guaranteed_buffer = dice.pick(&[4, 4, 6, 16]) * scale;
        // The narrowest pipes are the fastest, so that no frame takes as long as a timeout.
        let (latency, capacity) =
            if self.is_long { (20, 256) } else { dice.pick(&[(0, 1), (0, 64), (1, 2), (1, 64), (5, 16), (20, 64)]) };
        ClientSettings {
            name: if self.has_names { dice.pick(&NAMES) } else { "" },
            epoch,
            waits_for_epoch: false,
            guaranteed_buffer,
            budget: if self.is_long { AMPLE_BUDGET } else { dice.pick(&[4, 16, 256]) * scale },
            max_message_size: self.max_message_size * if self.is_harsh { dice.size(1..=2) } else { 1 },
            shape: Shape {
                latency: Duration::from_millis(latency),
                capacity: capacity * scale,
                longest_transfer: dice.pick(&[None, None, None, Some(4 * scale), Some(4 * scale), Some(scale / 4)]),
            },
            compresses: dice.one_in(2),
            max_buffer: self.max_window.map(|_| guaranteed_buffer * dice.pick(&[1, 2, 8])),
            silence_timeout: dice.millis(&[300, 1000, 3000]),
        }
    }

    pub fn client(&self, own: &ClientSettings, hook: impl FnOnce(LinkConfig) -> LinkConfig) -> ClientConfig {
        let link = self.link(own.epoch).silence_timeout(own.silence_timeout).max_message_size(own.max_message_size);
        let config = ClientConfig::new();
        #[cfg(feature = "lz4")]
        let config = config.compress(own.compresses);
        own.max_buffer
            .into_iter()
            .fold(config, ClientConfig::max_buffer)
            .link(hook(link))
            .name(own.name)
            .wait_for_epoch(own.waits_for_epoch)
            .guaranteed_buffer(own.guaranteed_buffer)
            .budget(own.budget)
            .connect_timeout(self.session_timeout)
            .queue_timeout(self.queue_timeout)
            .redial(Duration::from_millis(5), Duration::from_millis(200))
    }
}
