//! The spouts and bolts of a design.

use super::design::*;
use crate::kit::MILLISECOND;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use taskwire::TaskId;
use taskwire::harness::{
    Anchor, Bolt, Collector, ErrorPolicy, Grouping, List, Next, Spout, SpoutCollector, State, Stream, TaskContext,
    TaskResult, TopologyBuilder, Window, WindowBolt, Windows,
};

const DIRECT: Stream<Tuple> = Stream::new("direct");

/// What lies outside the workers, and so outlives them.
#[derive(Default)]
pub struct World {
    /// How many tuples each spout's task can read so far.
    pub available: AtomicU64,
    pub calls: AtomicU64,
    pub finishes: AtomicU64,
    /// By the spout's task and the tuple's position.
    acked: Mutex<HashSet<(TaskId, u64)>>,
    failed_once: Mutex<HashSet<(usize, u64)>>,
    /// What the sink's tasks have written for each tuple, and what each had counted when it last finished.
    pub written: Mutex<Counts>,
    pub finished: Mutex<BTreeMap<usize, Counts>>,
}

pub fn add_components(topology: &mut TopologyBuilder, design: &Design, world: &Arc<World>) {
    for (number, node) in design.nodes.iter().enumerate() {
        let (name, design) = (number.to_string(), Arc::new(design.clone()));
        let part = Part { design, world: world.clone(), number, index: 0, direct: Vec::new() };
        let bolt = match node.kind {
            Kind::Spout { .. } => {
                let make = move || Source { part: part.clone(), id: TaskId(0), position: 0, failed: VecDeque::new() };
                topology.spout(&name, node.tasks, make).declare(DIRECT);
                continue;
            }
            Kind::TimeWindows { size, slide } => {
                let windows = Windows::by_time(size, |tuple: &Tuple| tuple.1).every(slide);
                topology.window_bolt(&name, node.tasks, windows, move || part.clone())
            }
            Kind::CountWindows { size } => {
                topology.window_bolt(&name, node.tasks, Windows::by_count(size), move || part.clone())
            }
            _ => {
                let make = move || Step { part: part.clone(), held: HashMap::new(), anchors: Vec::new() };
                topology.bolt(&name, node.tasks, make)
            }
        };
        let bolt = match node.kind {
            Kind::Batch { until_finish: true, .. } => bolt.event_time(16),
            Kind::Batch { .. } => bolt.event_time(1 + number as u64).tick(5 * MILLISECOND),
            Kind::Flaky(Policy::FailTuple) => bolt.on_error(ErrorPolicy::fail_tuple()),
            Kind::Flaky(Policy::Restart) => bolt.on_error(ErrorPolicy::restart(u64::MAX, MILLISECOND / 10)),
            _ => bolt,
        };
        node.inputs.iter().fold(bolt.declare(DIRECT), |bolt, &(source, route)| {
            let stream = if route == Route::Direct { DIRECT } else { Stream::DEFAULT };
            bolt.input_from(&source.to_string(), stream, grouping(route))
        });
    }
    let world = world.clone();
    let sink = topology.bolt("sink", design.sink_tasks, move || Sink(world.clone(), 0, HashMap::new()));
    design.leaves().fold(sink, |sink, leaf| sink.input(&leaf.to_string(), Grouping::fields_by(|it: &Tuple| it.0)));
}

fn grouping(route: Route) -> Grouping<Tuple> {
    match route {
        Route::Shuffle => Grouping::shuffle(),
        Route::LocalFirst => Grouping::local_first(),
        Route::Fields => Grouping::fields_by(key_of),
        Route::PartialKey => Grouping::partial_key_by(key_of),
        Route::All => Grouping::all(),
        Route::Global => Grouping::global(),
        Route::Direct => Grouping::direct(),
        Route::Custom => Grouping::custom(|tuple: &Tuple, tasks| [tuple.1 as usize % tasks]),
    }
}

/// One task of a node.
#[derive(Clone)]
struct Part {
    design: Arc<Design>,
    world: Arc<World>,
    number: usize,
    index: usize,
    /// The tasks of each bolt that takes its tuples directly.
    direct: Vec<Vec<TaskId>>,
}

impl Part {
    fn node(&self) -> &Node {
        &self.design.nodes[self.number]
    }

