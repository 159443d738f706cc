//! A topology's shape, checked: its components, their tasks and who feeds whom.

use super::config::{TopologyConfig, check_duration};
use super::error::{MOST_TASKS, TopologyError};
use super::hash::StableHasher;
use super::report::TaskName;
use crate::TaskId;
use std::any::{Any, TypeId};
use std::collections::BTreeSet;
use std::hash::Hasher;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// Every component's first two streams are the default one and the system's.
pub const DEFAULT_STREAM: usize = 0;
pub const SYSTEM_STREAM: usize = 1;

/// The version of what workers send each other: tuples, acks and the master's messages.
const FORMAT: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Spout,
    Bolt,
    Acker,
}

/// A stream's name, and the type that it carries or is expected to.
#[derive(Clone, Copy, Debug)]
pub struct StreamType {
    pub name: &'static str,
    id: TypeId,
    type_name: &'static str,
}

impl StreamType {
    pub fn of<T: 'static>(stream: super::stream::Stream<T>) -> Self {
        Self { name: stream.into_name(), id: TypeId::of::<T>(), type_name: std::any::type_name::<T>() }
    }
}

#[derive(Debug)]
pub struct Input {
    pub component: String,
    pub stream: StreamType,
    /// A `Grouping` of the stream's type.
    pub grouping: Box<dyn Any + Send + Sync>,
    pub grouping_name: &'static str,
}

#[derive(Debug)]
pub struct Component {
    pub name: Arc<str>,
    pub role: Role,
    pub parallelism: usize,
    pub streams: Vec<StreamType>,
    pub inputs: Vec<Input>,
    pub tick: Option<Duration>,
}

#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub config: TopologyConfig,
    /// The ackers, if there are any, come last.
    pub components: Vec<Component>,
    /// The ids of each component's tasks.
    ranges: Vec<Range<u32>>,
    /// Each task's name and component.
    tasks: Vec<(TaskName, usize)>,
}

impl Plan {
    pub fn new(name: String, config: TopologyConfig, mut components: Vec<Component>) -> Result<Self, TopologyError> {
        config.check()?;
        check_name(&name)?;
        for (index, component) in components.iter().enumerate() {
            check_component(component, &components[..index])?;
        }
        components.iter().try_for_each(|bolt| check_inputs(bolt, &components))?;
        check_acyclic(&components)?;
        if !components.iter().any(|component| component.role == Role::Spout) {
            return Err(TopologyError::NoSpout);
        }
        if config.ackers > 0 {
            components.push(Component {
                name: "__acker".into(),
                role: Role::Acker,
                parallelism: config.ackers,
                streams: Vec::new(),
                inputs: Vec::new(),
                tick: Some(config.ack_timeout / 2),
            });
        }
        let (mut ranges, mut tasks) = (Vec::new(), Vec::new());
        for (number, component) in components.iter().enumerate() {
            if component.parallelism > MOST_TASKS - tasks.len() {
                return Err(TopologyError::TooManyTasks(component.name.to_string()));
            }
            let ids = tasks.len() as u32..(tasks.len() + component.parallelism) as u32;
            let name = |(index, id)| TaskName { id: TaskId(id), component: component.name.clone(), index };
            tasks.extend(ids.clone().enumerate().map(|task| (name(task), number)));
            ranges.push(ids);
        }
        Ok(Self { name, config, components, ranges, tasks })
    }

    pub fn tasks(&self) -> impl ExactSizeIterator<Item = &TaskName> {
        self.tasks.iter().map(|(name, _)| name)
    }

    pub fn has(&self, task: TaskId) -> bool {
        (task.0 as usize) < self.tasks.len()
    }

    pub fn name_of(&self, task: TaskId) -> &TaskName {
        &self.tasks[task.0 as usize].0
    }

    pub fn component_number(&self, task: TaskId) -> usize {
        self.tasks[task.0 as usize].1
    }

    pub fn component_of(&self, task: TaskId) -> &Component {
        &self.components[self.component_number(task)]
    }

    fn tasks_where(&self, wanted: impl Fn(&Component) -> bool) -> Vec<TaskId> {
        let components = self.components.iter().zip(&self.ranges).filter(|(component, _)| wanted(component));
        components.flat_map(|(_, ids)| ids.clone().map(TaskId)).collect()
    }

    pub fn tasks_in(&self, role: Role) -> Vec<TaskId> {
        self.tasks_where(|component| component.role == role)
    }

    /// The tasks that `task` may send to.
    pub fn targets_of(&self, task: TaskId) -> Vec<TaskId> {
        self.tasks_where(|other| feeds(self.component_of(task), other))
    }

    /// The tasks that may send to `task`.
    pub fn sources_of(&self, task: TaskId) -> Vec<TaskId> {
        self.tasks_where(|other| feeds(other, self.component_of(task)))
    }

    /// Each subscription to one of `task`'s streams, with the subscriber's tasks.
    pub fn subscribers(&self, task: TaskId, stream: &str) -> Vec<(&Input, Vec<TaskId>)> {
        let component = self.name_of(task).component();
        let inputs = self.components.iter().zip(&self.ranges);
        inputs
            .flat_map(|(bolt, ids)| bolt.inputs.iter().map(move |input| (input, ids)))
            .filter(|(input, _)| input.component == component && input.stream.name == stream)
            .map(|(input, ids)| (input, ids.clone().map(TaskId).collect()))
            .collect()
    }

