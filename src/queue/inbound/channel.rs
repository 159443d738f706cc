//! The receiving end of one channel.

use super::delivery::Origin;
use super::items::Items;
use super::remote::Remote;
use super::slot::Place;
use crate::proto::{Allowance, MARKER_WINDOW, Window};
use crate::queue::Wakes;
use crate::queue::events::Named;
use crate::stats::{ChannelStats, Stopwatch, Traffic};
use crate::wire::{ChannelNumber, LinkMessage, Ticket};
use std::sync::Arc;

pub(super) struct RecvChannel {
    pub origin: Origin,
    pub number: ChannelNumber,
    pub remote: Arc<Remote>,
    pub window: Window,
    pub markers: Allowance<MARKER_WINDOW>,
    pub items: Items,
    /// The cost of the data in `items`.
    pub queued: u64,
    /// The part of it that a reservation paid for, not the window.
    pub queued_in_slot: u64,
    /// Messages and markers taken from the wire.
    pub accepted: u64,
    pub traffic: Traffic,
    /// Runs while the sender waits for credit.
    pub blocked: Stopwatch,
    /// What the sender last asked for, until it sends anything else.
    pub request: Option<Request>,
    /// Its place in the line for the task's slot.
    pub place: Option<Place>,
    pub held: bool,
    pub ended: bool,
    /// Whether it is in the task's round of deliverable channels.
    pub listed: bool,
    /// Whether it counts among those that share the task's capacity.
    pub borrowing: bool,
    /// Whether anything has arrived or been granted since the last sweep.
    pub active: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub ticket: Ticket,
    pub len: usize,
}

impl RecvChannel {
    pub fn new(origin: Origin, number: ChannelNumber, remote: Arc<Remote>, guaranteed_window: usize) -> Self {
        Self {
            origin,
            number,
            remote,
            window: Window::new(guaranteed_window as u64),
            markers: Allowance::default(),
            items: Items::default(),
            queued: 0,
            queued_in_slot: 0,
            accepted: 0,
            traffic: Traffic::default(),
            blocked: Stopwatch::default(),
            request: None,
            place: None,
            held: false,
            ended: false,
            listed: false,
            borrowing: false,
            active: false,
        }
    }

    /// Whether the sender waits for credit that only the consumer's pace withholds.
    pub fn is_waiting(&self) -> bool {
        !self.held && self.window.is_blocked()
    }

    pub fn post_credit(&mut self, lead: u64, wakes: &mut Wakes) {
        self.active = true;
        let (data, markers) = (self.window.limit(), self.markers.limit());
        self.remote.post(LinkMessage::Credit { channel: self.number, data, markers, lead }, wakes);
    }

    pub fn name(&self) -> Named {
        Named::new(self.remote.label(), self.number, self.origin.source, self.origin.target)
    }

    pub fn stats(&self) -> ChannelStats {
        let session = self.remote.label();
        ChannelStats {
            channel: self.origin.channel,
            tag: session.tag(self.number.0),
            peer: session.peer,
            source: self.origin.source,
            target: self.origin.target,
            messages: self.traffic.messages,
            bytes: self.traffic.bytes,
            queued_bytes: self.queued,
            credit: self.window.unused(),
            blocked: self.blocked.total(),
            stalled: self.blocked.current(),
            held: self.held,
        }
    }
}
