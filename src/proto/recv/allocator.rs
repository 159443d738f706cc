//! Owns all that a server hands out above each channel's guaranteed window, and knows who waits for it.

use crate::config::ServerConfig;
use crate::id::TaskId;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// With this many channels waiting for a place, the next one is refused at once.
const MOST_PARKED: u64 = 1 << 16;
/// A session that is refused a channel while this many refusals stand is ended instead.
const MOST_REFUSED: u64 = 1 << 16;
/// How many sweeps a channel waits for a place that another task's consumer keeps.
const PATIENCE: u32 = 10;

/// Why no place is coming free for the channels that wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Jam {
    /// Open channels have them all.
    Open,
    /// Some have ended, and their consumers are not taking the ends.
    Stalled,
}

/// What a server has only so much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// One for each channel, from its first credit until its consumer has taken its end.
    Places,
    /// Bytes for single messages that no window covers.
    Reservations,
    /// Bytes of credit above the guaranteed windows.
    Loans,
}

const RESOURCES: [Resource; 3] = [Resource::Places, Resource::Reservations, Resource::Loans];

/// A place in the wait list. Those who need the least are first, and among equals the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    resource: Resource,
    /// How low the resource's use has to fall.
    fits_at: Reverse<u64>,
    serial: u64,
}

/// What one task waits for.
#[derive(Default)]
pub(super) struct Claims([Option<Claim>; 3]);

pub(crate) struct Allocator {
    total: [u64; 3],
    used: [u64; 3],
    waiting: BTreeMap<Claim, TaskId>,
    last_serial: u64,
    /// The places whose channels have ended, and which the consumers will free.
    ended: u64,
    parked: u64,
    /// The sweeps in a row that found channels waiting, with no place ended or freed in between.
    jammed_sweeps: u32,
    /// The channels that sessions remember, refused ones too.
    known: u64,
}

/// Leads to the allocator, whose lock may be taken only when it is needed.
pub(crate) trait Lender {
    fn allocator(&mut self) -> &mut Allocator;
}

impl Lender for Allocator {
    fn allocator(&mut self) -> &mut Allocator {
        self
    }
}

impl Allocator {
    pub fn new(config: &ServerConfig) -> Self {
        // The cap leaves room to add any message's size.
        let total = [config.max_channels, config.budget.max(config.link.max_message_size), config.budget]
            .map(|total| (total as u64).min(u64::MAX / 4));
        let waiting = BTreeMap::new();
        Self { total, used: [0; 3], waiting, last_serial: 0, ended: 0, parked: 0, jammed_sweeps: 0, known: 0 }
    }

    pub fn total(&self, resource: Resource) -> u64 {
        self.total[resource as usize]
    }

    pub fn used(&self, resource: Resource) -> u64 {
        self.used[resource as usize]
    }

    /// Hands out `amount`, unless that would bring the resource's use above `ceiling`.
    pub fn take(&mut self, resource: Resource, amount: u64, ceiling: u64) -> bool {
        let fits = amount == 0 || self.used(resource) + amount <= ceiling;
        self.used[resource as usize] += if fits { amount } else { 0 };
        fits
    }

    /// The caller then asks [`next_served`](Self::next_served), once it holds no task's lock.
    pub fn give_back(&mut self, resource: Resource, amount: u64) {
        self.used[resource as usize] -= amount;
    }

    /// Has `task` served when the resource's use is down to `fits_at`, which is below its use now.
    pub(super) fn wait(&mut self, claims: &mut Claims, task: TaskId, resource: Resource, fits_at: u64) {
        debug_assert!(fits_at < self.used(resource));
        let slot = &mut claims.0[resource as usize];
        if slot.is_some_and(|claim| claim.fits_at.0 == fits_at && self.waiting.contains_key(&claim)) {
            return;
        }
        self.last_serial += 1;
        let claim = Claim { resource, fits_at: Reverse(fits_at), serial: self.last_serial };
        slot.replace(claim).inspect(|old| _ = self.waiting.remove(old));
        self.waiting.insert(claim, task);
    }

    pub(super) fn withdraw(&mut self, claims: &mut Claims) {
        claims.0.iter_mut().filter_map(Option::take).for_each(|claim| _ = self.waiting.remove(&claim));
    }

    /// Takes a task off the wait list for which there is now room. It has to try again, or the room stays unoffered.
    pub fn next_served(&mut self) -> Option<(TaskId, Resource)> {
        let served = RESOURCES.into_iter().find_map(|resource| {
            let (first, _) = self.waiting.range(Claim { resource, fits_at: Reverse(u64::MAX), serial: 0 }..).next()?;
            Some(*first).filter(|first| first.resource == resource && self.used(resource) <= first.fits_at.0)
        })?;
        Some((self.waiting.remove(&served)?, served.resource))
    }

    pub(super) fn take_place(&mut self) -> bool {
        self.take(Resource::Places, 1, self.total(Resource::Places))
    }

    /// A channel that has a place has ended.
    pub(super) fn end_place(&mut self) {
        (self.ended, self.jammed_sweeps) = (self.ended + 1, 0);
    }

    pub(super) fn free_place(&mut self, had_ended: bool) {
        (self.ended, self.jammed_sweeps) = (self.ended - u64::from(had_ended), 0);
        self.give_back(Resource::Places, 1);
    }

    /// Says whether one more channel may wait for a place.
    pub(super) fn park(&mut self) -> bool {
        let has_room = self.parked < MOST_PARKED;
        self.parked += u64::from(has_room);
        has_room
    }

    pub(super) fn unpark(&mut self) {
        self.parked -= 1;
    }

    pub fn has_parked(&self) -> bool {
        self.parked > 0
    }

    /// Call it once in each sweep. One sweep proves nothing, since the ends of some channels may be on their way.
    pub fn find_jam(&mut self) -> Option<Jam> {
        let is_full = self.parked > 0 && self.used(Resource::Places) >= self.total(Resource::Places);
        self.jammed_sweeps = if is_full { self.jammed_sweeps.saturating_add(1) } else { 0 };
        match self.jammed_sweeps {
            2.. if self.ended == 0 => Some(Jam::Open),
            PATIENCE.. => Some(Jam::Stalled),
            _ => None,
        }
    }

    /// Counts a channel that a session has to remember. Says whether that is within the limit.
    pub(super) fn remember(&mut self, is_refused: bool) -> bool {
        let is_allowed = !is_refused || self.known < self.total(Resource::Places) + self.parked + MOST_REFUSED;
        self.known += u64::from(is_allowed);
        is_allowed
    }

    pub(super) fn forget(&mut self, channels: u64) {
        self.known -= channels;
    }
}
