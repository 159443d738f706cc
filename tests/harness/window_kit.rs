//! A spout that follows a script, and a window bolt that records its windows.

use crate::kit::*;
use taskwire::harness::{
    Collector, Grouping, Next, Spout, SpoutCollector, State, TaskResult, TopologyBuilder, Window, WindowBolt, Windows,
};

/// A window's start and end, and its tuples in rising order.
pub type Closed = (u64, u64, Vec<u64>);

/// Logs each window, and emits its start.
#[derive(Clone)]
pub struct Recording(pub Log<Closed>);

impl WindowBolt for Recording {
    type Input = u64;
    type Output = u64;

    fn execute(&mut self, window: Window<u64>, out: &mut Collector<u64>) -> TaskResult {
        let mut tuples = Vec::from_iter(window.iter().copied());
        tuples.sort_unstable();
        assert_eq!(tuples.len(), window.len());
        self.0.push((window.start(), window.end(), tuples));
        Ok(out.emit(window.start())?)
    }
}

#[derive(Clone, Copy)]
pub enum Step {
    Tuple(u64),
    Progress(u64),
}

pub use Step::{Progress, Tuple};

/// Takes the steps, and then ends or stays idle.
#[derive(Clone)]
pub struct Scripted {
    steps: Vec<Step>,
    taken: usize,
    last: Next,
}

pub fn scripted(steps: Vec<Step>, last: Next) -> impl Fn() -> Scripted {
    clones(&Scripted { steps, taken: 0, last })
}

impl Spout for Scripted {
    type Output = u64;

    fn next_tuple(&mut self, out: &mut SpoutCollector<u64>) -> TaskResult<Next> {
        match self.steps.get(self.taken).copied() {
            Some(Tuple(time)) => out.emit(time)?,
            Some(Progress(time)) => out.emit_progress(time)?,
            None => return Ok(self.last),
        }
        self.taken += 1;
        Ok(Next::More)
    }

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("taken", &mut self.taken)
    }
}

pub fn by_time(size: u64) -> Windows<u64> {
    Windows::by_time(size, |&time| time)
}

pub fn record(topology: &mut TopologyBuilder, name: &str, windows: Windows<u64>, inputs: &[&str]) -> Log<Closed> {
    let closed = Log::new();
    let bolt = topology.window_bolt(name, 1, windows, clones(&Recording(closed.clone())));
    inputs.iter().fold(bolt, |bolt, input| bolt.input(input, Grouping::global()));
    closed
}
