//! Starts checkpoints for the task that aligns, and hurries or abandons those that are late.

use super::aligning::Aligning;
use super::flow::{Flow, Item};
use super::ledger::Ledger;
use super::producer::{Job, Producer};
use super::receiver::Receiver;
use super::{World, trace};
use crate::dice::Dice;
use std::time::Duration;
use taskwire::checkpoint::Barrier;

impl World {
    pub(super) fn coordinate(&mut self, dice: &mut Dice<'_>) {
        let (barrier, choice) = (self.barrier, dice.index(16));
        let is_over = self.aligning().is_none_or(|aligning| aligning.concluded == Some(barrier) || barrier.id() == 0);
        trace!("coordinator: action {choice} at {barrier:?} (over: {is_over})");
        match choice {
            _ if is_over => self.start_checkpoint(dice),
            0 | 1 => self.start_checkpoint(dice),
            2..=5 => self.upgrade(dice),
            6..=8 => self.stop_aligning(),
            9 => self.abandon_checkpoints(),
            10..=12 => self.remove_broken_inputs(),
            _ => self.pass_time(dice),
        }
    }

    /// The aligner of the latest server.
    fn aligning(&self) -> Option<&Aligning> {
        self.receivers.last()?.aligning()
    }

    fn tell_aligners(&mut self, mut tell: impl FnMut(&mut Aligning, &Ledger)) {
        for aligning in self.receivers.iter_mut().filter_map(Receiver::aligning_mut) {
            aligning.learn_inputs(&self.ledger);
            tell(aligning, &self.ledger);
        }
    }

    fn inputs(&mut self) -> impl Iterator<Item = &mut Producer> {
        let producers = self.senders.iter_mut().flat_map(|sender| &mut sender.producers);
        producers.filter(|producer| producer.is_leased() && self.ledger[producer.source].is_input)
    }

    /// Each input sends some messages, the barrier, and some more.
    fn start_checkpoint(&mut self, dice: &mut Dice<'_>) {
        self.barrier = Barrier::new(self.barrier.id() + 1);
        let (marker, urgent) = (Job::Send(Item::Barrier(self.barrier)), Job::UrgentBarrier(self.barrier));
        let jobs = dice.pick(&[[marker, marker], [marker, marker], [urgent, urgent], [marker, urgent]]);
        for producer in self.inputs() {
            let (job, message) = (dice.pick(&jobs), Job::Send(Item::Message(dice.pick(&[0, 90, 700, 1500, 5000]))));
            trace!("  flow {} gets {job:?} among {message:?}", producer.source);
            if dice.one_in(3) {
                producer.interrupt(job);
            } else {
                (0..dice.size(0..=5)).for_each(|_| producer.assign(message));
                producer.assign(job);
            }
            (0..dice.size(0..=2)).for_each(|_| producer.assign(message));
        }
        if dice.one_in(2) {
            // Chance would seldom put a timeout between the first barrier and the last.
            let limit = self.network.now() + Duration::from_millis(50);
            while self.aligning().is_some_and(|aligning| !aligning.has_started(self.barrier)) && self.step(limit) {}
            if dice.one_in(2) { self.upgrade(dice) } else { self.stop_aligning() }
        }
    }

    fn stop_aligning(&mut self) {
        self.tell_aligners(|aligning, _| aligning.stop_aligning());
    }

    fn upgrade(&mut self, dice: &mut Dice<'_>) {
        let job = Job::UrgentBarrier(self.barrier);
        self.inputs().filter(|_| !dice.one_in(4)).for_each(|producer| producer.interrupt(job));
    }

    /// Accepts the loss of each input whose sender has failed or given up.
    fn remove_broken_inputs(&mut self) {
        let is_broken = |flow: &Flow| matches!(flow.intent, Some(Err(_))) || matches!(flow.outcome, Some(Err(_)));
        self.tell_aligners(|aligning, ledger| aligning.remove_inputs(ledger, is_broken));
    }

    /// Gives the last checkpoint a moment to complete, and then has the aligners hold nothing more.
    pub(super) fn stop_checkpoints(&mut self) {
        if self.settings.aligner.is_none() {
            return;
        }
        self.remove_broken_inputs();
        let limit = self.network.now() + Duration::from_millis(100);
        while self.step(limit) {}
        self.abandon_checkpoints();
    }

    pub(super) fn abandon_checkpoints(&mut self) {
        let barrier = self.barrier;
        self.tell_aligners(|aligning, _| aligning.abandon(barrier));
    }

    /// With the faults over, a checkpoint of the inputs that are left has to come to an end.
    pub(super) fn make_last_checkpoint(&mut self) {
        let sound = self.live_sources();
        let is_gone = |flow: &Flow| flow.intent.is_some() || !sound.contains(&flow.source);
        self.tell_aligners(|aligning, ledger| aligning.remove_inputs(ledger, is_gone));
        let Some(inputs) = self.aligning().map(|it| it.inputs().clone()).filter(|it| !it.is_empty()) else { return };
        let seed = self.random.u64(..);
        self.start_checkpoint(&mut Dice::seeded(seed));
        self.reach("the last checkpoint is over", |world| {
            let sound = world.live_sources();
            world.aligning().is_some_and(|aligning| aligning.concluded == Some(world.barrier))
                || !inputs.iter().all(|source| sound.contains(source))
        });
        self.abandon_checkpoints();
        self.reach("all that follows it is sent", |world| world.producers().all(Producer::is_idle));
    }
}
