//! How a component names what a checkpoint keeps of it.

use super::snapshot::{Entry, Snapshot};
use crate::harness::model::codec::Codec;
use crate::harness::model::error::{MOST_TASKS, TaskResult};
use crate::harness::model::hash::{spread, stable_hash};
use crate::harness::model::plan::Plan;
use crate::harness::model::report::TaskName;
use crate::harness::store::Store;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{BuildHasher, Hash};

/// Saves a component's fields in a checkpoint, or restores them from one.
///
/// A component names its fields in [`Bolt::state`](super::Bolt::state) or [`Spout::state`](super::Spout::state), and
/// the same code serves both directions. Between checkpoints they are plain fields.
///
/// ```
/// use std::collections::HashMap;
/// use taskwire::harness::{Bolt, Collector, State, TaskResult};
///
/// #[derive(Default)]
/// struct Count(HashMap<String, u64>);
///
/// impl Bolt for Count {
///     type Input = String;
///     type Output = ();
///
///     fn execute(&mut self, word: String, _: &mut Collector<()>) -> TaskResult {
///         *self.0.entry(word).or_default() += 1;
///         Ok(())
///     }
///
///     fn state(&mut self, state: &mut State) -> TaskResult {
///         state.keyed("counts", &mut self.0)
///     }
/// }
/// ```
pub struct State(Direction);

enum Direction {
    Saving(BTreeMap<String, Entry>),
    /// The task's own snapshot.
    Restoring(Snapshot),
    /// Those of all the component's earlier tasks, since it now has another number.
    Rescaling {
        snapshots: Vec<Snapshot>,
        index: usize,
        parallelism: usize,
    },
}

impl State {
    /// Saves or restores `value`, which belongs to this very task. If the checkpoint has nothing of this name, a
    /// restore leaves it as it is. If the component's parallelism has changed, a restore fails.
    pub fn keep<T: Codec>(&mut self, name: &str, value: &mut T) -> TaskResult {
        self.visit(name, false, value, |_, _, _, _| {})
    }

    /// Like [`keep`](Self::keep), for a map whose keys are those of the bolt's [`fields`](crate::harness::Grouping::fields)
    /// grouping. If the parallelism has changed, a restore gives each task the keys that now go to it.
    pub fn keyed<K, V, S>(&mut self, name: &str, map: &mut HashMap<K, V, S>) -> TaskResult
    where
        K: Codec + Eq + Hash,
        V: Codec,
        S: BuildHasher + Default + Clone + Send + 'static,
    {
        self.visit(name, true, map, |map, part, index, parallelism| {
            map.extend(part.into_iter().filter(|(key, _)| spread(stable_hash(key), parallelism) == index));
        })
    }

    fn visit<T: Codec>(
        &mut self,
        name: &str,
        is_keyed: bool,
        value: &mut T,
        merge: impl Fn(&mut T, T, usize, usize),
    ) -> TaskResult {
        let decode =
            |entry: Entry| T::decode(&entry.encoding).map_err(|cause| format!("cannot decode `{name}`: {cause}"));
        match &mut self.0 {
            Direction::Saving(entries) => {
                let mut encoding = Vec::new();
                value.encode(&mut encoding).map_err(|cause| format!("cannot encode `{name}`: {cause}"))?;
                if entries.insert(name.into(), Entry { is_keyed, encoding }).is_some() {
                    return Err(format!("its state has two entries named `{name}`").into());
                }
            }
            Direction::Restoring(snapshot) => {
                if let Some(entry) = snapshot.entries.remove(name) {
                    *value = decode(entry)?;
                }
            }
            Direction::Rescaling { snapshots, index, parallelism } => {
                for snapshot in snapshots {
                    let Some(entry) = snapshot.entries.remove(name) else { continue };
                    if !(is_keyed && entry.is_keyed) {
                        let old = snapshot.parallelism;
                        return Err(format!("`{name}` is not keyed, so the parallelism has to stay {old}").into());
                    }
                    merge(value, decode(entry)?, *index, *parallelism);
                }
            }
        }
        Ok(())
    }

    pub(super) fn saving() -> Self {
        Self(Direction::Saving(BTreeMap::new()))
    }

    /// What has been saved, for the store.
    pub(super) fn into_bytes(self, plan: &Plan, task: &TaskName) -> TaskResult<Vec<u8>> {
        let Direction::Saving(entries) = self.0 else { return Err("the state was replaced by another".into()) };
        let parallelism = plan.component_of(task.id()).parallelism;
        Snapshot { topology: plan.name.clone(), parallelism, entries }.encode()
    }

    /// `None` for a component that the checkpoint does not have.
    pub(super) fn load(store: &dyn Store, checkpoint: u64, plan: &Plan, task: &TaskName) -> TaskResult<Option<Self>> {
        let load = |index| {
            let name = TaskName { index, ..task.clone() }.to_string();
            let Some(bytes) = store.load(checkpoint, &name)? else { return TaskResult::Ok(None) };
            let refusal = |cause| format!("cannot restore {name} from checkpoint {checkpoint}: {cause}");
            match Snapshot::decode(&bytes).map_err(|cause| refusal(cause.to_string()))? {
                other if other.topology != plan.name => {
                    Err(refusal(format!("it is of topology {:?}", other.topology)))?
                }
                snapshot => Ok(Some(snapshot)),
            }
        };
        let parallelism = plan.component_of(task.id()).parallelism;
        let found = match load(task.index())? {
            Some(own) if own.parallelism == parallelism => return Ok(Some(Self(Direction::Restoring(own)))),
            Some(own) => Some(own),
            None => load(0)?,
        };
        let Some(Snapshot { parallelism: old, .. }) = found else { return Ok(None) };
        let missing = |index| format!("checkpoint {checkpoint} has no state of {}[{index}]", task.component());
        let snapshots = (0..old.min(MOST_TASKS)).map(|index| Ok(load(index)?.ok_or_else(|| missing(index))?));
        let snapshots = snapshots.collect::<TaskResult<_>>()?;
        Ok(Some(Self(Direction::Rescaling { snapshots, index: task.index(), parallelism })))
    }

    /// After a restore. The next checkpoint would drop for good whatever the component has not asked for.
    pub(super) fn check_all_restored(&self) -> TaskResult {
        let snapshots = match &self.0 {
            Direction::Saving(_) => &[],
            Direction::Restoring(snapshot) => std::slice::from_ref(snapshot),
            Direction::Rescaling { snapshots, .. } => &snapshots[..],
        };
        match snapshots.iter().flat_map(|snapshot| snapshot.entries.keys()).next() {
            Some(name) => {
                Err(format!("the checkpoint has `{name}`, which the component's `state` does not name").into())
            }
            None => Ok(()),
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("is_saving", &matches!(self.0, Direction::Saving(_))).finish_non_exhaustive()
    }
}
