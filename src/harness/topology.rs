//! Describing a topology, and starting it.

use super::model::codec::Codec;
use super::model::component::{Component, Input, Role, StreamType, gcd};
use super::model::config::{ErrorPolicy, FOREVER, TopologyConfig, WorkerConfig};
use super::model::error::{RunError, TopologyError};
use super::model::plan::Plan;
use super::model::stream::{Grouping, Stream};
use super::store::Store;
use super::task::{Blueprint, Bolt, HookFactory, Spout, TaskContext, TaskHook, WindowBolt, Windowed, Windows};
use super::worker::{Program, Running, Siblings, Worker};
use crate::Address;
use std::fmt;
use std::marker::PhantomData;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

/// Spouts and bolts, connected and checked. It can be started any number of times, and clones are cheap.
///
/// The [module](super) starts with an example.
#[derive(Clone)]
pub struct Topology(Arc<Program>);

impl Topology {
    /// Begins a topology with the default settings. Workers refuse each other if their topologies differ in name or
    /// in shape.
    pub fn builder(name: &str) -> TopologyBuilder {
        Self::builder_with(name, TopologyConfig::default())
    }

    /// Like [`builder`](Self::builder), with the given settings.
    pub fn builder_with(name: &str, config: TopologyConfig) -> TopologyBuilder {
        TopologyBuilder { name: name.into(), config, parts: Vec::new(), hooks: Vec::new(), checkpoints: None }
    }

    /// Runs it on this many workers in this process, which talk over loopback TCP. It returns at once.
    pub fn start(&self, workers: usize) -> Result<Running, RunError> {
        self.start_with(workers, WorkerConfig::default())
    }

    /// Like [`start`](Self::start), with the given settings for each worker.
    pub fn start_with(&self, workers: usize, config: WorkerConfig) -> Result<Running, RunError> {
        let bind = |index| self.bind_with(index, (Ipv4Addr::LOCALHOST, 0), config.clone());
        let workers = (0..workers).map(bind).collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = workers.iter().map(Worker::local_addr).collect();
        let siblings = Siblings::default();
        let mut started = workers.into_iter().map(|worker| worker.start_among(&addresses, Some(siblings.clone())));
        let mut running = started.next().ok_or_else(|| RunError::Placement("there has to be a worker".into()))??;
        started.try_for_each(|other| other.map(|other| running.absorb(other)))?;
        Ok(running)
    }

    /// Makes the worker with this index, listening on `address`, for a topology that runs in several processes.
    pub fn bind(&self, worker: usize, address: impl Into<Address>) -> Result<Worker, RunError> {
        self.bind_with(worker, address, WorkerConfig::default())
    }

    /// Like [`bind`](Self::bind), with the given settings.
    pub fn bind_with(
        &self,
        worker: usize,
        address: impl Into<Address>,
        config: WorkerConfig,
    ) -> Result<Worker, RunError> {
        Worker::bind(self.0.clone(), worker, address.into(), config)
    }
}

/// Gathers a topology's components, in any order. Nothing is checked until [`build`](Self::build).
///
/// ```
/// # use taskwire::harness::{Next, Spout, SpoutCollector, TaskResult, Topology};
/// # struct Orders;
/// # impl Spout for Orders {
/// #     type Output = u64;
/// #     fn next_tuple(&mut self, _: &mut SpoutCollector<u64>) -> TaskResult<Next> { Ok(Next::Done) }
/// # }
/// # struct Save;
/// # impl taskwire::harness::Bolt for Save {
/// #     type Input = u64;
/// #     type Output = ();
/// #     fn execute(&mut self, _: u64, _: &mut taskwire::harness::Collector<()>) -> TaskResult { Ok(()) }
/// # }
/// use std::time::Duration;
/// use taskwire::harness::{ErrorPolicy, Grouping};
///
/// let mut builder = Topology::builder("orders");
/// builder.spout("orders", 2, || Orders);
/// builder
///     .bolt("save", 4, || Save)
///     .input("orders", Grouping::shuffle())
///     .tick(Duration::from_secs(1))
///     .on_error(ErrorPolicy::fail_tuple());
/// let topology = builder.build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TopologyBuilder {
    name: String,
    config: TopologyConfig,
    parts: Vec<Part>,
    hooks: Vec<HookFactory>,
    checkpoints: Option<(Arc<dyn Store>, Duration)>,
}

struct Part {
    component: Component,
    blueprint: Blueprint,
}

impl Part {
    fn declare<T: Codec>(&mut self, stream: Stream<T>) {
        self.component.streams.push(StreamType::of(stream));
        self.blueprint.declare::<T>();
    }
}

