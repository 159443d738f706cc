//! A store in a folder.

use super::format::{self, COMMIT_FILE, Contents, Manifest, STATE_SUFFIX};
use super::{Damage, Store, StoreError, disk};
use std::fs;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};

/// A [`Store`] in a folder, which any number of threads and processes may share.
///
/// Give each topology a folder of its own. Workers on several hosts need a file system that they all mount, on which a
/// rename is atomic and is seen by every host at once.
///
/// Every file is written under another name, synced and then renamed. A file that is damaged, cut short, missing or in
/// the wrong place is refused with an error that names it. The store never goes back to an older checkpoint by itself:
/// to do that, remove the damaged checkpoint's folder.
///
/// ```
/// use taskwire::harness::{DirectoryStore, Store};
///
/// # let scratch = tempfile::tempdir()?;
/// # let folder = scratch.path();
/// let store = DirectoryStore::open(folder)?;
/// store.save(1, "count[0]", b"apples 3")?;
/// store.save(1, "count[1]", b"pears 5")?;
/// store.commit(1)?;
/// store.save(2, "count[0]", b"apples 4")?;
///
/// // After a crash, checkpoint 2 is incomplete and does not count.
/// let store = DirectoryStore::open(folder)?;
/// assert_eq!(store.latest()?, Some(1));
/// assert_eq!(store.load(1, "count[0]")?.as_deref(), Some(&b"apples 3"[..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// `docs/harness-state.md` describes the files.
#[derive(Clone, Debug)]
pub struct DirectoryStore {
    root: PathBuf,
}

impl DirectoryStore {
    /// Opens the store in `folder`, which is made, with its parents, if it does not exist.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, StoreError> {
        // The store must not move with the process's working directory.
        let root = path::absolute(&folder).map_err(StoreError::io(folder.as_ref()))?;
        let missing: Vec<_> = root.ancestors().take_while(|folder| !folder.is_dir()).collect();
        for folder in missing.into_iter().rev() {
            disk::make_folder(folder).map_err(StoreError::io(folder))?;
        }
        Ok(Self { root })
    }

    fn folder(&self, checkpoint: u64) -> PathBuf {
        self.root.join(format::folder_name(checkpoint))
    }

    /// The ids that have a folder, lowest first.
    fn checkpoints(&self) -> Result<Vec<u64>, StoreError> {
        let names = disk::list(&self.root).map_err(StoreError::io(&self.root))?;
        Ok(names.iter().filter_map(|name| format::checkpoint_of(name)).collect())
    }

    fn is_committed(&self, checkpoint: u64) -> Result<bool, StoreError> {
        let path = self.folder(checkpoint).join(COMMIT_FILE);
        path.try_exists().map_err(StoreError::io(&path))
    }

    fn make_folder(&self, checkpoint: u64) -> Result<PathBuf, StoreError> {
        let folder = self.folder(checkpoint);
        disk::make_folder(&folder).map_err(StoreError::io(&folder))?;
        Ok(folder)
    }

    /// `None` if the checkpoint is not committed.
    fn manifest(&self, checkpoint: u64) -> Result<Option<Manifest>, StoreError> {
        let path = self.folder(checkpoint).join(COMMIT_FILE);
        let parse = |file| Manifest::parse(file).ok_or_else(|| StoreError::damaged(&path, Damage::Misplaced));
        read(&path, checkpoint)?.map(parse).transpose()
    }
}

impl Store for DirectoryStore {
    fn save(&self, checkpoint: u64, task: &str, state: &[u8]) -> Result<(), StoreError> {
        if self.is_committed(checkpoint)? {
            return Err(StoreError::AlreadyCommitted(checkpoint));
        }
        let header = format::header(checkpoint, task, state);
        write(&self.make_folder(checkpoint)?, &format::state_file_name(task), [&header, state])
    }

