//! Processes that are stopped, and go on later.

use super::{World, trace};
use crate::dice::Dice;
use std::time::Duration;
use taskwire::LostReason;

impl World {
    pub(super) fn suspend(&mut self, dice: &mut Dice<'_>) {
        let parties = self.senders.len() + 1;
        if dice.one_in(2) {
            // However long the whole job rests, that gives no cause for a loss.
            let time = dice.millis(&[550, 4000, 100_000, 86_400_000]);
            trace!("{:?}: the job is suspended for {time:?}", self.network.elapsed());
            let first = dice.index(parties);
            self.set_each((first..parties).chain(0..first), true, dice);
            self.network.skip(time);
            self.time_at_rest += time;
            let first = dice.index(parties);
            self.set_each((first..parties).chain(0..first), false, dice);
            let is_long = time > self.settings.session_timeout;
            self.ledger.note(if is_long { "jobs suspended beyond the session timeout" } else { "jobs suspended" });
        } else {
            // Its peers do run, so they may give up on it.
            let is_long = self.settings.is_harsh && dice.one_in(16);
            let time = if is_long { self.settings.session_timeout * 9 / 8 } else { dice.millis(&[50, 400, 3500]) };
            if is_long {
                self.ledger.excuse(&LostReason::SessionExpired);
                self.ledger.excuse(&LostReason::Unreachable("".into()));
            }
            let party = dice.index(parties);
            trace!("{:?}: process {party} is suspended for {time:?}", self.network.elapsed());
            self.set_suspended(party, true);
            let limit = self.network.now() + time;
            while self.step(limit) {}
            self.set_suspended(party, false);
            self.ledger.note("single processes suspended");
        }
    }

    /// A signal does not reach all processes at the same moment.
    fn set_each(&mut self, parties: impl Iterator<Item = usize>, is_suspended: bool, dice: &mut Dice<'_>) {
        let (gap, steps) = (Duration::from_millis(dice.pick(&[0, 2, 30])), dice.pick(&[0, 3, 30]));
        for party in parties {
            self.set_suspended(party, is_suspended);
            let limit = self.network.now() + gap;
            (0..steps).all(|_| self.step(limit));
        }
    }

    /// The party after the last sender stands for the servers.
    fn set_suspended(&mut self, party: usize, is_suspended: bool) {
        let path = self.senders.get(party).map(|sender| &sender.path);
        if is_suspended {
            self.network.suspend(path);
            self.suspended.insert(party);
        } else {
            self.network.wake(path);
            self.suspended.remove(&party);
        }
    }
}
