//! What the harness saves in a checkpoint: a snapshot for each task, and the topology's layout.
//!
//! Each has the *stamp* of the attempt that saved it, a random number, since two runs on one store use the same ids.
//! `docs/internals/store.md` has their bytes.

use super::{Store, StoreError};
use crate::harness::model::codec::{Codec, encode_delimited, take_delimited};
use crate::harness::model::error::{MOST_TASKS, TaskResult};
use crate::harness::model::plan::Plan;
use bytes::Buf;
use std::collections::BTreeMap;

/// Version 2, and a tag that tells these states from any others. The stamp follows.
const HEAD: &[u8] = b"\x02\0\0\0\xfftwstamp";
/// No task has this name.
pub const LAYOUT_NAME: &str = "__topology";
const SHORT: &str = "it is cut short";

/// One task's state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub stamp: u64,
    pub progress: u64,
    pub entries: BTreeMap<String, Entry>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub is_keyed: bool,
    pub encoding: Vec<u8>,
}

impl Snapshot {
    /// The empty entry of a bolt that has had `end_of_input`, and no tuple since.
    pub const ENDED: &str = "__ended";

    pub fn save(&self, store: &dyn Store, checkpoint: u64, component: &str, index: usize) -> TaskResult {
        Ok(store.save(checkpoint, &format!("{component}[{index}]"), &self.encode()?)?)
    }

    fn encode(&self) -> TaskResult<Vec<u8>> {
        let mut out = [HEAD, &self.stamp.to_le_bytes(), &self.progress.to_le_bytes()].concat();
        for (name, entry) in &self.entries {
            encode_delimited(name, &mut out)?;
            out.push(entry.is_keyed.into());
            encode_delimited(&entry.encoding, &mut out)?;
        }
        Ok(out)
    }

    fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
        let (stamp, progress) = (take_stamp(&mut bytes)?, bytes.try_get_u64_le().map_err(|_| SHORT)?);
        let mut snapshot = Self { stamp, progress, entries: BTreeMap::new() };
        while !bytes.is_empty() {
            let name = take_text(&mut bytes)?;
            let is_keyed = bool::decode(bytes.split_off(..1).ok_or(SHORT)?)?;
            let encoding = take_delimited(&mut bytes).ok_or(SHORT)?.to_vec();
            snapshot.entries.insert(name, Entry { is_keyed, encoding });
        }
        Ok(snapshot)
    }
}

/// Says which snapshots belong to a checkpoint. It can have others, from a run that died while it saved under that id.
#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    stamp: u64,
    topology: String,
    /// Of each component.
    pub parallelism: BTreeMap<String, usize>,
}

impl Layout {
    pub fn of(plan: &Plan, stamp: u64) -> Self {
        let parallelism = plan.components.iter().map(|it| (it.name.to_string(), it.parallelism)).collect();
        Self { stamp, topology: plan.name.clone(), parallelism }
    }

    /// Completes a checkpoint that every task has saved, and deletes those before it.
    pub fn commit(&self, store: &dyn Store, checkpoint: u64) -> TaskResult {
        store.save(checkpoint, LAYOUT_NAME, &self.encode()?)?;
        store.commit(checkpoint)?;
        let latest = store.latest()?;
        if latest > Some(checkpoint) || latest == Some(checkpoint) && Self::load(store, checkpoint)? != *self {
            return Err(StoreError::AnotherRun(checkpoint).into());
        }
        if let Err(error) = store.prune(checkpoint) {
            tracing::warn!("the checkpoints before {checkpoint} stay until the next one: {error}");
        }
        Ok(())
    }

    pub fn snapshot(&self, store: &dyn Store, checkpoint: u64, component: &str, index: usize) -> TaskResult<Snapshot> {
        let snapshot = load(store, checkpoint, &format!("{component}[{index}]"), Snapshot::decode)?;
        if snapshot.stamp == self.stamp { Ok(snapshot) } else { Err(StoreError::AnotherRun(checkpoint).into()) }
    }

    pub fn load(store: &dyn Store, checkpoint: u64) -> TaskResult<Self> {
        load(store, checkpoint, LAYOUT_NAME, Self::decode)
    }

    /// Refuses a checkpoint with state that no task would restore, since the next one would drop that for good.
    pub fn check_can_restore(&self, store: &dyn Store, checkpoint: u64) -> TaskResult {
        let stored = Self::load(store, checkpoint)?;
        if stored.topology != self.topology {
            return Err(format!("checkpoint {checkpoint} is of topology {:?}", stored.topology).into());
        }
        for (name, &count) in stored.parallelism.iter().filter(|(name, _)| !self.parallelism.contains_key(*name)) {
            for index in 0..count {
                if stored.snapshot(store, checkpoint, name, index)?.entries.keys().any(|it| it != Snapshot::ENDED) {
                    return Err(format!("checkpoint {checkpoint} has state of {name:?}, which is no component").into());
                }
            }
        }
        Ok(())
    }

    fn encode(&self) -> TaskResult<Vec<u8>> {
        let mut out = [HEAD, &self.stamp.to_le_bytes()].concat();
        encode_delimited(&self.topology, &mut out)?;
        for (name, &count) in &self.parallelism {
            encode_delimited(name, &mut out)?;
            out.extend((count as u32).to_le_bytes());
        }
        Ok(out)
    }

    fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
        let (stamp, topology) = (take_stamp(&mut bytes)?, take_text(&mut bytes)?);
        let mut layout = Self { stamp, topology, parallelism: BTreeMap::new() };
        while !bytes.is_empty() {
            let (name, count) = (take_text(&mut bytes)?, bytes.try_get_u32_le().map_err(|_| SHORT)? as usize);
            if !(1..=MOST_TASKS).contains(&count) {
                return Err(format!("it gives {name:?} {count} tasks").into());
            }
            layout.parallelism.insert(name, count);
        }
        Ok(layout)
    }
}

fn load<T>(store: &dyn Store, checkpoint: u64, name: &str, decode: fn(&[u8]) -> TaskResult<T>) -> TaskResult<T> {
    let bytes = store.load(checkpoint, name)?.ok_or_else(|| format!("checkpoint {checkpoint} has no {name:?}"))?;
    Ok(decode(&bytes).map_err(|cause| format!("cannot read {name:?} of checkpoint {checkpoint}: {cause}"))?)
}

/// `None` for a state that the harness has not saved, or that is of version 1.
pub fn stamp_of(state: &[u8]) -> Option<u64> {
    state.strip_prefix(HEAD)?.try_get_u64_le().ok()
}

/// Whether every snapshot that the layout lists has its stamp. `stamps` are by the states' names.
pub fn are_of_one_attempt(layout: Option<&[u8]>, stamps: &BTreeMap<String, u64>) -> bool {
    let has_stamp = |layout: &Layout, name: &str, index| stamps.get(&format!("{name}[{index}]")) == Some(&layout.stamp);
    let is_whole =
        |it: Layout| it.parallelism.iter().all(|(name, &count)| (0..count).all(|at| has_stamp(&it, name, at)));
    stamps.is_empty() || layout.and_then(|bytes| Layout::decode(bytes).ok()).is_some_and(is_whole)
}

/// In version 1 every stamp is 0.
fn take_stamp(bytes: &mut &[u8]) -> TaskResult<u64> {
    let stamp = stamp_of(bytes);
    match bytes.try_get_u32_le().map_err(|_| SHORT)? {
        1 => Ok(0),
        2 => Ok(stamp.inspect(|_| bytes.advance(16)).ok_or("it has no stamp")?),
        other => Err(format!("it has format version {other}, and this release reads only 1 and 2").into()),
    }
}

fn take_text(bytes: &mut &[u8]) -> TaskResult<String> {
    String::decode(take_delimited(bytes).ok_or(SHORT)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored checkpoints have these bytes, so they must never change.
    const SNAPSHOT: &[u8] =
        b"\x02\0\0\0\xfftwstamp\x05\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0a\x01\x02\0\0\0xy\x01\0\0\0b\0\0\0\0\0";
    const LAYOUT: &[u8] = b"\x02\0\0\0\xfftwstamp\x05\0\0\0\0\0\0\0\x03\0\0\0job\x01\0\0\0a\x03\0\0\0";

    #[test]
    fn the_formats_are_those_of_the_pinned_samples() {
        let entry = |name: &str, is_keyed, bytes: &[u8]| (name.into(), Entry { is_keyed, encoding: bytes.into() });
        let entries = [entry("a", true, b"xy"), entry("b", false, b"")].into();
        let snapshot = Snapshot { stamp: 5, progress: 9, entries };
        assert_eq!((&*snapshot.encode().unwrap(), &Snapshot::decode(SNAPSHOT).unwrap()), (SNAPSHOT, &snapshot));
        let layout = Layout { stamp: 5, topology: "job".into(), parallelism: [("a".into(), 3)].into() };
        assert_eq!((&*layout.encode().unwrap(), &Layout::decode(LAYOUT).unwrap()), (LAYOUT, &layout));
        let version_1 = |sample: &[u8]| [b"\x01\0\0\0", &sample[20..]].concat();
        assert_eq!(Snapshot::decode(&version_1(SNAPSHOT)).unwrap(), Snapshot { stamp: 0, ..snapshot });
        assert_eq!(Layout::decode(&version_1(LAYOUT)).unwrap(), Layout { stamp: 0, ..layout });
    }

    #[test]
    fn a_later_version_or_a_cut_entry_is_refused() {
        let later = Snapshot::decode(&[&[3], &SNAPSHOT[1..]].concat()).unwrap_err();
        assert_eq!(later.to_string(), "it has format version 3, and this release reads only 1 and 2");
        let whole = (0..SNAPSHOT.len()).filter(|&len| Snapshot::decode(&SNAPSHOT[..len]).is_ok());
        assert_eq!(Vec::from_iter(whole), [28, 40]);
    }

    #[test]
    fn any_changed_byte_is_refused_or_is_read_as_it_stands() {
        let changes = |sample: &'static [u8]| {
            let places = (0..sample.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte)));
            places.map(move |(at, byte)| [&sample[..at], &[byte], &sample[at + 1..]].concat())
        };
        for bytes in changes(SNAPSHOT) {
            assert!(Snapshot::decode(&bytes).ok().is_none_or(|it| it.encode().unwrap().len() <= bytes.len()));
        }
        for bytes in changes(LAYOUT) {
            assert!(Layout::decode(&bytes).ok().is_none_or(|it| it.encode().unwrap() == bytes));
        }
    }
}