    fn start(&mut self, context: &TaskContext) -> TaskResult {
        let takers = self.design.nodes.iter().enumerate();
        let takers = takers.filter(|(_, node)| node.inputs.contains(&(self.number, Route::Direct)));
        self.direct = takers.map(|(number, _)| context.tasks_of(&number.to_string())).collect();
        self.index = context.task().index();
        Ok(())
    }

    fn work(&self) {
        if self.world.calls.fetch_add(1, SeqCst).is_multiple_of(8) && self.node().is_slow {
            sleep(MILLISECOND);
        }
    }

    fn targets(&self, tuple: Tuple) -> impl Iterator<Item = TaskId> {
        self.direct.iter().map(move |tasks| tasks[tuple.0 as usize % tasks.len()])
    }

    fn emit(&self, tuple: Tuple, anchors: &mut [Anchor], out: &mut Collector<Tuple>) -> TaskResult {
        self.targets(tuple).try_for_each(|task| out.emit_direct_anchored(DIRECT, task, tuple, anchors))?;
        Ok(out.emit_anchored(Stream::DEFAULT, tuple, anchors)?)
    }
}

impl WindowBolt for Part {
    type Input = Tuple;
    type Output = Tuple;

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.start(context)
    }

    fn execute(&mut self, window: Window<Tuple>, out: &mut Collector<Tuple>) -> TaskResult {
        self.work();
        let results = match self.node().kind {
            Kind::TimeWindows { .. } => sums(window.iter().copied(), window.start(), window.end() - 1),
            _ => window.iter().copied().collect(),
        };
        results.into_iter().try_for_each(|tuple| self.emit(tuple, &mut [], out))
    }
}

struct Source {
    part: Part,
    id: TaskId,
    position: u64,
    failed: VecDeque<u64>,
}

impl Source {
    /// A tuple has an id for each of its emits: one to the default stream, and one for each direct subscriber.
    const IDS: u64 = 8;

    fn emit(&self, id: u64, is_tracked: bool, out: &mut SpoutCollector<Tuple>) -> TaskResult {
        let Part { design, world, number, index, .. } = &self.part;
        // As in a log with committed offsets, a restarted task goes on with what is not acked.
        if design.mode == Mode::Acking && world.acked.lock().unwrap().contains(&(self.id, id)) {
            return Ok(());
        }
        let tuple = design.tuple(*number, *index, id / Self::IDS);
        Ok(match (self.part.targets(tuple).nth((id % Self::IDS) as usize), is_tracked) {
            (Some(task), true) => out.emit_direct_tracked(DIRECT, task, tuple, id),
            (Some(task), false) => out.emit_direct(DIRECT, task, tuple),
            (None, true) => out.emit_tracked(tuple, id),
            (None, false) => out.emit(tuple),
        }?)
    }
}

impl Spout for Source {
    type Output = Tuple;

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keep("position", &mut self.position)
    }

    fn open(&mut self, context: &TaskContext) -> TaskResult {
        self.id = context.task().id();
        self.part.start(context)
    }

    fn next_tuple(&mut self, out: &mut SpoutCollector<Tuple>) -> TaskResult<Next> {
        let Kind::Spout { tuples, is_tracked } = self.part.node().kind else { unreachable!() };
        if let Some(id) = self.failed.pop_front() {
            self.emit(id, true, out)?;
        } else if self.position == tuples {
            return Ok(Next::Done);
        } else if self.position >= self.part.world.available.load(SeqCst) {
            return Ok(Next::IdleFor(5 * MILLISECOND));
        } else {
            out.emit_progress(self.position)?;
            let first = self.position * Self::IDS;
            (first..=first + self.part.direct.len() as u64).try_for_each(|id| self.emit(id, is_tracked, out))?;
            self.position += 1;
        }
        self.part.work();
        Ok(Next::More)
    }

    fn ack(&mut self, id: u64) -> TaskResult {
        self.part.world.acked.lock().unwrap().insert((self.id, id));
        Ok(())
    }

    fn fail(&mut self, id: u64) -> TaskResult {
        self.failed.push_back(id);
        Ok(())
    }
}

/// Any bolt without windows.
struct Step {
    part: Part,
    /// By key.
    held: HashMap<u64, List<Tuple>>,
    anchors: Vec<Anchor>,
}

