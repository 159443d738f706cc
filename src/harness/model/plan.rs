//! A topology's shape, checked: its components, their tasks and who feeds whom.

use super::component::{Component, Input, Role, check_topology, feeds, gcd};
use super::config::TopologyConfig;
use super::error::{MOST_TASKS, TopologyError};
use super::hash::{StableHasher, fingerprint};
use super::report::TaskName;
use crate::TaskId;
use std::collections::BTreeSet;
use std::hash::Hasher;
use std::ops::Range;
use std::time::Duration;

/// The default target delay there, since a barrier waits behind all that is queued.
const DELAY_WITH_CHECKPOINTS: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Plan {
    pub name: String,
    pub config: TopologyConfig,
    /// The time between two checkpoints, if there are any.
    pub checkpoints: Option<Duration>,
    /// The ackers, if there are any, come last.
    pub components: Vec<Component>,
    /// The ids of each component's tasks.
    ranges: Vec<Range<u32>>,
    /// Each task's name and component.
    tasks: Vec<(TaskName, usize)>,
    /// By component.
    follows_time: Vec<bool>,
}

impl Plan {
    pub fn new(
        name: String,
        mut config: TopologyConfig,
        checkpoints: Option<Duration>,
        mut components: Vec<Component>,
    ) -> Result<Self, TopologyError> {
        check_topology(&name, &config, checkpoints, &components)?;
        config.target_delay = config.target_delay.or(checkpoints.map(|_| DELAY_WITH_CHECKPOINTS));
        if config.ackers > 0 {
            let ackers = Component::new("__acker", Role::Acker, config.ackers, Vec::new());
            components.push(Component { tick: Some(config.ack_timeout / 2), ..ackers });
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
        let mut plan = Self { name, config, checkpoints, components, ranges, tasks, follows_time: Vec::new() };
        let first_tasks = plan.ranges.iter().map(|ids| TaskId(ids.start));
        plan.follows_time =
            first_tasks.map(|task| plan.component_of(task).time_step > 0 || plan.time_step_after(task) > 0).collect();
        Ok(plan)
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

    pub fn is_bolt(&self, task: TaskId) -> bool {
        self.component_of(task).role == Role::Bolt
    }

    pub fn tasks_of(&self, component: &str) -> Vec<TaskId> {
        self.tasks_where(|it| *it.name == *component)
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

    /// The step in event time that serves every bolt downstream of `task`. Zero if none has a use for event time.
    pub fn time_step_after(&self, task: TaskId) -> u64 {
        self.downstream_of(task).into_iter().map(|number| self.components[number].time_step).fold(0, gcd)
    }

    /// Whether `task` uses event time, or leads to a bolt that does.
    pub fn follows_time(&self, task: TaskId) -> bool {
        self.follows_time[self.component_number(task)]
    }

    /// Whether an aligner reads `task`'s input, for barriers or for progress. All of it then goes through the transport.
    pub fn is_aligned(&self, task: TaskId) -> bool {
        self.checkpoints.is_some() || self.follows_time(task)
    }

    pub fn leads_to_windows(&self, task: TaskId) -> bool {
        self.downstream_of(task).into_iter().any(|number| self.components[number].windows.is_some())
    }

    /// Whether the topology goes on when a worker is lost and comes back.
    pub fn can_recover(&self) -> bool {
        self.config.ackers > 0 || self.checkpoints.is_some()
    }

    /// The name, and a digest of all that workers have to agree on. Type names are left out: they differ between
    /// programs that are compatible.
    pub fn job(&self) -> String {
        let mut digest = StableHasher::default();
        let mut add = |number: usize, name: &str| {
            [number, name.len()].into_iter().for_each(|number| digest.write_usize(number));
            digest.write(name.as_bytes());
        };
        for component in &self.components {
            add(component.role as usize, &component.name);
            add(component.parallelism, "");
            component.streams.iter().for_each(|stream| add(component.streams.len(), stream.name));
            for input in &component.inputs {
                [&*input.component, input.stream.name, input.grouping_name].into_iter().for_each(|name| add(0, name));
                if matches!(input.grouping_name, "fields" | "partial_key") {
                    add(0, &format!("hash {}", fingerprint()));
                }
            }
            add(0, &format!("event time {}", component.time_step));
            component.windows.iter().for_each(|it| add(0, &format!("windows {} {}", it.size, it.slide)));
        }
        self.checkpoints.iter().for_each(|_| add(0, "checkpoints"));
        self.config.target_delay.iter().for_each(|_| add(0, "target delay"));
        let digest = digest.finish();
        format!("{} (shape {digest:016x})", self.name)
    }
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
