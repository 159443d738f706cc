//! What a worker knows of the others: which can read every message, and which have lost a session.

use crate::LostReason;
use crate::harness::control::Message;
use std::collections::{BTreeMap, BTreeSet};

pub struct Peers {
    peers: BTreeMap<usize, Peer>,
    /// The workers that were dialled anew since all were last reached, and whether each is sure to be a new process.
    redialled: BTreeMap<usize, bool>,
    /// How often all were reached again after a loss.
    pub losses: u32,
    /// The workers that have said farewell.
    pub gone: BTreeSet<usize>,
}

#[derive(Default)]
struct Peer {
    /// Whether it has greeted since it was last dialled, and so is no released worker.
    has_greeted: bool,
    /// The count in its last greeting.
    losses_heard: Option<u32>,
    /// Those of this worker's losses that can have taken tuples of its spouts.
    losses_told: u32,
    is_greeting_due: bool,
}

impl Peers {
    pub fn new(workers: impl Iterator<Item = usize>) -> Self {
        let peers = workers.map(|worker| (worker, Peer { is_greeting_due: true, ..Peer::default() })).collect();
        Self { peers, redialled: BTreeMap::new(), losses: 0, gone: BTreeSet::new() }
    }

    pub fn has_greeted(&self, worker: usize) -> bool {
        self.peers.get(&worker).is_some_and(|peer| peer.has_greeted)
    }

    /// Says whether the worker has lost a session since its last greeting.
    pub fn hear_greeting(&mut self, worker: usize, losses: u32) -> bool {
        let Some(peer) = self.peers.get_mut(&worker) else { return false };
        let before = peer.losses_heard.replace(losses);
        // It may have forgotten this worker's greeting when it dialled anew.
        peer.is_greeting_due |= before != Some(losses);
        peer.has_greeted = true;
        before.is_some_and(|before| losses > before)
    }

    pub fn note_redial(&mut self, worker: usize, reason: &LostReason) {
        let is_new = matches!(reason, LostReason::ServerRestarted | LostReason::ServerGone | LostReason::ServerClosed);
        *self.redialled.entry(worker).or_default() |= is_new;
        self.peers.entry(worker).and_modify(|peer| (peer.has_greeted, peer.is_greeting_due) = (false, true));
    }

    /// Says whether that ends an outage. Only now can a replay get through, so only now are the spouts told.
    pub fn note_all_reached(&mut self) -> bool {
        let redialled = std::mem::take(&mut self.redialled);
        if redialled.is_empty() {
            return false;
        }
        self.losses = self.losses.wrapping_add(1);
        // A new process has lost nothing with its predecessor.
        let is_unharmed = |worker| redialled.len() == 1 && redialled.get(worker) == Some(&true);
        for (_, peer) in self.peers.iter_mut().filter(|(worker, _)| !is_unharmed(*worker)) {
            (peer.losses_told, peer.is_greeting_due) = (peer.losses_told.wrapping_add(1), true);
        }
        true
    }

    pub fn take_greetings(&mut self) -> impl Iterator<Item = (usize, Message)> {
        self.peers.iter_mut().filter_map(|(&worker, peer)| {
            std::mem::take(&mut peer.is_greeting_due)
                .then_some((worker, Message::Greeting { losses: peer.losses_told }))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greetings(peers: &mut Peers) -> Vec<(usize, u32)> {
        let count = |message| if let Message::Greeting { losses } = message { losses } else { unreachable!() };
        peers.take_greetings().map(|(worker, message)| (worker, count(message))).collect()
    }

    #[test]
    fn a_loss_is_told_once_all_are_reached_and_not_to_the_process_that_is_new() {
        let mut peers = Peers::new([1, 2].into_iter());
        assert_eq!((greetings(&mut peers), peers.note_all_reached()), (vec![(1, 0), (2, 0)], false));
        peers.note_redial(1, &LostReason::ServerRestarted);
        assert_eq!(greetings(&mut peers), [(1, 0)]);
        assert_eq!((peers.note_all_reached(), greetings(&mut peers)), (true, vec![(2, 1)]));
        peers.note_redial(1, &LostReason::SessionExpired);
        assert_eq!((peers.note_all_reached(), greetings(&mut peers)), (true, vec![(1, 1), (2, 2)]));
    }

    #[test]
    fn only_a_rising_count_is_a_loss_and_only_news_is_answered() {
        let mut peers = Peers::new([1].into_iter());
        let heard = [3, 3, 4, 0].map(|losses| (peers.hear_greeting(1, losses), greetings(&mut peers).len()));
        assert_eq!(heard, [(false, 1), (false, 0), (true, 1), (false, 1)]);
    }
}