    /// Reads every state back first, so that a damaged checkpoint never takes the place of a sound one.
    fn commit(&self, checkpoint: u64) -> Result<(), StoreError> {
        let folder = self.make_folder(checkpoint)?;
        // An earlier commit is written again as it is, since its process may have died before it had synced the folder.
        let manifest = self.manifest(checkpoint)?.map_or_else(|| check_states(&folder, checkpoint), Ok)?;
        write(&folder, COMMIT_FILE, [&format::header(checkpoint, "", manifest.as_bytes()), manifest.as_bytes()])
    }

    fn latest(&self) -> Result<Option<u64>, StoreError> {
        // Another process may commit and prune meanwhile. A commit is pruned only after a higher one is made, so going
        // upward meets that one, unless its folder is newer than the list.
        let mut listed = self.checkpoints()?;
        loop {
            let mut latest = None;
            for &checkpoint in &listed {
                if self.is_committed(checkpoint)? {
                    latest = Some(checkpoint);
                }
            }
            let now = self.checkpoints()?;
            match latest {
                Some(checkpoint) if self.manifest(checkpoint)?.is_some() => return Ok(latest),
                None if now == listed => return Ok(None),
                _ => listed = now,
            }
        }
    }

    fn load(&self, checkpoint: u64, task: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let manifest = self.manifest(checkpoint)?.ok_or(StoreError::NotCommitted(checkpoint))?;
        let Some(checksum) = manifest.checksum_of(task) else { return Ok(None) };
        let path = self.folder(checkpoint).join(format::state_file_name(task));
        let damage = match read(&path, checkpoint)? {
            Some(state) if state.task != task => Damage::Misplaced,
            Some(state) if state.checksum != checksum => Damage::Replaced,
            Some(state) => return Ok(Some(state.body)),
            None if self.is_committed(checkpoint)? => Damage::Missing,
            None => return Err(StoreError::NotCommitted(checkpoint)),
        };
        Err(StoreError::damaged(&path, damage))
    }

    fn prune(&self, before: u64) -> Result<(), StoreError> {
        let before = before.min(self.latest()?.unwrap_or(0));
        for checkpoint in self.checkpoints()?.into_iter().filter(|&checkpoint| checkpoint < before) {
            let folder = self.folder(checkpoint);
            // The commit goes first, so that a half-deleted checkpoint does not look complete.
            let removed = disk::if_present(fs::remove_file(folder.join(COMMIT_FILE)))
                .and_then(|_| disk::if_present(fs::remove_dir_all(&folder)));
            match removed {
                // A slow task is still saving there. The next call deletes what it leaves.
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                removed => drop(removed.map_err(StoreError::io(&folder))?),
            }
        }
        Ok(())
    }
}

fn check_states(folder: &Path, checkpoint: u64) -> Result<Manifest, StoreError> {
    let mut manifest = Manifest::new();
    let names = disk::list(folder).map_err(StoreError::io(folder))?;
    // No name of ours starts with a dot, but the companions that macOS puts beside files do.
    for name in names.iter().filter(|name| name.ends_with(STATE_SUFFIX) && !name.starts_with('.')) {
        let path = folder.join(name);
        match read(&path, checkpoint)? {
            Some(state) if format::state_file_name(&state.task) == *name => manifest.add(&state),
            Some(_) => return Err(StoreError::damaged(&path, Damage::Misplaced)),
            None => return Err(StoreError::damaged(&path, Damage::Missing)),
        }
    }
    Ok(manifest)
}

fn read(path: &Path, checkpoint: u64) -> Result<Option<Contents>, StoreError> {
    let bytes = disk::if_present(fs::read(path)).map_err(StoreError::io(path))?;
    bytes.map(|bytes| Contents::parse(bytes, path, checkpoint)).transpose()
}

fn write(folder: &Path, name: &str, parts: [&[u8]; 2]) -> Result<(), StoreError> {
    disk::write_atomically(folder, name, parts).map_err(StoreError::io(&folder.join(name)))
}