    /// Whether some bolt takes more than one of `task`'s streams.
    pub fn streams_meet(&self, task: TaskId) -> bool {
        let component = self.name_of(task).component();
        self.components.iter().any(|bolt| bolt.inputs.iter().filter(|input| input.component == component).count() > 1)
    }

    /// The numbers of the bolts that `task`'s tuples can reach, however far away.
    pub fn downstream_of(&self, task: TaskId) -> BTreeSet<usize> {
        let (mut reached, mut frontier) = (BTreeSet::new(), vec![self.component_of(task)]);
        while let Some(from) = frontier.pop() {
            for (number, to) in self.components.iter().enumerate() {
                if to.role == Role::Bolt && feeds(from, to) && reached.insert(number) {
                    frontier.push(to);
                }
            }
        }
        reached
    }

    /// The name, and a digest of all that workers have to agree on. Type names are left out: they differ between
    /// programs that are compatible.
    pub fn job(&self) -> String {
        // Only explicit bytes and numbers go in: what `Hash` feeds a hasher may change between Rust versions.
        let mut digest = StableHasher::default();
        let mut add = |number: usize, name: &str| {
            [number, name.len()].into_iter().for_each(|number| digest.write_usize(number));
            digest.write(name.as_bytes());
        };
        add(FORMAT, "");
        for component in &self.components {
            add(component.role as usize, &component.name);
            add(component.parallelism, "");
            component.streams.iter().for_each(|stream| add(component.streams.len(), stream.name));
            for input in &component.inputs {
                [&*input.component, input.stream.name, input.grouping_name].into_iter().for_each(|name| add(0, name));
            }
        }
        let digest = digest.finish();
        format!("{} (shape {digest:016x})", self.name)
    }
}

fn feeds(from: &Component, to: &Component) -> bool {
    match to.role {
        Role::Acker => from.role != Role::Acker,
        _ => to.inputs.iter().any(|input| *input.component == *from.name),
    }
}

fn check_name(name: &str) -> Result<(), TopologyError> {
    if name.is_empty() || name.starts_with("__") || name.contains(char::is_control) {
        return Err(TopologyError::InvalidName(name.into()));
    }
    Ok(())
}

fn check_component(component: &Component, earlier: &[Component]) -> Result<(), TopologyError> {
    let name = component.name.to_string();
    check_name(&name)?;
    if earlier.iter().any(|other| other.name == component.name) {
        return Err(TopologyError::DuplicateComponent(name));
    }
    if component.parallelism == 0 {
        return Err(TopologyError::ZeroParallelism(name));
    }
    if component.role == Role::Bolt && component.inputs.is_empty() {
        return Err(TopologyError::NoInput(name));
    }
    for (index, stream) in component.streams.iter().enumerate().skip(SYSTEM_STREAM + 1) {
        check_name(stream.name)?;
        if component.streams[..index].iter().any(|other| other.name == stream.name) {
            return Err(TopologyError::DuplicateStream { component: name, stream: stream.name.into() });
        }
    }
    component.tick.map_or(Ok(()), |interval| check_duration("tick", interval))
}

fn check_inputs(subscriber: &Component, components: &[Component]) -> Result<(), TopologyError> {
    for (index, input) in subscriber.inputs.iter().enumerate() {
        let (bolt, component, stream) =
            (subscriber.name.to_string(), input.component.clone(), input.stream.name.to_owned());
        let Some(source) = components.iter().find(|source| *source.name == *component) else {
            return Err(TopologyError::UnknownComponent { bolt, component });
        };
        let Some(declared) = source.streams.iter().find(|declared| declared.name == stream) else {
            return Err(TopologyError::UnknownStream { bolt, component, stream });
        };
        if declared.id != input.stream.id {
            let (takes, carries) = (input.stream.type_name, declared.type_name);
            return Err(TopologyError::TypeMismatch { bolt, takes, component, stream, carries });
        }
        if subscriber.inputs[..index].iter().any(|other| other.component == component && other.stream.name == stream) {
            return Err(TopologyError::DuplicateInput { bolt, component, stream });
        }
    }
    Ok(())
}

fn check_acyclic(components: &[Component]) -> Result<(), TopologyError> {
    // Peel off whatever nothing feeds any more. Each one that is left is fed by another, so going upstream finds a cycle.
    let mut left: Vec<_> = components.iter().collect();
    while let Some(free) = left.iter().position(|to| !left.iter().any(|from| feeds(from, to))) {
        left.remove(free);
    }
    let mut path: Vec<String> = Vec::new();
    let mut next = left.first();
    while let Some(to) = next {
        let seen = path.iter().position(|name| **name == *to.name);
        path.push(to.name.to_string());
        if let Some(start) = seen {
            return Err(TopologyError::Cycle(path.drain(start..).rev().collect()));
        }
        next = left.iter().find(|from| feeds(from, to));
    }
    Ok(())
}

/// Which worker this is, and where each task runs: they are dealt to the workers in turn.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub worker: usize,
    pub workers: usize,
}

impl Placement {
    /// The worker that runs the topology master.
    pub const MASTER: usize = 0;

    pub fn worker_of(self, task: TaskId) -> usize {
        task.0 as usize % self.workers
    }

    pub fn is_local(self, task: TaskId) -> bool {
        self.worker_of(task) == self.worker
    }

    pub fn peers(self) -> impl Iterator<Item = usize> {
        (0..self.workers).filter(move |&worker| worker != self.worker)
    }
}
