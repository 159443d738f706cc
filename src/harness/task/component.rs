//! What users implement.

use super::{Collector, SpoutCollector, State, TaskContext};
use crate::harness::model::codec::Codec;
use crate::harness::model::error::TaskResult;
use std::time::Duration;

/// A source of tuples. Each task has its own instance, which is made, called and dropped on the task's thread.
///
/// ```
/// use std::collections::VecDeque;
/// use taskwire::harness::{Next, Spout, SpoutCollector, TaskResult};
///
/// /// Emits each number until it has been processed.
/// struct Numbers(VecDeque<u64>);
///
/// impl Spout for Numbers {
///     type Output = u64;
///
///     fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
///         let Some(number) = self.0.pop_front() else { return Ok(Next::Done) };
///         out.emit_tracked(number, number)?;
///         Ok(Next::More)
///     }
///
///     fn fail(&mut self, id: u64) -> TaskResult {
///         self.0.push_back(id);
///         Ok(())
///     }
/// }
/// ```
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Spout: 'static {
    /// The tuples of its default stream.
    type Output: Codec;

    /// Called first.
    fn open(&mut self, context: &TaskContext) -> TaskResult {
        Ok(())
    }

    /// Emits the next tuple, or a few, and says when to call again.
    ///
    /// It should not wait for its source: acks, a shutdown and the tuples of earlier calls would wait too. Return
    /// [`Next::Idle`] instead, or at least [`flush`](SpoutCollector::flush) first.
    fn next_tuple(&mut self, out: &mut SpoutCollector<Self::Output>) -> TaskResult<Next>;

    /// The tracked tuple `id`, and all that is anchored to it, has been processed.
    fn ack(&mut self, id: u64) -> TaskResult {
        Ok(())
    }

    /// The tracked tuple `id` was failed or has timed out. To replay it, emit it again from `next_tuple`.
    ///
    /// By default it stops the topology, since the tuple may never be processed.
    fn fail(&mut self, id: u64) -> TaskResult {
        Err(format!("tuple {id} has failed or timed out, and the spout does not implement `fail`").into())
    }

    /// Called before the first `next_tuple`, and before the first one after each `deactivate`.
    fn activate(&mut self) -> TaskResult {
        Ok(())
    }

    /// The topology was deactivated or is shutting down, so `next_tuple` is not called. Acks and failures still arrive.
    fn deactivate(&mut self) -> TaskResult {
        Ok(())
    }

    /// With [checkpoints](crate::harness::TopologyBuilder::checkpoints), names what it needs to go on from where it is,
    /// such as its position in a file. It is called for each checkpoint, and before `open` to restore one.
    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        Ok(())
    }

    /// Called last, unless `open` failed or the spout panicked.
    fn close(&mut self) -> TaskResult {
        Ok(())
    }
}

/// When a spout wants [`next_tuple`](Spout::next_tuple) to be called again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// At once.
    More,
    /// After an ack, a failure, an activation or the use of its [`waker`](TaskContext::waker).
    Idle,
    /// As with `Idle`, but after this time at the latest.
    IdleFor(Duration),
    /// Only after a failure. The topology ends once every spout is done and has no tuple pending.
    Done,
}

/// A step that processes tuples. Each task has its own instance, which is made, called and dropped on the task's thread.
///
/// ```
/// use taskwire::harness::{Bolt, Collector, TaskResult};
///
/// struct Parse;
///
/// impl Bolt for Parse {
///     type Input = String;
///     type Output = u64;
///
///     fn execute(&mut self, line: String, out: &mut Collector<u64>) -> TaskResult {
///         out.emit(line.parse()?)?;
///         Ok(())
///     }
/// }
/// ```
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Bolt: 'static {
    /// The tuples that it takes.
    type Input: Codec;
    /// The tuples of its default stream: `()` if it emits none.
    type Output: Codec;

    /// Called first.
    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        Ok(())
    }

    /// Processes one tuple. What it emits is anchored to that tuple, which is acked when it returns, unless it has
    /// called [`reject`](Collector::reject) or [`hold`](Collector::hold).
    fn execute(&mut self, tuple: Self::Input, out: &mut Collector<Self::Output>) -> TaskResult;

    /// Called at the interval set with [`tick`](crate::harness::BoltBuilder::tick), and after the use of its
    /// [`waker`](TaskContext::waker), ahead of any queued tuples. Those then get as much time as the call took, before
    /// the waker brings another.
    fn tick(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// Called only for a bolt that has asked for [`event_time`](crate::harness::BoltBuilder::event_time), when the
    /// least progress of its sources has risen to `time`. The bolts downstream get it after what this call emits.
    ///
    /// It is also called with `u64::MAX` before each [`end_of_input`](Self::end_of_input). Replays can follow that, with
    /// lower times.
    fn on_progress(&mut self, time: u64, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// With [checkpoints](crate::harness::TopologyBuilder::checkpoints), names the fields that they keep. It is called
    /// for each checkpoint, and before `prepare` to restore one.
    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        Ok(())
    }

    /// Called when every spout upstream is done or shutting down, and the bolt has executed all that they led to. This
    /// is the place to write out a last batch and to ack held tuples, since the topology waits for those. If replays
    /// follow, it is called again after them. If other tuples follow, such as those from a [`finish`](Self::finish)
    /// upstream, it is called once more before this bolt's own `finish`.
    ///
    /// With checkpoints a shutdown is only a pause, and does not call it.
    fn end_of_input(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// Called when the topology drains, after the last tuple and with none pending. What it emits is still processed
    /// downstream.
    ///
    /// A bolt that leads to a window bolt gets it right after each [`end_of_input`](Self::end_of_input) instead, and no
    /// tick after it. So what it emits is in the last windows, and the last checkpoint has the state that it leaves.
    fn finish(&mut self, out: &mut Collector<Self::Output>) -> TaskResult {
        Ok(())
    }

    /// Called last, whether or not the topology drained, unless `prepare` failed or the bolt panicked.
    fn cleanup(&mut self) -> TaskResult {
        Ok(())
    }
}
