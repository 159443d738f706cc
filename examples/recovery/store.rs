//! Checkpoints on disk. Each worker writes its part, and the supervisor commits a checkpoint once all parts are there.

use crate::Result;
use crate::input::Counts;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

/// The file that names the last complete checkpoint.
const COMMITTED: &str = "committed";

/// A complete checkpoint. The default is the start of the job, which has no parts.
#[derive(Clone, Copy, Default)]
pub struct Commit {
    pub epoch: u64,
    pub id: u64,
    pub parts: u64,
}

pub struct Store(PathBuf);

impl Store {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn write_part(&self, epoch: u64, id: u64, worker: u64, counts: &Counts) -> Result<()> {
        let text: String = counts.iter().map(|(key, count)| format!("{key} {count}\n")).collect();
        write_atomically(&self.part(epoch, id, worker), &text)
    }

    /// Makes `commit` the checkpoint to restore, and deletes the one before it.
    pub fn commit(&self, commit: Commit) -> Result<()> {
        let last = self.last_commit()?;
        write_atomically(&self.0.join(COMMITTED), &format!("{} {} {}", commit.epoch, commit.id, commit.parts))?;
        Ok((0..last.parts).try_for_each(|part| fs::remove_file(self.part(last.epoch, last.id, part)))?)
    }

    pub fn last_commit(&self) -> Result<Commit> {
        match fs::read_to_string(self.0.join(COMMITTED)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Commit::default()),
            text => numbers(&text?).map(|[epoch, id, parts]| Commit { epoch, id, parts }),
        }
    }

    /// The counts of all parts together, so that any number of workers can share them out again.
    pub fn read(&self, commit: Commit) -> Result<Counts> {
        let mut counts = Counts::new();
        for part in 0..commit.parts {
            for line in fs::read_to_string(self.part(commit.epoch, commit.id, part))?.lines() {
                let [key, count] = numbers(line)?;
                *counts.entry(key.try_into()?).or_default() += count;
            }
        }
        Ok(counts)
    }

    /// The epoch is in the name, so that a worker which has yet to hear of a rollback overwrites nothing.
    fn part(&self, epoch: u64, id: u64, worker: u64) -> PathBuf {
        self.0.join(format!("{epoch}-{id}-{worker}"))
    }
}

/// A crash at any moment leaves the old file or the new one, and never a part of either.
fn write_atomically(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension("draft");
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    // The new name lasts through a power cut only once its folder is on disk too.
    if let Some(folder) = path.parent().filter(|_| cfg!(unix)) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

fn numbers<const N: usize>(line: &str) -> Result<[u64; N]> {
    let numbers = line.split(' ').map(|word| Ok(word.parse()?)).collect::<Result<Vec<u64>>>()?;
    numbers.try_into().map_err(|_| format!("expected {N} numbers in {line:?}").into())
}
