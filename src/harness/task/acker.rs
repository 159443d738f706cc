//! The acker: a bolt that every other task feeds, and that answers the spouts with control messages.

use super::tracking::Acks;
use super::trees::Trees;
use super::{Bolt, Collector, TaskContext};
use crate::TaskId;
use crate::harness::control::{Message, Verdicts};
use crate::harness::flow::links::name_of;
use crate::harness::model::error::TaskResult;
use crate::mesh::Mesh;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

pub struct Acker {
    trees: Trees,
    next_expiry: Instant,
    mesh: Mesh,
    /// By worker.
    lanes: BTreeMap<usize, Lane>,
    waker: Waker,
}

/// The verdicts for one worker that have not been sent. One that is away holds up no other, and its spouts' pending
/// tuples bound what gathers.
#[derive(Default)]
struct Lane(VecDeque<Pin<Box<dyn Future<Output = ()>>>>);

impl Lane {
    fn poll(&mut self, waker: &Waker) {
        while self.0.front_mut().is_some_and(|it| it.as_mut().poll(&mut Context::from_waker(waker)).is_ready()) {
            self.0.pop_front();
        }
    }
}

impl Acker {
    pub fn new(mesh: Mesh, max_pending: usize) -> Self {
        let (trees, waker) = (Trees::new(max_pending), Waker::noop().clone());
        Self { trees, next_expiry: Instant::now(), mesh, lanes: BTreeMap::new(), waker }
    }

    /// Never waits for the spout, which may itself be waiting, by way of its bolts, for this acker.
    fn tell(&mut self, spout: TaskId, verdicts: Verdicts, out: &Collector<()>) {
        let (state, worker) = (&out.emitter.state, out.emitter.state.placement.worker_of(spout));
        if let Some(spout) = state.cells.get(&spout) {
            spout.mailbox.post(|mail| mail.verdicts.push(verdicts));
        } else if let Some(client) = self.mesh.client(&name_of(worker)) {
            let (lane, message) =
                (self.lanes.entry(worker).or_default(), Message::Verdicts(spout, verdicts).to_wire(0));
            // If the session is lost, the spout fails all of its pending tuples anyway.
            lane.0.push_back(Box::pin(async move { _ = client.send_async(message).await }));
            lane.poll(&self.waker);
        }
    }
}

impl Bolt for Acker {
    type Input = Acks;
    type Output = ();

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.waker = context.waker().clone();
        Ok(())
    }

    fn execute(&mut self, acks: Acks, out: &mut Collector<()>) -> TaskResult {
        // By spout, in order.
        let mut decided = Vec::<(TaskId, Verdicts)>::new();
        for ack in acks.iter() {
            let Some((spout, has_failed)) = self.trees.apply(ack) else { continue };
            let at = decided.binary_search_by_key(&spout, |entry| entry.0).unwrap_or_else(|at| {
                decided.insert(at, (spout, Verdicts::default()));
                at
            });
            let verdicts = &mut decided[at].1;
            if has_failed { &mut verdicts.failed } else { &mut verdicts.acked }.push(ack.root);
            if verdicts.len() == Verdicts::MOST {
                self.tell(spout, std::mem::take(verdicts), out);
            }
        }
        decided.into_iter().for_each(|(spout, verdicts)| self.tell(spout, verdicts, out));
        Ok(())
    }

    fn tick(&mut self, out: &mut Collector<()>) -> TaskResult {
        self.lanes.values_mut().for_each(|lane| lane.poll(&self.waker));
        let now = Instant::now();
        if now >= self.next_expiry {
            self.next_expiry = now + out.emitter.state.plan.config.ack_timeout / 2;
            self.trees.expire();
        }
        Ok(())
    }
}
