//! A receiver's side of credit: how much to grant, and how much to borrow for it.

use super::allocator::Resource::Loans;
use super::allocator::{Allocator, Lender};
use crate::wire::{PROGRESS_COST, WireError, require};

// A consumer can stall at any time, and then keeps its loan. So only the first half of the budget is lent on hope.
/// Any channel may borrow this fraction of what is free in that half. That lets a queue fill before its consumer starts.
const BACKLOG_DIVISOR: u64 = 8;
/// One whose consumer drains that much in a few round trips may borrow this fraction of all that is free, within that
/// half.
const LONG_LINK_DIVISOR: u64 = 3;
/// One whose consumer keeps up may borrow this fraction of all that is free, once it has earned that.
const LIVE_DIVISOR: u64 = 64;
/// It earns this fraction of what its consumer has taken.
const EARNING_DIVISOR: u64 = 8;

/// Credit returns an eighth of the window at a time, since what is held back is missing from a long link's round trip.
/// A small window takes steps of a quarter, up to this.
const SMALLEST_EIGHTH: u64 = 128 * 1024;

/// Whether a channel may borrow now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lending {
    /// The consumer has taken all that the channel had, and wants more.
    KeepingUp,
    /// Data waits for the consumer.
    Backlogged,
    /// A marker holds the channel, or its task is full. It keeps its loan, since most such spells are brief.
    Frozen,
}

/// The circumstances of one [`Window::review`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub lending: Lending,
    /// The largest window that the settings and the task's other channels allow.
    pub largest: u64,
    /// What a long link needs to carry the channel's present rate.
    pub in_flight: u64,
}

/// One channel's part of what may lie in front of its task.
pub(super) struct Share {
    pub terms: Terms,
    /// How far beyond its credit the sender should buffer.
    pub lead: u64,
    /// Whether the sender has to be told its size: under a target, or if its usual buffer could not fill the window.
    pub is_timed: bool,
}

/// `limit - consumed`, the most that the channel can have queued, never exceeds `floor + loan` by more than the
/// cost of one progress.
#[derive(Debug)]
pub(crate) struct Window {
    floor: u64,
    /// How far ahead of `consumed` to keep `limit`.
    size: u64,
    loan: u64,
    limit: u64,
    received: u64,
    consumed: u64,
    demand: Option<Demand>,
    /// Whether a message has spent credit since the last progress.
    progress_has_a_cost: bool,
}

/// What the sender said when it ran out of credit.
#[derive(Clone, Copy, Debug)]
struct Demand {
    /// The cost of its next message.
    cost: u64,
    /// The limit at which that message can go.
    limit: u64,
    backlog: u64,
}

