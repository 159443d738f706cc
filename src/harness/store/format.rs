//! The names and bytes of a directory store's files. `docs/internals/store.md` describes them.

use super::{Damage, StoreError};
use bytes::Buf;
use std::path::Path;

const MAGIC: &[u8; 8] = b"\xfftwstate";
const VERSION: u32 = 1;
/// Where the bytes that the checksum covers begin.
const CHECKED_FROM: usize = 16;
const HEADER_LEN: usize = 40;
const LABEL_LEN: usize = 40;

pub const COMMIT_FILE: &str = "commit";
pub const STATE_SUFFIX: &str = ".state";

pub fn folder_name(checkpoint: u64) -> String {
    format!("checkpoint-{checkpoint:020}")
}

/// Also says whether the folder has its final name. A draft's, and one that is being committed or deleted, has a suffix.
pub fn checkpoint_of(folder: &str) -> Option<(u64, bool)> {
    let (name, suffix) = folder.split_once('.').map_or((folder, None), |it| (it.0, it.1.rsplit('.').next()));
    let checkpoint = name.strip_prefix("checkpoint-")?.parse().ok().filter(|&id| folder_name(id) == name)?;
    matches!(suffix, None | Some("draft" | "sealed" | "trash")).then_some((checkpoint, suffix.is_none()))
}

/// The hash tells tasks apart on any file system, whatever its rules for case and length. The label is for people.
pub fn state_file_name(task: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let label: String = task.chars().take(LABEL_LEN).map(plain).collect();
    format!("{label}-{:016x}{STATE_SUFFIX}", task_hash(task))
}

/// 64-bit FNV-1a.
fn task_hash(task: &str) -> u64 {
    task.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// All that precedes `body` in its file.
pub fn header(checkpoint: u64, task: &str, body: &[u8]) -> Vec<u8> {
    let numbers = [checkpoint, task.len() as u64, body.len() as u64].map(u64::to_le_bytes);
    let checked = [numbers.as_flattened(), task.as_bytes()].concat();
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&checked);
    checksum.update(body);
    [MAGIC.as_slice(), &VERSION.to_le_bytes(), &checksum.finalize().to_le_bytes(), &checked].concat()
}

/// A file that has passed its checks.
pub struct Contents {
    pub task: String,
    pub checksum: u32,
    pub body: Vec<u8>,
}

impl Contents {
    /// Checks `bytes`, which were found at `path` in the folder of `checkpoint`.
    pub fn parse(mut bytes: Vec<u8>, path: &Path, checkpoint: u64) -> Result<Self, StoreError> {
        let refuse = |damage| StoreError::damaged(path, damage);
        if !bytes.starts_with(MAGIC) {
            return Err(refuse(if MAGIC.starts_with(&bytes) { Damage::CutShort } else { Damage::Corrupt }));
        }
        // The version comes first, since a later one may change all that follows it.
        let mut rest = &bytes[MAGIC.len()..];
        match rest.first_chunk().map(|version| u32::from_le_bytes(*version)) {
            Some(version) if version > VERSION => return Err(StoreError::NewerVersion { path: path.into(), version }),
            _ if bytes.len() < HEADER_LEN => return Err(refuse(Damage::CutShort)),
            _ => {}
        }
        let (version, checksum) = (rest.get_u32_le(), rest.get_u32_le());
        let (written_for, task_len, body_len) = (rest.get_u64_le(), rest.get_u64_le(), rest.get_u64_le());
        let stated_len = task_len.saturating_add(body_len);
        if stated_len > rest.len() as u64 {
            return Err(refuse(Damage::CutShort));
        }
        if version != VERSION || stated_len < rest.len() as u64 || crc32fast::hash(&bytes[CHECKED_FROM..]) != checksum {
            return Err(refuse(Damage::Corrupt));
        }
        if written_for != checkpoint {
            return Err(refuse(Damage::Misplaced));
        }
        let task = str::from_utf8(&rest[..task_len as usize]).map_err(|_| refuse(Damage::Corrupt))?.to_owned();
        bytes.drain(..HEADER_LEN + task.len());
        Ok(Self { task, checksum, body: bytes })
    }
}

/// The body of a commit file: which states the checkpoint has.
pub struct Manifest(Vec<u8>);

impl Manifest {
    const TAG: &[u8; 6] = b"commit";
    const ENTRY_LEN: usize = 12;

    pub fn new() -> Self {
        Self(Self::TAG.into())
    }

    pub fn parse(file: Contents) -> Option<Self> {
        let entries = file.body.strip_prefix(Self::TAG)?;
        (file.task.is_empty() && entries.len() % Self::ENTRY_LEN == 0).then_some(Self(file.body))
    }

    pub fn add(&mut self, state: &Contents) {
        self.0.extend(task_hash(&state.task).to_le_bytes());
        self.0.extend(state.checksum.to_le_bytes());
    }

    pub fn checksum_of(&self, task: &str) -> Option<u32> {
        let hash = task_hash(task).to_le_bytes();
        let mut entries = self.0[Self::TAG.len()..].chunks_exact(Self::ENTRY_LEN);
        entries.find_map(|entry| entry.strip_prefix(&hash)).map(|mut checksum| checksum.get_u32_le())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}
