//! A flow's urgent markers and progress: where each belongs among its items, and what an urgent marker has to show.

use super::flow::{Flow, Item, noise};
use taskwire::{Overtaken, Urgent};

pub struct SentUrgent {
    len: usize,
    /// The flow's items from here to `accepted` are the sender's to show, and the earlier ones are not.
    cut: usize,
    accepted: usize,
    unsent: Overtaken,
    /// Once it is delivered: how many items had been taken, and the receiver's view.
    untaken: Option<(usize, Overtaken)>,
}

pub struct SentProgress {
    /// How many items, and how many urgent markers, were accepted before it.
    pub items: usize,
    urgent: usize,
}

/// Differs from one progress to the next, rises, and takes more and more bytes on the wire.
pub fn time_of(index: usize) -> u64 {
    (index as u64).pow(4)
}

fn items_in(view: &Overtaken) -> usize {
    view.len() + view.markers().count()
}

impl Flow {
    pub fn urgent_payload(&self, index: usize, len: usize) -> &'static [u8] {
        noise(self.source, 4001 + index, len)
    }

    pub fn accept_urgent(&mut self, len: usize, unsent: Overtaken) {
        let (cut, accepted) = (self.check_unsent(&unsent), self.sent.len());
        self.urgent.push(SentUrgent { len, cut, accepted, unsent, untaken: None });
    }

    /// A sender's view has to show the last items accepted. Returns the position of the first.
    pub(super) fn check_unsent(&self, unsent: &Overtaken) -> usize {
        let cut = self.sent.len().checked_sub(items_in(unsent)).expect("more was passed than sent");
        self.check_view(unsent, cut, self.sent.len());
        cut
    }

    pub fn accept_progress(&mut self) {
        self.progress.push(SentProgress { items: self.sent.len(), urgent: self.urgent.len() });
    }

    /// What was taken and the two views have to join with no gap and no overlap.
    pub(super) fn deliver_urgent(&mut self, urgent: &Urgent) {
        let index = self.delivered.urgent;
        let sent = self.urgent.get(index).unwrap_or_else(|| panic!("an urgent marker was made up: {self:?}"));
        assert!(urgent.payload() == self.urgent_payload(index, sent.len), "the wrong urgent marker: {self:?}");
        let cut = sent.cut;
        self.skip_barriers(cut.saturating_sub(items_in(urgent.overtaken())));
        let taken = self.delivered.items;
        self.check_view(urgent.overtaken(), taken, cut);
        self.urgent[index].untaken = Some((taken, urgent.overtaken().clone()));
        self.delivered.urgent += 1;
    }

    /// It may have replaced earlier ones, but only such as were in the same place.
    pub(super) fn deliver_progress(&mut self, time: u64) {
        let next = self.delivered.progress;
        let index = (next..self.progress.len()).find(|&index| time_of(index) == time);
        let index = index.unwrap_or_else(|| panic!("progress {time} was made up or came twice: {self:?}"));
        let is_in_place = self.progress[next..=index].iter().all(|sent| sent.items == self.delivered.items);
        assert!(is_in_place, "progress {index} is out of place: {self:?}");
        assert!(self.progress[index].urgent <= self.delivered.urgent, "progress passed an urgent marker: {self:?}");
        self.delivered.progress = index + 1;
    }

    /// Checks that no signal has to come before the next item.
    pub(super) fn check_no_signal_is_due(&self) {
        let next = self.delivered.items;
        let urgent = self.urgent.get(self.delivered.urgent);
        assert!(urgent.is_none_or(|sent| next < sent.cut), "an item came before its urgent marker: {self:?}");
        let progress = self.progress.get(self.delivered.progress).filter(|_| !self.is_input);
        assert!(progress.is_none_or(|sent| next < sent.items), "progress was dropped or passed: {self:?}");
    }

    /// The views share buffers that have long been acknowledged or taken, and must not have changed.
    pub(super) fn check_views_again(&self) {
        for sent in &self.urgent {
            self.check_view(&sent.unsent, sent.cut, sent.accepted);
            sent.untaken.iter().for_each(|(taken, view)| self.check_view(view, *taken, sent.cut));
        }
    }

    /// Checks that `view` shows exactly the items from `start` up to `end`.
    fn check_view(&self, view: &Overtaken, start: usize, end: usize) {
        let (mut messages, mut markers) = (view.iter(), view.markers());
        let is_right = start <= end
            && (start..end).all(|position| {
                let (item, in_front) = (self.sent[position], view.len() - messages.len());
                let payload = &self.payload(position, item)[..];
                match item {
                    Item::Message(_) => messages.next() == Some(payload),
                    Item::Marker(_) | Item::Barrier(_) => markers.next() == Some((in_front, payload)),
                }
            });
        let is_exact = is_right && messages.next().is_none() && markers.next().is_none();
        assert!(is_exact, "{view:?} does not show items {start}..{end} of {self:?}");
    }

    /// What the run has reached, for its summary.
    pub(super) fn signal_outcomes(&self) -> impl Iterator<Item = &'static str> {
        let delivered = self.urgent.iter().filter_map(|sent| Some((&sent.unsent, &sent.untaken.as_ref()?.1)));
        let urgent = delivered.map(|(unsent, untaken)| match (unsent.is_empty(), untaken.is_empty()) {
            _ if unsent.markers().chain(untaken.markers()).count() > 0 => "urgent markers that passed a marker",
            (true, true) => "urgent markers that passed nothing",
            (false, false) => "urgent markers that passed messages on both sides",
            _ => "urgent markers that passed messages on one side",
        });
        urgent.chain(std::iter::repeat_n("progress delivered or replaced", self.delivered.progress))
    }
}
