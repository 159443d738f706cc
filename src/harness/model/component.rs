//! A component as it was declared, and what a topology of them is refused for.

use super::config::{OnError, TopologyConfig, check_duration};
use super::error::TopologyError;
use super::stream::{DIRECT, Stream};
use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

/// Every component's first two streams are the default one and the system's.
pub const DEFAULT_STREAM: usize = 0;
pub const SYSTEM_STREAM: usize = 1;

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
    pub fn of<T: 'static>(stream: Stream<T>) -> Self {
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
    pub on_error: OnError,
    pub windows: Option<Shape>,
    /// It needs to know when event time passes a multiple of this. Zero if it has no use for event time.
    pub time_step: u64,
}

impl Component {
    pub fn new(name: &str, role: Role, parallelism: usize, streams: Vec<StreamType>) -> Self {
        let (inputs, tick, on_error, windows, time_step) = Default::default();
        Self { name: name.into(), role, parallelism, streams, inputs, tick, on_error, windows, time_step }
    }
}

pub fn feeds(from: &Component, to: &Component) -> bool {
    match to.role {
        Role::Acker => from.role != Role::Acker,
        _ => to.inputs.iter().any(|input| *input.component == *from.name),
    }
}

/// Each tuple is looked at once for each of its windows.
const MOST_WINDOWS_PER_TUPLE: u64 = 1 << 16;

/// Where windows lie, in event time or in tuples counted. They start at every multiple of `slide`, from zero.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub size: u64,
    pub slide: u64,
}

impl Shape {
    pub fn check(self, bolt: &str) -> Result<(), TopologyError> {
        let Self { size, slide } = self;
        let rule = if !(1..=size).contains(&slide) {
            "1 <= slide <= size".into()
        } else if size.div_ceil(slide) > MOST_WINDOWS_PER_TUPLE {
            format!("size <= {MOST_WINDOWS_PER_TUPLE} * slide")
        } else {
            return Ok(());
        };
        let problem = format!("size {size} and slide {slide} of bolt `{bolt}` do not satisfy {rule}");
        Err(TopologyError::InvalidSetting { setting: "windows", problem })
    }

    /// The length of a *pane*: every window starts and ends at a multiple of it.
    pub fn pane(self) -> u64 {
        gcd(self.size, self.slide)
    }

    /// The start of the first window that ends after `position`.
    pub fn first_start(self, position: u64) -> u64 {
        position.checked_sub(self.size).map_or(0, |past| (past / self.slide + 1) * self.slide)
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

pub fn check_topology(
    name: &str,
    config: &TopologyConfig,
    checkpoints: Option<Duration>,
    components: &[Component],
) -> Result<(), TopologyError> {
    config.check()?;
    check_name(name)?;
    for (index, component) in components.iter().enumerate() {
        check_component(component, &components[..index])?;
        check_policy(component, checkpoints.is_some())?;
    }
    components.iter().try_for_each(|bolt| check_inputs(bolt, components))?;
    check_acyclic(components)?;
    if !components.iter().any(|component| component.role == Role::Spout) {
        return Err(TopologyError::NoSpout);
    }
    if checkpoints.is_some() && config.ackers > 0 {
        let problem = "a topology has ackers or checkpoints, since a replayed tuple would count twice".into();
        return Err(TopologyError::InvalidSetting { setting: "checkpoints", problem });
    }
    checkpoints.map_or(Ok(()), |interval| check_duration("checkpoints", interval))
}

fn check_policy(bolt: &Component, has_checkpoints: bool) -> Result<(), TopologyError> {
    let lost = match bolt.on_error {
        OnError::Restart { .. } if bolt.windows.is_some() => "its windows",
        OnError::Restart { .. } if has_checkpoints => "state that a checkpoint counts on",
        _ => return Ok(()),
    };
    let problem = format!("a restart of bolt `{}` would lose {lost}", bolt.name);
    Err(TopologyError::InvalidSetting { setting: "on_error", problem })
}

fn can_be_direct(input: &Input, source: &Component, components: &[Component]) -> bool {
    let stream = input.stream.name;
    let is_late = source.windows.is_some() && stream == Stream::<()>::LATE.name();
    let mut inputs = components.iter().flat_map(|bolt| &bolt.inputs);
    let is_mixed =
        inputs.any(|it| it.component == input.component && it.stream.name == stream && it.grouping_name != DIRECT);
    !is_late && !is_mixed && stream != Stream::SYSTEM.name()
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
    component.windows.map_or(Ok(()), |shape| shape.check(&name))?;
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
        if input.grouping_name == DIRECT && !can_be_direct(input, source, components) {
            return Err(TopologyError::NotDirect { bolt, component, stream });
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
