//! How a component names what a checkpoint keeps of it.

use super::TaskContext;
use crate::harness::model::codec::Codec;
use crate::harness::model::error::TaskResult;
use crate::harness::model::hash::{spread, stable_hash};
use crate::harness::store::{Entry, Layout, Snapshot, Store};
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// If keys hash differently, each stays with its task half of the time at most. So many never all do.
const ENOUGH_KEYS: usize = 64;

/// Reads the snapshot of the component's task with this index.
type Loader = Box<dyn Fn(usize) -> TaskResult<Snapshot> + Send + Sync>;

/// Saves a component's fields in a checkpoint, or restores them from one.
///
/// A component names its fields in [`Bolt::checkpoint_state`](super::Bolt::checkpoint_state) or
/// [`Spout::checkpoint_state`](super::Spout::checkpoint_state), and the same code serves both directions. Between
/// checkpoints they are plain fields.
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
///     fn checkpoint_state(&mut self, state: &mut State) -> TaskResult {
///         state.keyed("counts", &mut self.0)
///     }
/// }
/// ```
pub struct State {
    direction: Direction,
    /// The task's own snapshot, or when rescaling those of all the component's earlier tasks.
    snapshots: Vec<Snapshot>,
    loader: Loader,
    /// What the component has that could not follow its keys to another task.
    unmovable: Option<&'static str>,
    index: usize,
    parallelism: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Saving,
    Restoring,
    Rescaling,
}

impl State {
    /// Saves or restores `value`, which belongs to this very task. If the checkpoint has nothing of this name, a
    /// restore leaves it as it is. If the component's parallelism has changed, a restore fails.
    pub fn keep<T: Codec>(&mut self, name: &str, value: &mut T) -> TaskResult {
        if self.direction == Direction::Saving {
            return self.put(name, false, value);
        }
        for entry in self.take(name) {
            self.check_parallelism(&format!("`{name}` is"))?;
            *value = decode(name, &entry)?;
        }
        Ok(())
    }

    /// Like [`keep`](Self::keep), for a map whose keys are those of the bolt's
    /// [`fields`](crate::harness::Grouping::fields) grouping. If the parallelism or the keys' hashes have changed, a
    /// restore gives each task the keys that now go to it. It fails if the map has a key that belongs to another task.
    pub fn keyed<K, V, S>(&mut self, name: &str, map: &mut HashMap<K, V, S>) -> TaskResult
    where
        K: Codec + Eq + Hash,
        V: Codec,
        S: BuildHasher + Default + Clone + Send + 'static,
    {
        let (index, parallelism) = (self.index, self.parallelism);
        let is_own = |key: &K| spread(stable_hash(key), parallelism) == index;
        if self.direction == Direction::Saving {
            self.put(name, true, map)?;
        } else if self.direction == Direction::Rescaling || self.have_keys_moved::<K, V, S>(name)? {
            if let Some(subject) = self.unmovable {
                return Err(format!("the keys of `{name}` hash differently now, and {subject} not keyed").into());
            }
            let (own, mut restored) = (self.take(name), None::<HashMap<K, V, S>>);
            let others = (0..parallelism).filter(|&other| self.direction == Direction::Restoring && other != index);
            let others = others.filter_map(|it| (self.loader)(it).map(|mut it| it.entries.remove(name)).transpose());
            for entry in own.into_iter().map(Ok).chain(others) {
                let entry = entry?;
                if !entry.is_keyed {
                    self.check_parallelism(&format!("`{name}` is"))?;
                }
                let part = decode::<HashMap<K, V, S>>(name, &entry)?;
                restored.get_or_insert_default().extend(part.into_iter().filter(|it| is_own(&it.0)));
            }
            restored.into_iter().for_each(|restored| *map = restored);
        } else {
            self.keep(name, map)?;
        }
        // Otherwise a change of parallelism would part a key from its tuples, or overwrite one task's share of it.
        if !map.keys().all(is_own) {
            return Err(format!("`{name}` has a key that a fields grouping sends to another task").into());
        }
        Ok(())
    }

    /// Every task asks the same snapshots, so all agree, and yet none has to read the whole component's state.
    fn have_keys_moved<K, V, S>(&self, name: &str) -> TaskResult<bool>
    where
        K: Hash,
        HashMap<K, V, S>: Codec,
    {
        let mut seen = 0;
        for index in (0..self.parallelism).filter(|_| self.parallelism > 1) {
            let Some(entry) = (self.loader)(index)?.entries.remove(name).filter(|it| it.is_keyed) else { continue };
            let map: HashMap<K, V, S> = decode(name, &entry)?;
            let have_moved = map.keys().any(|key| spread(stable_hash(key), self.parallelism) != index);
            seen += map.len();
            if have_moved || seen >= ENOUGH_KEYS {
                return Ok(have_moved);
            }
        }
        Ok(false)
    }

