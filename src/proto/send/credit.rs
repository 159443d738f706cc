//! A sender's side of a channel's credit.

use crate::wire::{Grant, MARKER_WINDOW, PROGRESS_COST, Ticket};

/// What a channel may still send, and what it has asked for.
#[derive(Debug, Default)]
pub(super) struct SendCredit {
    /// How far beyond its credit the server advises the channel to buffer. `None` until the first grant.
    lead: Option<u64>,
    /// The channel's window, if the server sizes it by time.
    window: Option<u64>,
    /// Whether the server wants to read large messages straight into their places.
    is_placed: bool,
    data_limit: u64,
    data_spent: u64,
    marker_limit: u64,
    marker_spent: u64,
    urgent_limit: u64,
    urgent_spent: u64,
    /// Whether a message has spent credit since the last progress.
    progress_has_a_cost: bool,
    last_ticket: Ticket,
    request: Option<Request>,
}

/// Any later record on the channel, but for a signal, voids a request, and its reservation, on both sides.
#[derive(Debug)]
struct Request {
    len: usize,
    reserved: bool,
}

impl SendCredit {
    /// A channel that opens with credit need not wait for its first grant.
    pub fn start_with(&mut self, data: u64) {
        self.grant(&Grant { data, markers: MARKER_WINDOW, urgent: MARKER_WINDOW, lead: u64::MAX, ..Grant::default() });
    }

    pub fn grant(&mut self, grant: &Grant) {
        (self.lead, self.window, self.is_placed) = (Some(grant.lead), grant.window, grant.is_placed);
        self.data_limit = self.data_limit.max(grant.data);
        self.marker_limit = self.marker_limit.max(grant.markers);
        self.urgent_limit = self.urgent_limit.max(grant.urgent);
        if let Some(request) = self.request.as_mut().filter(|_| grant.reserved == self.last_ticket) {
            request.reserved = true;
        }
    }

    pub fn is_granted(&self) -> bool {
        self.lead.is_some()
    }

    pub fn is_placed(&self) -> bool {
        self.is_placed
    }

    pub fn window(&self) -> Option<u64> {
        self.window
    }

    pub fn available(&self) -> u64 {
        self.data_limit - self.data_spent
    }

    /// How much more than `unsent` is worth buffering: the credit, and then the lead. `None` if more would only wait: it
    /// would leave no sooner, delay the next marker, and go cold in memory.
    pub fn room_beyond(&self, unsent: u64, guaranteed_buffer: u64) -> Option<u64> {
        let most = self.available().saturating_add(self.lead.unwrap_or(u64::MAX));
        match self.window {
            Some(_) => most.checked_sub(unsent),
            None => (unsent.saturating_sub(guaranteed_buffer) <= most).then_some(u64::MAX),
        }
    }

    pub fn available_for_markers(&self) -> u64 {
        self.marker_limit - self.marker_spent
    }

    fn available_for_urgent(&self) -> u64 {
        self.urgent_limit - self.urgent_spent
    }

    /// Pays for messages. A cost of nothing is that of a reserved one.
    pub fn spend(&mut self, cost: u64) {
        debug_assert!(cost <= self.available());
        self.data_spent += cost;
        self.progress_has_a_cost |= cost > 0;
        self.request = None;
    }

    /// Progress never waits for credit. What it takes is missing for the next message.
    pub fn spend_on_progress(&mut self) {
        if std::mem::take(&mut self.progress_has_a_cost) {
            self.data_spent = self.data_spent.saturating_add(PROGRESS_COST);
            self.data_limit = self.data_limit.max(self.data_spent);
            // The server may have met the request already, with credit that now falls short. So it is made again.
            self.request.take_if(|request| !request.reserved);
        }
    }

    /// The most that unsent urgent markers may cost: what they have credit for, or will have with the first.
    pub fn room_for_urgent(&self) -> u64 {
        if self.is_granted() { self.available_for_urgent() } else { MARKER_WINDOW }
    }

    /// Pays for an urgent marker, if it can.
    pub fn spend_on_urgent(&mut self, cost: u64) -> bool {
        let covered = self.is_granted() && cost <= self.available_for_urgent();
        self.urgent_spent += if covered { cost } else { 0 };
        covered
    }

    /// Pays for a marker, if it can.
    pub fn spend_on_marker(&mut self, cost: u64) -> bool {
        let covered = cost <= self.available_for_markers();
        if covered {
            self.marker_spent += cost;
            self.request = None;
        }
        covered
    }

    /// The ticket with which to ask for a message of `len` bytes, unless that is already asked.
    pub fn request(&mut self, len: usize) -> Option<Ticket> {
        if self.request.as_ref().is_some_and(|request| request.len == len) {
            return None;
        }
        self.request = Some(Request { len, reserved: false });
        self.last_ticket.0 += 1;
        Some(self.last_ticket)
    }

    pub fn is_reserved(&self, len: usize) -> bool {
        self.request.as_ref().is_some_and(|request| request.reserved && request.len == len)
    }

    /// Gives up all credit but `keep`, and any reservation. Returns the amount.
    pub fn forfeit(&mut self, keep: u64) -> u64 {
        let spare = self.available().saturating_sub(keep);
        self.data_spent += spare;
        self.request = None;
        spare
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_or_late_grant_adds_nothing() {
        let mut credit = SendCredit::default();
        credit.grant(&Grant { data: 1000, markers: 0, ..Grant::default() });
        assert_eq!(credit.forfeit(100), 900);
        credit.grant(&Grant { data: 1000, markers: 0, ..Grant::default() });
        credit.grant(&Grant { data: 500, markers: 0, ..Grant::default() });
        assert_eq!(credit.available(), 100);
    }

    #[test]
    fn a_reservation_counts_only_for_the_request_that_still_stands() {
        let mut credit = SendCredit::default();
        credit.grant(&Grant { data: 10, markers: 500, ..Grant::default() });
        let overtaken = credit.request(5000).unwrap();
        assert_eq!(credit.request(5000), None);
        assert!(credit.spend_on_marker(200));
        let current = credit.request(5000).unwrap();
        credit.grant(&Grant { reserved: overtaken, ..Grant::default() });
        assert!(!credit.is_reserved(5000));
        credit.grant(&Grant { reserved: current, ..Grant::default() });
        assert!(credit.is_reserved(5000) && !credit.is_reserved(5001));
    }
}
