//! A store in a folder.

use super::format::{self, COMMIT_FILE, Contents, Manifest, STATE_SUFFIX};
use super::{Damage, Store, StoreError, disk, snapshot};
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{self, Path, PathBuf};

/// How often a save begins again when its draft has vanished.
const TRIES: usize = 8;

/// A [`Store`] in a folder, which any number of threads and processes may share.
///
/// Give each topology a folder of its own. Workers on several hosts need a file system that they all mount, on which
/// files and folders are renamed atomically.
///
/// Every file and every checkpoint is written under another name, synced and then renamed. A file that is damaged, cut
/// short, missing or in the wrong place is refused with an error that names it. To go on without such a checkpoint,
/// remove its folder.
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
/// `docs/internals/store.md` describes the files.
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

    /// The checkpoints' folders, lowest id first, each with whether it has its final name.
    fn folders(&self) -> Result<Vec<(u64, bool, PathBuf)>, StoreError> {
        let names = disk::list(&self.root).map_err(StoreError::io(&self.root))?.into_iter();
        let parse = |name: String| format::checkpoint_of(&name).map(|it| (it.0, it.1, self.root.join(name)));
        Ok(names.filter_map(parse).collect())
    }

    fn checkpoints(&self) -> Result<Vec<u64>, StoreError> {
        Ok(self.folders()?.into_iter().filter_map(|(id, is_final, _)| is_final.then_some(id)).collect())
    }

    /// `None` if the checkpoint is not committed.
    fn manifest(&self, checkpoint: u64) -> Result<Option<Manifest>, StoreError> {
        // NFS would remember that a name was absent, whereas a listing is fresh.
        if !self.checkpoints()?.contains(&checkpoint) {
            return Ok(None);
        }
        let path = self.folder(checkpoint).join(COMMIT_FILE);
        let parse = |file| Manifest::parse(file).ok_or_else(|| StoreError::damaged(&path, Damage::Misplaced));
        read(&path, checkpoint)?.map(parse).transpose()
    }

    fn try_save(&self, checkpoint: u64, task: &str, state: &[u8], is_first_try: bool) -> Result<(), StoreError> {
        if self.manifest(checkpoint)?.is_some() {
            return Err(StoreError::AlreadyCommitted(checkpoint));
        }
        let (draft, name) = (self.folder(checkpoint).with_extension("draft"), format::state_file_name(task));
        // A topology takes one checkpoint at a time, so any earlier one that is not committed has failed.
        if disk::make_folder(&draft).map_err(StoreError::io(&draft))? && snapshot::stamp_of(state).is_some() {
            let failed = self.folders()?.into_iter().filter(|it| it.0 <= checkpoint && !it.1 && it.2 != draft);
            failed.for_each(|(.., folder)| _ = disk::remove_folder(&folder));
        }
        if is_first_try {
            disk::remove_drafts(&draft, Some(&name));
        }
        write(&draft, &name, [&format::header(checkpoint, task, state), state])
    }

    /// Checks a folder that no writer can reach any more, and gives it its final name.
    fn publish(&self, sealed: &Path, checkpoint: u64) -> Result<(), StoreError> {
        // A rename that has found the folder under its old name would still replace a state.
        disk::remove_drafts(sealed, None);
        let (manifest, folder) = (check_states(sealed, checkpoint)?, self.folder(checkpoint));
        write(sealed, COMMIT_FILE, [&format::header(checkpoint, "", manifest.as_bytes()), manifest.as_bytes()])?;
        // A store of version 1 can have a draft under its final name.
        if self.checkpoints()?.contains(&checkpoint) && self.manifest(checkpoint)?.is_none() {
            disk::remove_folder(&folder).map_err(StoreError::io(&folder))?;
        }
        fs::rename(sealed, &folder).map_err(StoreError::io(&folder))
    }
}

impl Store for DirectoryStore {
    fn save(&self, checkpoint: u64, task: &str, state: &[u8]) -> Result<(), StoreError> {
        // Another writer of the same state deletes this one's draft, but only once.
        let is_robbed = |saved: &_| matches!(saved, Err(StoreError::Io { error, .. }) if error.kind() == NotFound);
        let mut tries = (0..TRIES).map(|tried| self.try_save(checkpoint, task, state, tried == 0));
        tries.find(|saved| !is_robbed(saved)).unwrap_or_else(|| self.try_save(checkpoint, task, state, false))
    }

