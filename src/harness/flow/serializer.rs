//! A serialize thread: it encodes a task's tuples for its share of the targets.

use super::bundle::{AnyBundle, Signal};
use super::queue::{Queue, Weight};
use super::remote::{Remote, Sender};
use crate::TaskId;
use crate::harness::model::error::Stopped;
use std::collections::BTreeMap;
use std::task::Poll;

pub enum Job {
    Bundle(TaskId, Box<dyn AnyBundle>),
    Signal(TaskId, Signal),
}

/// A target without room holds up no other. Its jobs still count towards the queue's level, which stops the executor.
pub fn serialize(jobs: &Queue<Job>, mut remotes: BTreeMap<TaskId, Remote>, mut sender: Sender) -> Result<(), Stopped> {
    let mut unsent = BTreeMap::<TaskId, usize>::new();
    loop {
        sender.state.stop.check()?;
        let job = jobs.poll_pop(sender.waiter.waker());
        let is_idle = job.is_pending();
        if let Poll::Ready((job, weight)) = job {
            let (Job::Bundle(target, _) | Job::Signal(target, _)) = job;
            let remote = remotes.get_mut(&target).expect("a serializer is given its own targets' jobs");
            match job {
                Job::Bundle(_, bundle) => remote.send_bundle(bundle, &mut sender)?,
                Job::Signal(_, signal) => remote.send_signal(signal, &sender)?,
            }
            *unsent.entry(target).or_default() += weight.0;
            let time = std::mem::take(&mut sender.encoding_time);
            sender.cell.vitals(|vitals| vitals.metrics.serialize_time += time);
        }
        for (target, weight) in std::mem::take(&mut unsent) {
            match remotes.get_mut(&target).map_or(Ok(Poll::Ready(())), |remote| remote.poll_unsent(&sender))? {
                Poll::Ready(()) => jobs.release(Weight(weight)),
                Poll::Pending => _ = unsent.insert(target, weight),
            }
        }
        if is_idle {
            if remotes.values().all(Remote::has_ended) {
                return Ok(());
            }
            remotes.values_mut().for_each(Remote::write_now);
            sender.waiter.pause(None);
        }
    }
}