impl Step {
    fn release(&mut self, out: &mut Collector<Tuple>) -> TaskResult {
        let tuples = self.held.drain().flat_map(|(_, tuples)| tuples);
        let results = if self.part.node().kind == Kind::Sum { sums(tuples, 0, FUTURE) } else { tuples.collect() };
        results.into_iter().try_for_each(|tuple| self.part.emit(tuple, &mut self.anchors, out))?;
        self.anchors.drain(..).for_each(|anchor| out.ack(anchor));
        Ok(())
    }

    fn fails(&self, tuple: &Tuple) -> bool {
        let Part { world, number, .. } = &self.part;
        is_poison(*number, tuple)
            && (!self.part.node().is_replayed || world.failed_once.lock().unwrap().insert((*number, tuple.0)))
    }
}

impl Bolt for Step {
    type Input = Tuple;
    type Output = Tuple;

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        match self.part.node().kind {
            Kind::Batch { .. } | Kind::Sum if self.part.node().is_keyed() => state.keyed("held", &mut self.held),
            Kind::Batch { .. } => state.keep("held", &mut self.held),
            _ => Ok(()),
        }
    }

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.part.start(context)
    }

    fn execute(&mut self, tuple: Tuple, out: &mut Collector<Tuple>) -> TaskResult {
        self.part.work();
        let results = match self.part.node().kind {
            Kind::Flaky(Policy::Reject) if self.fails(&tuple) => {
                out.reject();
                return Ok(());
            }
            Kind::Flaky(policy) if policy != Policy::Reject && self.fails(&tuple) => return Err("poison".into()),
            Kind::Map => map(self.part.number, tuple).collect(),
            Kind::Sum => {
                self.held.entry(key_of(&tuple)).or_default().push(tuple);
                return Ok(());
            }
            Kind::Batch { size, .. } => {
                self.held.entry(key_of(&tuple)).or_default().push(tuple);
                self.anchors.push(out.hold());
                return if self.anchors.len() >= size { self.release(out) } else { Ok(()) };
            }
            _ => vec![tuple],
        };
        let mut anchors = [out.hold()];
        results.into_iter().try_for_each(|tuple| self.part.emit(tuple, &mut anchors, out))?;
        anchors.into_iter().for_each(|anchor| out.ack(anchor));
        Ok(())
    }

    fn tick(&mut self, out: &mut Collector<Tuple>) -> TaskResult {
        self.release(out)
    }

    fn on_progress(&mut self, time: u64, out: &mut Collector<Tuple>) -> TaskResult {
        if time < u64::MAX { self.release(out) } else { Ok(()) }
    }

    fn end_of_input(&mut self, out: &mut Collector<Tuple>) -> TaskResult {
        if let Kind::Batch { until_finish: false, .. } = self.part.node().kind { self.release(out) } else { Ok(()) }
    }

    fn finish(&mut self, out: &mut Collector<Tuple>) -> TaskResult {
        self.part.world.finishes.fetch_add(1, SeqCst);
        match self.part.node().kind {
            Kind::Trailer if self.part.index == 0 => self.part.emit((self.part.number as u64, FUTURE), &mut [], out),
            Kind::Batch { until_finish: true, .. } | Kind::Sum => self.release(out),
            _ => Ok(()),
        }
    }
}

/// With its index and its counts.
struct Sink(Arc<World>, usize, HashMap<u64, u64>);

impl Bolt for Sink {
    type Input = Tuple;
    type Output = ();

    fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
        state.keyed("counts", &mut self.2)
    }

    fn prepare(&mut self, context: &TaskContext) -> TaskResult {
        self.1 = context.task().index();
        Ok(())
    }

    fn execute(&mut self, (value, _): Tuple, _: &mut Collector<()>) -> TaskResult {
        self.0.calls.fetch_add(1, SeqCst);
        *self.0.written.lock().unwrap().entry(value).or_default() += 1;
        *self.2.entry(value).or_default() += 1;
        Ok(())
    }

    fn finish(&mut self, _: &mut Collector<()>) -> TaskResult {
        self.0.finishes.fetch_add(1, SeqCst);
        self.0.finished.lock().unwrap().insert(self.1, self.2.drain().collect());
        Ok(())
    }
}