impl TopologyBuilder {
    /// Adds a spout with this many tasks. Each calls `make` on its own thread.
    pub fn spout<S: Spout>(
        &mut self,
        name: &str,
        parallelism: usize,
        make: impl Fn() -> S + Send + Sync + 'static,
    ) -> SpoutBuilder<'_> {
        SpoutBuilder(self.add::<S::Output>(name, Role::Spout, parallelism, Blueprint::spout(make)))
    }

    /// Adds a bolt with this many tasks. Each calls `make` on its own thread.
    pub fn bolt<B: Bolt>(
        &mut self,
        name: &str,
        parallelism: usize,
        make: impl Fn() -> B + Send + Sync + 'static,
    ) -> BoltBuilder<'_, B::Input> {
        BoltBuilder(self.add::<B::Output>(name, Role::Bolt, parallelism, Blueprint::bolt(make)), PhantomData)
    }

    /// Adds a bolt that takes its tuples in `windows`. Each task has windows of its own, over the tuples that it gets.
    /// Windows by time declare [`Stream::LATE`]. Its parallelism has to stay that of the checkpoint that it starts from.
    pub fn window_bolt<W: WindowBolt>(
        &mut self,
        name: &str,
        parallelism: usize,
        windows: Windows<W::Input>,
        make: impl Fn() -> W + Send + Sync + 'static,
    ) -> BoltBuilder<'_, W::Input> {
        let (shape, is_by_time) = (windows.shape, windows.time_of.is_some());
        let bolt = self.bolt(name, parallelism, move || Windowed::new(make(), windows.clone()));
        bolt.0.component.windows = Some(shape);
        if is_by_time {
            bolt.0.component.time_step = shape.pane();
            bolt.0.declare(Stream::<W::Input>::LATE);
        }
        bolt
    }

    /// Turns checkpoints on, with this time, from 1 ms, between the end of one and the start of the next. A topology
    /// has either these or ackers.
    ///
    /// The tasks start from the latest checkpoint in `store`, and all go back to it when a lost worker has returned.
    /// So what their [`checkpoint_state`](Bolt::checkpoint_state) names counts each tuple exactly once.
    pub fn checkpoints(&mut self, store: impl Store, interval: Duration) -> &mut Self {
        self.checkpoints = Some((Arc::new(store), interval.min(FOREVER)));
        self
    }

    /// Gives every task of every spout and bolt a hook. Each calls `make` on its own thread, before anything else.
    pub fn hook<H: TaskHook>(&mut self, make: impl Fn(&TaskContext) -> H + Send + Sync + 'static) -> &mut Self {
        self.hooks.push(Arc::new(move |context| Box::new(make(context))));
        self
    }

    /// Checks the settings, the names, the connections and their types, and that there is no cycle.
    pub fn build(self) -> Result<Topology, TopologyError> {
        let (components, mut blueprints): (_, Vec<_>) =
            self.parts.into_iter().map(|part| (part.component, part.blueprint)).unzip();
        let (store, interval) = self.checkpoints.unzip();
        let plan = Plan::new(self.name, self.config, interval, components)?;
        blueprints.iter_mut().for_each(|it| (it.hooks, it.store) = (self.hooks.clone(), store.clone()));
        blueprints.resize_with(plan.components.len(), Blueprint::acker);
        Ok(Topology(Arc::new(Program { plan: Arc::new(plan), blueprints, store })))
    }

    fn add<O: Codec>(&mut self, name: &str, role: Role, parallelism: usize, blueprint: Blueprint) -> &mut Part {
        let streams = vec![StreamType::of(Stream::<O>::DEFAULT), StreamType::of(Stream::SYSTEM)];
        let component = Component::new(name, role, parallelism, streams);
        let index = self.parts.len();
        self.parts.push(Part { component, blueprint });
        &mut self.parts[index]
    }
}

/// Describes a spout further.
pub struct SpoutBuilder<'a>(&'a mut Part);

impl SpoutBuilder<'_> {
    /// Declares a stream that it emits to, besides its default one.
    pub fn declare<T: Codec>(self, stream: Stream<T>) -> Self {
        self.0.declare(stream);
        self
    }
}

/// Describes a bolt further. `I` is the type that it takes.
pub struct BoltBuilder<'a, I>(&'a mut Part, PhantomData<fn(I)>);

impl<I: Codec> BoltBuilder<'_, I> {
    /// Subscribes to a component's default stream.
    pub fn input(self, component: &str, grouping: Grouping<I>) -> Self {
        self.input_from(component, Stream::DEFAULT, grouping)
    }

    /// Subscribes to one of a component's named streams.
    pub fn input_from(self, component: &str, stream: Stream<I>, grouping: Grouping<I>) -> Self {
        self.0.component.inputs.push(Input {
            component: component.into(),
            stream: StreamType::of(stream),
            grouping_name: grouping.0.name(),
            grouping: Box::new(grouping),
        });
        self
    }

    /// Declares a stream that it emits to, besides its default one.
    pub fn declare<T: Codec>(self, stream: Stream<T>) -> Self {
        self.0.declare(stream);
        self
    }

    /// Has [`Bolt::tick`] called with this much time, from 1 ms, between one call and the next.
    pub fn tick(self, interval: Duration) -> Self {
        self.0.component.tick = Some(interval);
        self
    }

    /// Says what an error in [`Bolt::execute`] leads to. Default: it stops the topology.
    ///
    /// A window bolt cannot be restarted, and neither can any bolt of a topology with checkpoints.
    pub fn on_error(self, policy: ErrorPolicy) -> Self {
        self.0.component.on_error = policy.0;
        self
    }

    /// Has [`Bolt::on_progress`] called when event time passes a multiple of `step`, and perhaps in between. Each call
    /// ends the batches upstream, so a larger step is cheaper. Zero counts as one.
    pub fn event_time(self, step: u64) -> Self {
        self.0.component.time_step = gcd(self.0.component.time_step, step.max(1));
        self
    }
}

macro_rules! debug_by_name {
    ($($kind:ident $(<$($parameter:tt),*>)? $(for $generic:ident)?: $($field:tt).*;)*) => {$(
        impl$(<$generic>)? fmt::Debug for $kind$(<$($parameter),*>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($kind)).field("name", &self$(.$field)*).finish_non_exhaustive()
            }
        }
    )*};
}

debug_by_name! {
    Topology: 0.plan.name;
    TopologyBuilder: name;
    SpoutBuilder<'_>: 0.component.name;
    BoltBuilder<'_, I> for I: 0.component.name;
}