    /// Lets go of what a checkpoint has under `name`. A restore fails if it finds an entry that is not named at all.
    pub fn discard(&mut self, name: &str) {
        if self.direction != Direction::Saving {
            self.take(name);
        }
    }

    fn put(&mut self, name: &str, is_keyed: bool, value: &impl Codec) -> TaskResult {
        let mut encoding = Vec::new();
        value.encode(&mut encoding).map_err(|cause| format!("cannot encode `{name}`: {cause}"))?;
        match self.snapshots[0].entries.insert(name.into(), Entry { is_keyed, encoding }) {
            Some(_) => Err(format!("its state has two entries named `{name}`").into()),
            None => Ok(()),
        }
    }

    fn take(&mut self, name: &str) -> Vec<Entry> {
        self.snapshots.iter_mut().filter_map(|snapshot| snapshot.entries.remove(name)).collect()
    }

    /// Saves whether a bolt has had the end of its input. Returns that, or what the checkpoint has.
    pub(super) fn keep_end_of_input(&mut self, has_ended: bool) -> TaskResult<bool> {
        if self.direction != Direction::Saving {
            return Ok(self.take(Snapshot::ENDED).len() == self.snapshots.len());
        }
        if has_ended {
            self.put(Snapshot::ENDED, false, &())?;
        }
        Ok(has_ended)
    }

    pub(super) fn refuse_rescaling(&mut self, subject: &'static str) -> TaskResult {
        self.unmovable = Some(subject);
        self.check_parallelism(subject)
    }

    fn check_parallelism(&self, subject: &str) -> TaskResult {
        if self.direction == Direction::Rescaling {
            return Err(format!("{subject} not keyed, so the parallelism has to stay {}", self.snapshots.len()).into());
        }
        Ok(())
    }

    fn new(direction: Direction, snapshots: Vec<Snapshot>, loader: Loader, task: &TaskContext) -> Self {
        let (index, parallelism) = (task.task().index(), task.parallelism());
        Self { direction, snapshots, loader, unmovable: None, index, parallelism }
    }

    pub(super) fn saving(task: &TaskContext, stamp: u64, progress: u64) -> Self {
        let snapshot = Snapshot { stamp, progress, ..Snapshot::default() };
        Self::new(Direction::Saving, vec![snapshot], Box::new(|_| Ok(Snapshot::default())), task)
    }

    pub(super) fn save(&self, store: &dyn Store, checkpoint: u64, task: &TaskContext) -> TaskResult {
        self.snapshots[0].save(store, checkpoint, task.task().component(), self.index)
    }

    /// `None` for a component that the checkpoint does not have.
    pub(super) fn load(store: Arc<dyn Store>, checkpoint: u64, task: &TaskContext) -> TaskResult<Option<Self>> {
        let (component, own) = (task.task().component().to_owned(), task.task().index());
        let layout = Layout::load(&*store, checkpoint)?;
        let (direction, indexes) = match layout.parallelism.get(&component) {
            Some(&earlier) if earlier == task.parallelism() => (Direction::Restoring, own..own + 1),
            Some(&earlier) => (Direction::Rescaling, 0..earlier),
            None => return Ok(None),
        };
        let loader = move |index| layout.snapshot(&*store, checkpoint, &component, index);
        Ok(Some(Self::new(direction, indexes.map(&loader).collect::<TaskResult<_>>()?, Box::new(loader), task)))
    }

    /// Returns the task's progress in event time.
    pub(super) fn finish_restoring(self) -> TaskResult<u64> {
        // The next checkpoint would drop for good whatever the component has not asked for.
        if let Some(name) = self.snapshots.iter().flat_map(|snapshot| snapshot.entries.keys()).next() {
            return Err(format!("it has `{name}`, which the component's `checkpoint_state` does not name").into());
        }
        Ok(self.snapshots.iter().map(|snapshot| snapshot.progress).min().unwrap_or(0))
    }
}

fn decode<T: Codec>(name: &str, entry: &Entry) -> TaskResult<T> {
    Ok(T::decode(&entry.encoding).map_err(|cause| format!("cannot decode `{name}`: {cause}"))?)
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("direction", &self.direction).finish_non_exhaustive()
    }
}
