//! The acker: a bolt that every other task feeds, and that answers the spouts with control messages.

use super::tracking::Acks;
use super::trees::Trees;
use super::{Bolt, Collector, TaskContext};
use crate::TaskId;
use crate::harness::control::{Message, Verdicts};
use crate::harness::flow::links::{Link, Links};
use crate::harness::model::error::TaskResult;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

pub struct Acker {
    trees: Trees,
    next_expiry: Instant,
    /// By worker.
    lanes: BTreeMap<usize, Lane>,
    waker: Waker,
}

/// The verdicts for one worker that have not been sent. One that is away holds up no other, and its spouts' pending
/// tuples bound what gathers.
struct Lane {
    link: Arc<Link>,
    unsent: VecDeque<Message>,
    /// For the first of them. It says whether that is sent.
    sending: Option<Pin<Box<dyn Future<Output = bool>>>>,
}

impl Lane {
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        while let Some(message) = self.unsent.front() {
            let sending = self.sending.get_or_insert_with(|| {
                let (link, message, waker) = (self.link.clone(), message.to_wire(0), waker.clone());
                Box::pin(async move {
                    let session = link.session();
                    let Err(failure) = session.client.send_async(message).await else { return true };
                    if !session.is_ended_by(failure.error()) {
                        // It would be refused again. The spout's timeout makes up for it.
                        return true;
                    }
                    std::future::poll_fn(|_| link.poll_replaced(&session, &waker)).await;
                    false
                })
            });
            if ready!(sending.as_mut().poll(&mut Context::from_waker(waker))) {
                self.unsent.pop_front();
            }
            self.sending = None;
        }
        Poll::Ready(())
    }
}

impl Acker {
    pub fn new(links: &Links, max_pending: usize) -> Self {
        let lane = |link: &Arc<Link>| Lane { link: link.clone(), unsent: VecDeque::new(), sending: None };
        let lanes = links.iter().map(|(&worker, link)| (worker, lane(link))).collect();
        Self { trees: Trees::new(max_pending), next_expiry: Instant::now(), lanes, waker: Waker::noop().clone() }
    }

    /// Never waits for the spout, which may itself be waiting, by way of its bolts, for this acker.
    fn tell(&mut self, spout: TaskId, verdicts: Verdicts, out: &Collector<()>) {
        let state = &out.emitter.state;
        if let Some(spout) = state.cells.get(&spout) {
            spout.mailbox.post(|mail| mail.verdicts.push(verdicts));
        } else if let Some(lane) = self.lanes.get_mut(&state.placement.worker_of(spout)) {
            lane.unsent.push_back(Message::Verdicts(spout, verdicts));
            _ = lane.poll(&self.waker);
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
        self.lanes.values_mut().for_each(|lane| _ = lane.poll(&self.waker));
        let now = Instant::now();
        if now >= self.next_expiry {
            self.next_expiry = now + out.emitter.state.plan.config.ack_timeout / 2;
            self.trees.expire();
        }
        Ok(())
    }
}