    /// Reads every state back first, so that a damaged or mixed checkpoint never takes the place of a sound one.
    fn commit(&self, checkpoint: u64) -> Result<(), StoreError> {
        if self.manifest(checkpoint)?.is_none() {
            let draft = self.folder(checkpoint).with_extension("draft");
            let sealed = disk::private(&draft, "sealed");
            // A commit that was cut off has left its states sealed. Those that a rival takes meanwhile are not replaced
            // by an empty folder.
            let own =
                Vec::from_iter(self.folders()?.into_iter().filter(|it| it.0 == checkpoint && !it.1).map(|it| it.2));
            let cut_off = own.iter().find(|it| it.extension() == sealed.extension()).filter(|_| !own.contains(&draft));
            let taken =
                if own.is_empty() { fs::create_dir(&sealed) } else { fs::rename(cut_off.unwrap_or(&draft), &sealed) };
            taken.map_err(StoreError::io(&draft))?;
            self.publish(&sealed, checkpoint).map_err(|mut error| {
                if let (Ok(()), StoreError::Damaged { path, .. }) = (fs::rename(&sealed, &draft), &mut error) {
                    *path = draft.join(path.file_name().unwrap_or_default());
                }
                error
            })?;
        }
        // Also after an earlier commit, whose process may have died before this.
        disk::sync_folder(&self.root).map_err(StoreError::io(&self.root))
    }

    fn latest(&self) -> Result<Option<u64>, StoreError> {
        loop {
            let listed = self.checkpoints()?;
            let mut commits = listed.iter().rev().map(|&id| Ok(self.manifest(id)?.map(|_| id)));
            let latest = commits.find_map(Result::<_, StoreError>::transpose).transpose()?;
            match listed.last() {
                // Another process has committed or pruned meanwhile.
                _ if self.checkpoints()? != listed => {}
                Some(&id) if latest.is_none() => {
                    return Err(StoreError::damaged(&self.folder(id).join(COMMIT_FILE), Damage::Missing));
                }
                _ => return Ok(latest),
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
            None if self.manifest(checkpoint)?.is_some() => Damage::Missing,
            None => return Err(StoreError::NotCommitted(checkpoint)),
        };
        Err(StoreError::damaged(&path, damage))
    }

    fn prune(&self, before: u64) -> Result<(), StoreError> {
        let before = before.min(self.latest()?.unwrap_or(0));
        let old = self.folders()?.into_iter().filter(|it| it.0 < before);
        // One that cannot go must not keep the others.
        old.map(|(.., folder)| disk::remove_folder(&folder).map_err(StoreError::io(&folder))).fold(Ok(()), Result::and)
    }
}

fn check_states(folder: &Path, checkpoint: u64) -> Result<Manifest, StoreError> {
    let (mut manifest, mut stamps, mut layout) = (Manifest::new(), BTreeMap::new(), None);
    let names = disk::list(folder).map_err(StoreError::io(folder))?;
    // No name of ours starts with a dot, but the companions that macOS puts beside files do.
    for name in names.iter().filter(|name| name.ends_with(STATE_SUFFIX) && !name.starts_with('.')) {
        let path = folder.join(name);
        let state = read(&path, checkpoint)?.ok_or_else(|| StoreError::damaged(&path, Damage::Missing))?;
        if format::state_file_name(&state.task) != *name {
            return Err(StoreError::damaged(&path, Damage::Misplaced));
        }
        manifest.add(&state);
        stamps.extend(snapshot::stamp_of(&state.body).map(|stamp| (state.task.clone(), stamp)));
        layout = layout.or((state.task == snapshot::LAYOUT_NAME).then_some(state.body));
    }
    snapshot::are_of_one_attempt(layout.as_deref(), &stamps)
        .then_some(manifest)
        .ok_or(StoreError::AnotherRun(checkpoint))
}

fn read(path: &Path, checkpoint: u64) -> Result<Option<Contents>, StoreError> {
    let bytes = disk::if_present(fs::read(path)).map_err(StoreError::io(path))?;
    bytes.map(|bytes| Contents::parse(bytes, path, checkpoint)).transpose()
}

fn write(folder: &Path, name: &str, parts: [&[u8]; 2]) -> Result<(), StoreError> {
    disk::write_atomically(folder, name, parts).map_err(StoreError::io(&folder.join(name)))
}
