//! What one task stores for one checkpoint.
//!
//! | Bytes | Content |
//! |---|---|
//! | 4 | The version, 1 |
//! | 8 | The component's parallelism |
//! | delimited | The topology's name |
//! | for each entry | Its delimited name, a byte that is 1 if it is keyed and else 0, and its delimited encoding |
//!
//! Numbers are little-endian, and what is delimited follows its length in 4 bytes.

use crate::harness::model::codec::{Codec, encode_delimited, take_delimited};
use crate::harness::model::error::TaskResult;
use bytes::Buf;
use std::collections::BTreeMap;

const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub topology: String,
    pub parallelism: usize,
    pub entries: BTreeMap<String, Entry>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub is_keyed: bool,
    pub encoding: Vec<u8>,
}

impl Snapshot {
    pub fn encode(&self) -> TaskResult<Vec<u8>> {
        let mut out = VERSION.to_le_bytes().to_vec();
        self.parallelism.encode(&mut out)?;
        encode_delimited(&self.topology, &mut out)?;
        for (name, entry) in &self.entries {
            encode_delimited(name, &mut out)?;
            out.push(entry.is_keyed.into());
            encode_delimited(&entry.encoding, &mut out)?;
        }
        Ok(out)
    }

    pub fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
        const SHORT: &str = "it is cut short";
        let version = bytes.try_get_u32_le().map_err(|_| SHORT)?;
        if version != VERSION {
            return Err(format!("it has format version {version}, and this release reads only {VERSION}").into());
        }
        let parallelism = bytes.try_get_u64_le().map_err(|_| SHORT)?.try_into()?;
        let topology = String::decode(take_delimited(&mut bytes).ok_or(SHORT)?)?;
        let mut entries = BTreeMap::new();
        while !bytes.is_empty() {
            let name = String::decode(take_delimited(&mut bytes).ok_or(SHORT)?)?;
            let is_keyed = bool::decode(bytes.split_off(..1).ok_or(SHORT)?)?;
            entries.insert(name, Entry { is_keyed, encoding: take_delimited(&mut bytes).ok_or(SHORT)?.to_vec() });
        }
        Ok(Self { topology, parallelism, entries })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored checkpoints have these bytes, so they must never change.
    const SAMPLE: &[u8] = b"\x01\0\0\0\x03\0\0\0\0\0\0\0\x03\0\0\0job\x01\0\0\0a\x01\x02\0\0\0xy\x01\0\0\0b\0\0\0\0\0";

    #[test]
    fn the_format_is_that_of_the_pinned_sample() {
        let entry = |name: &str, is_keyed, bytes: &[u8]| (name.into(), Entry { is_keyed, encoding: bytes.into() });
        let entries = [entry("a", true, b"xy"), entry("b", false, b"")].into();
        let snapshot = Snapshot { topology: "job".into(), parallelism: 3, entries };
        assert_eq!(snapshot.encode().unwrap(), SAMPLE);
        assert_eq!(Snapshot::decode(SAMPLE).unwrap(), snapshot);
    }

    #[test]
    fn a_later_version_or_a_cut_entry_is_refused() {
        let later = Snapshot::decode(&[&[2], &SAMPLE[1..]].concat()).unwrap_err();
        assert_eq!(later.to_string(), "it has format version 2, and this release reads only 1");
        let whole = (0..SAMPLE.len()).filter(|&len| Snapshot::decode(&SAMPLE[..len]).is_ok());
        assert_eq!(Vec::from_iter(whole), [19, 31]);
    }
}
