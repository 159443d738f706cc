//! Spouts read the log, a window bolt counts each minute, and one task adds up those counts and the late views.
//!
//! ```text
//! read --> count ---------------> total
//!            \--(late)--> amend --/
//! ```

use crate::support::print_lines;
use crate::views::{Counts, MINUTE, VIEWS, View, progress_at, view_at};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use taskwire::harness::{
    Bolt, Collector, DirectoryStore, Grouping, Next, Spout, SpoutCollector, State, Stream, TaskContext, TaskResult,
    Topology, Window, WindowBolt, Windows,
};

/// A minute, a page, and some of its views.
type Tally = (u64, String, u64);

/// `logged` says how many views the log has so far.
pub fn build(folder: &Path, logged: Arc<AtomicU64>) -> TaskResult<Topology> {
    let mut topology = Topology::builder("window_count");
    topology.checkpoints(DirectoryStore::open(folder)?, Duration::from_millis(50));
    topology.spout("read", 2, move || Reader { logged: logged.clone(), rounds: 0, index: 0, readers: 0 });
    let minutes = Windows::by_time(MINUTE, |(second, _): &View| *second);
    topology.window_bolt("count", 3, minutes, || Count).input("read", Grouping::fields(|(_, page): &View| page));
    topology.bolt("amend", 1, || Amend).input_from("count", Stream::LATE, Grouping::shuffle());
    topology.bolt("total", 1, Total::default).input("count", Grouping::global()).input("amend", Grouping::global());
    Ok(topology.build()?)
}

/// The tasks take the log's views in turn.
struct Reader {
    logged: Arc<AtomicU64>,
    /// How many views this task has emitted.
    rounds: u64,
    index: u64,
    readers: u64,
}

impl Spout for Reader {
    type Output = View;

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("rounds", &mut self.rounds)
    }

    fn open(&mut self, context: &TaskContext) -> TaskResult {
        (self.index, self.readers) = (context.task().index() as u64, context.parallelism() as u64);
        Ok(())
    }

    fn next_tuple(&mut self, out: &mut SpoutCollector<View>) -> TaskResult<Next> {
        let position = self.rounds * self.readers + self.index;
        if position >= VIEWS {
            return Ok(Next::Done);
        }
        if position >= self.logged.load(Ordering::Relaxed) {
            return Ok(Next::IdleFor(Duration::from_millis(1)));
        }
        out.emit_progress(progress_at(position))?;
        out.emit(view_at(position))?;
        self.rounds += 1;
        Ok(Next::More)
    }
}

/// It needs no `checkpoint_state`: the harness keeps the open windows in each checkpoint.
struct Count;

impl WindowBolt for Count {
    type Input = View;
    type Output = Tally;

    fn execute(&mut self, window: Window<View>, out: &mut Collector<Tally>) -> TaskResult {
        let mut pages = BTreeMap::<&str, u64>::new();
        window.iter().for_each(|(_, page)| *pages.entry(page).or_default() += 1);
        Ok(pages.into_iter().try_for_each(|(page, views)| out.emit((window.start() / MINUTE, page.into(), views)))?)
    }
}

/// Counts a view whose minute had closed when it came.
struct Amend;

impl Bolt for Amend {
    type Input = View;
    type Output = Tally;

    fn execute(&mut self, (second, page): View, out: &mut Collector<Tally>) -> TaskResult {
        Ok(out.emit((second / MINUTE, page, 1))?)
    }
}

#[derive(Default)]
struct Total(Counts);

impl Bolt for Total {
    type Input = Tally;
    type Output = ();

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("counts", &mut self.0)
    }

    fn execute(&mut self, (minute, page, views): Tally, _: &mut Collector<()>) -> TaskResult {
        *self.0.entry((minute, page)).or_default() += views;
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
        print_lines(rows(&self.0).map(|row| format!("row {row}")))
    }
}

pub fn rows(counts: &Counts) -> impl Iterator<Item = String> {
    counts.iter().map(|((minute, page), views)| format!("{minute}\t{page}\t{views}"))
}
