//! Evictions, new epochs and successors.

use super::settings::NAMES;
use super::{World, trace};
use crate::dice::Dice;
use std::time::Duration;
use taskwire::internals::network::{Direction, Fault, Trap};
use taskwire::{LostReason, Peer, Server};

impl World {
    /// Unless the run is harsh, it makes only calls that must end nobody.
    pub(super) fn fence(&mut self, dice: &mut Dice<'_>) {
        // The sessions have to be known up to now.
        self.audit();
        let (choice, may_lose) = (dice.index(3), self.settings.is_harsh && dice.one_in(2));
        let Some(receiver) = self.live_receiver() else { return };
        let live: Vec<_> = receiver.stats().peers.into_iter().map(|stats| stats.peer).collect();
        trace!("fencing: action {choice} (may lose: {may_lose})");
        if choice == 0 {
            let name = dice.pick(&NAMES);
            if may_lose || live.iter().all(|peer| peer.name() != name) {
                let evict = |server: &Server, count| assert_eq!(server.evict(name), count);
                self.end_sessions("by name", &LostReason::Evicted, |peer| peer.name() == name, evict);
            }
        } else if choice == 1 {
            if may_lose && dice.one_in(2) {
                self.start_early_client(dice);
            }
            self.epoch += u64::from(may_lose);
            let (epoch, reason) = (self.epoch, LostReason::WrongPeer("".into()));
            if may_lose {
                // Also for the clients that have no session yet.
                self.ledger.excuse(&reason);
            }
            self.end_sessions(
                "by an epoch",
                &reason,
                |peer| peer.epoch() != epoch,
                |it, _| it.set_epoch(epoch).unwrap(),
            );
        } else {
            // One that has ended already must not take its successor with it.
            let peers = receiver.sessions.peers().filter(|peer| may_lose || !live.contains(peer));
            let peers: Vec<_> = peers.cloned().collect();
            if !peers.is_empty() {
                let chosen = dice.pick(&peers);
                let evict = |server: &Server, count| assert_eq!(server.evict_session(&chosen), count == 1);
                self.end_sessions("by their peer", &LostReason::Evicted, |peer| *peer == chosen, evict);
            }
        }
        if may_lose {
            self.start_client(dice);
        }
    }

    /// Starts a client of the next epoch, which has to wait for its server.
    fn start_early_client(&mut self, dice: &mut Dice<'_>) {
        let (index, mut own) = (self.senders.len(), self.settings.choose_client(self.epoch + 1, dice));
        own.waits_for_epoch = true;
        self.start_client_with(own, dice);
        // This is within the shortest connect timeout.
        let limit = self.network.now() + Duration::from_millis(45);
        while self.step(limit) {}
        if let Some(client) = self.senders.get(index).and_then(|sender| sender.client.as_ref()) {
            assert_eq!(client.lost_reason(), None, "a client did not wait for its epoch");
            self.ledger.note("clients that waited for an epoch");
        }
    }

    /// Cuts a client off, and starts another of its name. The first one may come back.
    pub(super) fn replace_client(&mut self, dice: &mut Dice<'_>) {
        let index = dice.index(self.senders.len());
        trace!("client {index} gets a successor");
        let path = self.senders[index].path.clone();
        path.set_blocked(true);
        path.set_trap(Trap { direction: Direction::ToServer, after: 0, fault: Fault::Cut });
        self.start_successor(index, dice);
        let limit = self.network.now() + Duration::from_millis(dice.pick(&[0, 50, 250]));
        while self.step(limit) {}
        path.set_blocked(dice.one_in(2));
    }

    pub(super) fn start_successor(&mut self, predecessor: usize, dice: &mut Dice<'_>) {
        let mut own = self.settings.choose_client(self.epoch, dice);
        own.name = self.senders[predecessor].settings.name;
        self.start_client_with(own, dice);
    }

    /// `end` has to end exactly the chosen sessions, before it returns. It is told how many those are.
    fn end_sessions(
        &mut self,
        how: &str,
        reason: &LostReason,
        is_chosen: impl Fn(&Peer) -> bool,
        end: impl FnOnce(&Server, usize),
    ) {
        let receiver = self.receivers.last_mut().unwrap();
        let before = receiver.stats();
        let (chosen, others): (Vec<_>, Vec<_>) = before.peers.into_iter().map(|stats| stats.peer).partition(is_chosen);
        end(&receiver.server, chosen.len());
        assert!(receiver.stats().peers.iter().map(|stats| &stats.peer).eq(&others), "only {others:?} were to stay");

        for channel in before.channels.iter().filter(|channel| chosen.contains(&channel.remote)) {
            let flow = &mut self.ledger[channel.source];
            flow.fenced_at = (!flow.is_retirable).then_some(channel.bytes);
        }
        for peer in chosen {
            trace!("  {peer} is ended {how}");
            // A client that misses the goodbye finds only that its session is gone.
            [reason, &LostReason::SessionExpired].into_iter().for_each(|reason| self.ledger.excuse(reason));
            self.ledger.note(format!("sessions ended {how}"));
            receiver.sessions.fence(peer, reason.clone());
        }
        if self.random.bool() {
            while self.network.turn() {}
            self.audit();
            assert!(self.receivers.last().unwrap().sessions.has_reported_fenced(), "an end waits for a timer");
        }
    }
}
