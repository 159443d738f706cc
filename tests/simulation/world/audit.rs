//! What the statistics have to show at any moment: the memory bounds, and that credit adds up.

use super::World;
use super::sender::Sender;
use taskwire::internals::wire::messages::MAX_PREFIX_LEN;
use taskwire::{ChannelStats, IConnection, Stats};

const DEFAULT_MAX_WINDOW: u64 = 4 << 20;

impl World {
    pub(super) fn audit(&mut self) {
        let servers: Vec<_> = self.receivers.iter().map(|receiver| receiver.stats()).collect();
        servers.iter().for_each(|stats| self.audit_server(stats));
        for (receiver, stats) in self.receivers.iter_mut().zip(&servers) {
            receiver.sessions.audit(stats, receiver.server.epoch(), &self.settings, &mut self.ledger);
        }
        for (index, stats) in servers.iter().enumerate() {
            let early = stats.channels.iter().filter(|it| stats.tasks.iter().all(|task| task.task != it.target));
            early.for_each(|channel| self.ledger[channel.source].was_early_at = Some(index));
        }
        if servers.iter().flat_map(|stats| &stats.channels).any(|channel| channel.credit > DEFAULT_MAX_WINDOW) {
            self.ledger.note("audits with a window above its default");
        }
        for sender in &self.senders {
            let Some(stats) = sender.client.as_ref().map(|client| client.stats()) else { continue };
            audit_client(sender, &stats);
            for own in &stats.channels {
                let Some(far) = servers.iter().find_map(|server| far_end(server, own)) else { continue };
                assert!(far.messages <= own.messages && far.bytes <= own.bytes, "more came than went: {own:?} {far:?}");
                // A channel that has ended has no credit left, which its sender may not know yet.
                let may_have_ended = self.ledger[own.source].intent.is_some()
                    || !self.ledger.excuses_nothing()
                    || self.ledger[own.source].is_retirable;
                assert!(own.credit <= far.credit || may_have_ended, "credit was made up: {own:?} {far:?}");
            }
        }
    }

    fn audit_server(&self, stats: &Stats) {
        let settings = &self.settings;
        let (floor, largest) = (settings.guaranteed_window as u64, settings.max_message_size as u64);
        assert!(stats.channels.len() <= settings.max_channels, "too many channels: {stats:?}");
        assert!(stats.sessions <= settings.max_sessions as u64, "too many sessions: {stats:?}");
        // Besides the budget, each task may have one reserved message, and those that were set aside share a cap.
        let (budget, tasks, channels) = (settings.budget as u64, stats.tasks.len() as u64, stats.channels.len() as u64);
        let reserved = (channels * largest).min(budget.max(largest) + tasks * largest);
        assert!(stats.borrowed_bytes <= budget + reserved, "above the budget: {stats:?}");
        // A reserved message's length prefix is counted as queued, but takes no memory. A channel has at most one.
        let prefixes = channels * MAX_PREFIX_LEN as u64;
        let above_floors: u64 = stats.channels.iter().map(|c| (c.credit + c.queued_bytes).saturating_sub(floor)).sum();
        assert!(above_floors <= stats.borrowed_bytes + prefixes, "memory is not on loan: {stats:?}");
        assert!(!stats.channels.is_empty() || stats.borrowed_bytes == 0, "a loan outlived its channel: {stats:?}");

        for channel in &stats.channels {
            let flow = &self.ledger[channel.source];
            let is_within = |largest| channel.credit <= largest as u64;
            assert!(settings.max_window.is_none_or(is_within), "above the largest window: {channel:?}");
            assert!(channel.held || channel.held_for.is_zero(), "a hold is still timed: {channel:?}");
            if flow.may_have_a_gap() {
                continue;
            }
            let is_current = flow.channel == Some(channel.channel);
            let delivered = if is_current || !flow.is_retirable { flow.delivered_bytes } else { 0 };
            assert_eq!(channel.queued_bytes + delivered, channel.bytes, "bytes went missing: {channel:?}");
            assert!(
                channel.held == (flow.is_held && is_current) || channel.held && flow.is_at_a_barrier(),
                "the hold is wrong: {channel:?}"
            );
        }
        for task in &stats.tasks {
            let unheld = stats.channels.iter().filter(|channel| channel.target == task.task && !channel.held);
            assert_eq!(task.level, unheld.map(|channel| channel.queued_bytes).sum::<u64>(), "wrong level: {stats:?}");
            assert!(task.queued_bytes > 0 || task.oldest.is_zero(), "an empty queue has an age: {task:?}");
            assert!(task.paused || task.paused_remotes == 0, "a remote was not released: {task:?}");
            assert!(!task.paused || task.level > 0, "an empty task is paused: {task:?}");
        }
    }
}

pub fn far_end<'a>(server: &'a Stats, own: &ChannelStats) -> Option<&'a ChannelStats> {
    server.channels.iter().find(|far| far.tag == own.tag)
}

fn audit_client(sender: &Sender, stats: &Stats) {
    let settings = &sender.settings;
    // One message may overdraw the budget, in a buffer that is up to a quarter larger.
    let ceiling = settings.budget + settings.max_message_size + settings.max_message_size / 4;
    assert!(stats.borrowed_bytes <= ceiling as u64, "above the budget: {stats:?}");
    // The length prefix of a message that has a buffer of its own is counted, but takes no memory.
    let stored = |channel: &ChannelStats| channel.queued_bytes - channel.queued_bytes / 128;
    let floor = settings.guaranteed_buffer as u64;
    let above_floors: u64 = stats.channels.iter().map(|channel| stored(channel).saturating_sub(floor)).sum();
    assert!(above_floors <= stats.borrowed_bytes, "memory is not on loan: {stats:?}");
    assert!(!stats.channels.is_empty() || stats.borrowed_bytes == 0, "a loan outlived its channel: {stats:?}");
}
