//! The acker: a bolt that every other task feeds, and that answers the spouts with control messages.

use super::tracking::{Acks, Trees};
use super::{Bolt, Collector};
use crate::harness::control::{Message, Verdicts};
use crate::harness::flow::links::{Links, control_message};
use crate::harness::model::error::TaskResult;
use crate::{Outbound, TaskId};
use std::collections::BTreeMap;

pub struct Acker {
    trees: Trees,
    links: Links,
}

impl Acker {
    pub fn new(links: Links) -> Self {
        Self { trees: Trees::default(), links }
    }

    /// Never waits for the spout, which may itself be waiting, by way of its bolts, for this acker.
    fn tell(&self, spout: TaskId, verdicts: Verdicts, out: &Collector<()>) {
        let (state, cell) = (&out.emitter.state, &out.emitter.cell);
        if let Some(spout) = state.cells.get(&spout) {
            spout.mailbox.post(|mail| mail.verdicts.push(verdicts));
        } else if let Some(link) = self.links.get(&state.placement.worker_of(spout)) {
            let message = control_message(&Message::Verdicts(spout, verdicts));
            // Verdicts that are lost with their session are made up for by the spout's timeout.
            _ = cell.waiting(|| link.session().client.send(message));
        }
    }
}

impl Bolt for Acker {
    type Input = Acks;
    type Output = ();

    fn execute(&mut self, acks: Acks, out: &mut Collector<()>) -> TaskResult {
        let mut decided = BTreeMap::<TaskId, Verdicts>::new();
        for ack in acks.0 {
            let Some((spout, has_failed)) = self.trees.apply(ack) else { continue };
            let verdicts = decided.entry(spout).or_default();
            if has_failed { &mut verdicts.failed } else { &mut verdicts.acked }.push(ack.root);
            if verdicts.len() == Verdicts::MOST {
                self.tell(spout, std::mem::take(verdicts), out);
            }
        }
        decided.into_iter().for_each(|(spout, verdicts)| self.tell(spout, verdicts, out));
        Ok(())
    }

    fn tick(&mut self, _: &mut Collector<()>) -> TaskResult {
        self.trees.expire();
        Ok(())
    }
}
