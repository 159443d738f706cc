//! What a store fails with.

use crate::harness::model::error::BoxError;
use std::io;
use std::path::{Path, PathBuf};

/// Why a call to a [`Store`](super::Store) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The checkpoint with this id was never committed, or has been pruned.
    #[error("checkpoint {0} is not committed in this store")]
    NotCommitted(u64),
    /// The checkpoint with this id is committed, so it takes no more state.
    #[error("checkpoint {0} is committed already")]
    AlreadyCommitted(u64),
    /// The checkpoint with this id has states of another run of the topology, or that run has gone past it.
    #[error("another run of the topology has used this store at the same time, at checkpoint {0}")]
    AnotherRun(u64),
    /// A file is not as it was written. It is left in place.
    #[error("the checkpoint file {path:?} {damage}")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        damage: Damage,
    },
    /// A later release wrote this file, in a format that this one cannot read.
    #[error("the checkpoint file {path:?} has format version {version}, which needs a later release of taskwire")]
    #[non_exhaustive]
    NewerVersion {
        /// The file.
        path: PathBuf,
        /// The version that it states.
        version: u32,
    },
    /// The file system refused.
    #[error("cannot use {path:?} for checkpoints: {error}")]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        error: io::Error,
    },
    /// Any error of a store of your own.
    #[error(transparent)]
    Other(#[from] BoxError),
}

impl StoreError {
    pub(super) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { path: path.into(), error }
    }

    pub(super) fn damaged(path: &Path, damage: Damage) -> Self {
        Self::Damaged { path: path.into(), damage }
    }
}

/// What is wrong with a file of a [`DirectoryStore`](super::DirectoryStore).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// Its checkpoint was committed with it, and it is gone.
    #[error("is missing")]
    Missing,
    /// It is shorter than it says.
    #[error("is cut short")]
    CutShort,
    /// It is not in the store's format, or its checksum does not match.
    #[error("is corrupt")]
    Corrupt,
    /// It is intact, but was written under another name.
    #[error("belongs to another checkpoint or task")]
    Misplaced,
    /// It is intact, but is not the state that its checkpoint was committed with.
    #[error("was replaced after its checkpoint was committed")]
    Replaced,
}
