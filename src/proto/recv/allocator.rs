//! Owns all that a server hands out above each channel's guaranteed window, and knows who waits for it.

use crate::config::ServerConfig;
use crate::id::TaskId;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// What a server has only so much of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    /// Bytes for single messages that no window covers.
    Reservations,
    /// Bytes of credit above the guaranteed windows.
    Loans,
}

const RESOURCES: [Resource; 2] = [Resource::Reservations, Resource::Loans];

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
pub(super) struct Claims([Option<Claim>; 2]);

pub(crate) struct Allocator {
    total: [u64; 2],
    used: [u64; 2],
    waiting: BTreeMap<Claim, TaskId>,
    last_serial: u64,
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
        let total = [config.budget.max(config.link.max_message_size), config.budget]
            .map(|total| (total as u64).min(u64::MAX / 4));
        Self { total, used: [0; 2], waiting: BTreeMap::new(), last_serial: 0 }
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
}
