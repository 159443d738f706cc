//! What the harness saves in a checkpoint: a snapshot for each task, and the topology's layout.
//!
//! `docs/harness-state.md` has their bytes.

use super::Store;
use crate::harness::model::codec::{Codec, encode_delimited, take_delimited};
use crate::harness::model::error::{MOST_TASKS, TaskResult};
use crate::harness::model::plan::Plan;
use bytes::Buf;
use std::collections::BTreeMap;

const VERSION: u32 = 1;
/// No task has this name.
const LAYOUT_NAME: &str = "__topology";
const SHORT: &str = "it is cut short";

/// One task's state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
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

    pub fn load(store: &dyn Store, checkpoint: u64, component: &str, index: usize) -> TaskResult<Self> {
        load(store, checkpoint, &format!("{component}[{index}]"), Self::decode)
    }

    fn encode(&self) -> TaskResult<Vec<u8>> {
        let mut out = [&VERSION.to_le_bytes()[..], &self.progress.to_le_bytes()].concat();
        for (name, entry) in &self.entries {
            encode_delimited(name, &mut out)?;
            out.push(entry.is_keyed.into());
            encode_delimited(&entry.encoding, &mut out)?;
        }
        Ok(out)
    }

    fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
        take_version(&mut bytes)?;
        let mut snapshot = Self { progress: bytes.try_get_u64_le().map_err(|_| SHORT)?, entries: BTreeMap::new() };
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
    topology: String,
    /// Of each component.
    pub parallelism: BTreeMap<String, usize>,
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        let parallelism = plan.components.iter().map(|it| (it.name.to_string(), it.parallelism)).collect();
        Self { topology: plan.name.clone(), parallelism }
    }

    pub fn save(&self, store: &dyn Store, checkpoint: u64) -> TaskResult {
        Ok(store.save(checkpoint, LAYOUT_NAME, &self.encode()?)?)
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
                if Snapshot::load(store, checkpoint, name, index)?.entries.keys().any(|it| it != Snapshot::ENDED) {
                    return Err(format!("checkpoint {checkpoint} has state of {name:?}, which is no component").into());
                }
            }
        }
        Ok(())
    }

    fn encode(&self) -> TaskResult<Vec<u8>> {
        let mut out = VERSION.to_le_bytes().to_vec();
        encode_delimited(&self.topology, &mut out)?;
        for (name, &count) in &self.parallelism {
            encode_delimited(name, &mut out)?;
            out.extend((count as u32).to_le_bytes());
        }
        Ok(out)
    }

    fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
        take_version(&mut bytes)?;
        let mut layout = Self { topology: take_text(&mut bytes)?, parallelism: BTreeMap::new() };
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

fn take_version(bytes: &mut &[u8]) -> TaskResult {
    match bytes.try_get_u32_le().map_err(|_| SHORT)? {
        VERSION => Ok(()),
        other => Err(format!("it has format version {other}, and this release reads only {VERSION}").into()),
    }
}

fn take_text(bytes: &mut &[u8]) -> TaskResult<String> {
    String::decode(take_delimited(bytes).ok_or(SHORT)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored checkpoints have these bytes, so they must never change.
    const SNAPSHOT: &[u8] = b"\x01\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0a\x01\x02\0\0\0xy\x01\0\0\0b\0\0\0\0\0";
    const LAYOUT: &[u8] = b"\x01\0\0\0\x03\0\0\0job\x01\0\0\0a\x03\0\0\0";

    #[test]
    fn the_formats_are_those_of_the_pinned_samples() {
        let entry = |name: &str, is_keyed, bytes: &[u8]| (name.into(), Entry { is_keyed, encoding: bytes.into() });
        let snapshot = Snapshot { progress: 9, entries: [entry("a", true, b"xy"), entry("b", false, b"")].into() };
        assert_eq!((&*snapshot.encode().unwrap(), &Snapshot::decode(SNAPSHOT).unwrap()), (SNAPSHOT, &snapshot));
        let layout = Layout { topology: "job".into(), parallelism: [("a".into(), 3)].into() };
        assert_eq!((&*layout.encode().unwrap(), &Layout::decode(LAYOUT).unwrap()), (LAYOUT, &layout));
    }

    #[test]
    fn a_later_version_or_a_cut_entry_is_refused() {
        let later = Snapshot::decode(&[&[2], &SNAPSHOT[1..]].concat()).unwrap_err();
        assert_eq!(later.to_string(), "it has format version 2, and this release reads only 1");
        let whole = (0..SNAPSHOT.len()).filter(|&len| Snapshot::decode(&SNAPSHOT[..len]).is_ok());
        assert_eq!(Vec::from_iter(whole), [12, 24]);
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