impl Window {
    /// A window that starts with `credit`. The first review grants `floor`, unless its terms allow less.
    pub fn new(floor: u64, credit: u64) -> Self {
        Self {
            floor,
            size: floor,
            loan: 0,
            limit: credit,
            received: 0,
            consumed: 0,
            demand: None,
            progress_has_a_cost: false,
        }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn unused(&self) -> u64 {
        self.limit - self.received
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_enlarged(&self) -> bool {
        self.size > self.floor
    }

    /// Whether the sender could give back credit that is on loan.
    pub fn has_spare(&self) -> bool {
        self.unused() > self.floor
    }

    /// Whether the sender has asked for more than it has been given.
    pub fn is_pressed(&self) -> bool {
        self.demand.is_some()
    }

    /// Whether the sender's next message needs more than an empty channel is sure to get.
    pub fn is_demand_large(&self) -> bool {
        self.demand.is_some_and(|demand| demand.cost > self.floor)
    }

    /// Whether the sender lacks the credit for its next message.
    pub fn is_blocked(&self) -> bool {
        self.demand.is_some_and(|demand| demand.limit > self.limit)
    }

    pub fn receive(&mut self, cost: u64) -> Result<(), WireError> {
        require(cost <= self.unused(), "data was sent without credit")?;
        self.received += cost;
        self.progress_has_a_cost = true;
        Ok(())
    }

    /// Returns what it costs. That may pass the limit once, and the next message then has to wait for it.
    pub fn receive_progress(&mut self) -> u64 {
        let cost = if std::mem::take(&mut self.progress_has_a_cost) { PROGRESS_COST } else { 0 };
        self.overdraw(cost);
        self.received += cost;
        self.demand.iter_mut().for_each(|demand| demand.limit += cost);
        cost
    }

    /// Raises the limit to cover something that cannot wait for credit. The channel then gets no more until its
    /// consumer has taken that much.
    pub fn overdraw(&mut self, cost: u64) {
        self.limit = self.limit.max(self.received + cost);
    }

    /// For a sender that knows no credit, whose overdraft only the budget can bound: borrows for it come what may.
    pub fn borrow_overdraft(&mut self, lender: &mut impl Lender) {
        let extra = (self.limit - self.consumed).saturating_sub(self.floor + self.loan);
        if extra > 0 {
            lender.allocator().take(Loans, extra, u64::MAX);
            self.loan += extra;
        }
    }

    pub fn loan(&self) -> u64 {
        self.loan
    }

    pub fn consume(&mut self, cost: u64) {
        self.consumed += cost;
    }

    pub fn demand(&mut self, cost: u64, backlog: u64) {
        self.demand = Some(Demand { cost, limit: self.received + cost, backlog });
    }

    /// The demand has been met some other way.
    pub fn withdraw_demand(&mut self) {
        self.demand = None;
    }

    pub fn forfeit(&mut self, credit: u64) -> Result<(), WireError> {
        require(credit <= self.unused(), "a forfeit was made without credit")?;
        self.received += credit;
        self.consume(credit);
        (self.size, self.demand) = (self.floor, None);
        Ok(())
    }

    /// Nothing more will arrive. Items that took `queued` of credit remain for the consumer, and the rest of the loan
    /// is repaid.
    pub fn close(&mut self, queued: u64, lender: &mut impl Lender) {
        (self.size, self.demand) = (self.floor, None);
        self.received = self.consumed + queued;
        self.limit = self.received;
        self.repay(lender);
    }

    /// Resizes the window, and raises the limit if that is worth a message. Says whether it did.
    pub fn review(&mut self, terms: Terms, lender: &mut impl Lender) -> bool {
        self.size = self.size.max(self.floor).min(terms.largest);
        let step = |size: u64| (size / 8).max(SMALLEST_EIGHTH).min(size / 4);
        // The size matters only to a grant, so most messages get by without the allocator's lock.
        let may_grant = self.is_enlarged() && self.consumed + self.size >= self.limit + step(self.size);
        let grew = (may_grant || self.demand.is_some()) && self.resize(terms, lender.allocator());
        let (mut target, step) = (self.consumed + self.size, step(self.size));
        // A small step is still due if the sender waits for it and the consumer has nothing left to earn more with.
        // One message within the floor then always fits, however small the window.
        let fits = |demand: &Demand| self.consumed == self.received && demand.cost <= self.size.max(self.floor);
        let unblocks = self.demand.filter(fits).inspect(|demand| target = target.max(demand.limit)).is_some();
        let due = target > self.limit && (grew || target - self.limit >= step || self.is_blocked() && unblocks);
        if due {
            self.limit = target;
        }
        if !self.is_blocked() && (grew || terms.lending == Lending::KeepingUp) {
            self.demand = None;
        }
        self.repay(lender);
        due
    }

    /// Repays what neither the size nor the outstanding credit needs.
    pub fn repay(&mut self, lender: &mut impl Lender) {
        let needed = self.size.max(self.limit - self.consumed).saturating_sub(self.floor);
        if needed < self.loan {
            lender.allocator().give_back(Loans, self.loan - needed);
            self.loan = needed;
        }
    }

    fn resize(&mut self, terms: Terms, allocator: &mut Allocator) -> bool {
        let (total, others) = (allocator.total(Loans), allocator.used(Loans) - self.loan);
        let (free, on_hope) = (total.saturating_sub(others), (total / 2).saturating_sub(others));
        let for_link = terms.in_flight.min(free / LONG_LINK_DIVISOR).min(on_hope);
        let for_backlog = for_link.max(on_hope / BACKLOG_DIVISOR);
        let for_live = for_backlog.max((free / LIVE_DIVISOR).min(self.consumed / EARNING_DIVISOR));
        let size_with = |loan: u64| terms.largest.min(self.floor + loan);
        self.size = self.size.min(size_with(for_live));
        let largest = match terms.lending {
            Lending::KeepingUp => size_with(for_live),
            Lending::Backlogged => size_with(for_backlog),
            Lending::Frozen => return false,
        };
        let Some(demand) = self.demand else { return false };
        // After a forfeit more can be queued than the size, and growth that only covered that would grant nothing.
        let used = self.size.max(self.limit - self.consumed);
        let size = used.saturating_add(demand.backlog.max(demand.cost).max(self.size)).min(largest);
        // Room for a part of a message would be of no use to anyone.
        if size <= self.size || size < demand.cost {
            return false;
        }
        let extra = size.saturating_sub(self.floor + self.loan);
        let lent = allocator.take(Loans, extra, total);
        if lent {
            self.loan += extra;
            self.size = size;
        }
        lent
    }
}

/// Totals since the start, in bytes of credit.
#[derive(Debug, Default)]
pub(crate) struct Allowance<const WINDOW: u64> {
    limit: u64,
    received: u64,
    consumed: u64,
}

impl<const WINDOW: u64> Allowance<WINDOW> {
    /// For credit that a channel starts with.
    pub fn granted() -> Self {
        Self { limit: WINDOW, received: 0, consumed: 0 }
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn receive(&mut self, cost: u64) -> Result<(), WireError> {
        require(cost <= self.limit - self.received, "a marker or control message was sent without credit")?;
        self.received += cost;
        Ok(())
    }

    pub fn consume(&mut self, cost: u64) {
        self.consumed += cost;
    }

    /// Raises the limit if a quarter of the window is owed, and says whether it did.
    pub fn grant(&mut self) -> bool {
        let due = self.consumed + WINDOW - self.limit >= WINDOW / 4;
        if due {
            self.limit = self.consumed + WINDOW;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: u64 = 1000;

    fn with_budget(bytes: usize) -> Allocator {
        Allocator::new(&crate::config::ServerConfig::new().budget(bytes))
    }

    fn terms(lending: Lending) -> Terms {
        Terms { lending, largest: 1 << 20, in_flight: 0 }
    }

    fn opened(budget: &mut Allocator) -> Window {
        let mut window = Window::new(FLOOR, 0);
        assert!(window.review(terms(Lending::Backlogged), budget));
        window
    }

    #[test]
    fn a_window_grows_again_after_a_forfeit_behind_a_backlog() {
        let mut budget = with_budget(100 << 20);
        let mut window = opened(&mut budget);
        window.demand(100, 50 * FLOOR);
        assert!(window.review(terms(Lending::Backlogged), &mut budget));
        window.receive(40 * FLOOR).unwrap();
        window.forfeit(window.unused()).unwrap();
        window.demand(100, 2 * FLOOR);
        assert!(window.review(terms(Lending::Backlogged), &mut budget));
        assert_eq!(window.unused(), 2 * FLOOR);
    }

    #[test]
    fn credit_returns_in_large_steps() {
        let mut budget = with_budget(0);
        let mut window = opened(&mut budget);
        window.receive(FLOOR).unwrap();
        assert!(window.receive(1).is_err());
        window.consume(249);
        assert!(!window.review(terms(Lending::Backlogged), &mut budget));
        window.consume(1);
        assert!(window.review(terms(Lending::Backlogged), &mut budget));
        assert_eq!(window.unused(), 250);
    }

    #[test]
    fn a_small_debt_is_paid_when_the_sender_waits_for_it() {
        let mut budget = with_budget(0);
        let mut window = opened(&mut budget);
        window.receive(10).unwrap();
        window.consume(10);
        assert!(!window.review(terms(Lending::KeepingUp), &mut budget));
        window.demand(FLOOR, FLOOR);
        assert!(window.review(terms(Lending::Frozen), &mut budget));
        assert_eq!(window.unused(), FLOOR);
    }

    #[test]
    fn channels_that_never_move_leave_half_of_the_budget() {
        let mut budget = with_budget(1 << 20);
        for _ in 0..1000 {
            let mut window = opened(&mut budget);
            window.receive(FLOOR).unwrap();
            window.demand(1, u64::MAX);
            window.review(terms(Lending::Backlogged), &mut budget);
        }
        assert!((500_000..=1 << 19).contains(&budget.used(Loans)), "{}", budget.used(Loans));
    }

    #[test]
    fn any_history_stays_within_its_loan_and_repays_it() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut budget = with_budget(random.usize(..1 << 22));
            let mut window = opened(&mut budget);
            for _ in 0..300 {
                let limit = window.limit;
                match random.u8(..7) {
                    0 | 1 => window.receive(random.u64(..=window.unused())).unwrap(),
                    2 | 3 => window.consume(random.u64(..=window.received - window.consumed)),
                    4 | 5 => window.demand(random.u64(1..100_000), random.u64(..1 << 20)),
                    _ => window.forfeit(random.u64(..=window.unused())).unwrap(),
                }
                let all = [Lending::KeepingUp, Lending::Backlogged, Lending::Frozen];
                window.review(terms(random.choice(all).unwrap()), &mut budget);
                assert!(window.limit >= limit && window.limit - window.consumed <= FLOOR + window.loan, "seed {seed}");
                assert!(budget.used(Loans) == window.loan && window.loan <= budget.total(Loans), "seed {seed}");
            }
            window.close(0, &mut budget);
            assert_eq!(budget.used(Loans), 0, "seed {seed}");
        }
    }
}
