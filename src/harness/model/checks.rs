//! What a topology is refused for.

use super::config::{TopologyConfig, check_duration};
use super::error::TopologyError;
use super::grouping::DIRECT;
use super::plan::{Component, Input, Role, SYSTEM_STREAM, feeds};
use super::policy::OnError;
use super::stream::Stream;
use std::time::Duration;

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
