//! Where the checkpoints of keyed state are kept.

mod directory;
mod disk;
mod error;
mod format;
mod snapshot;

pub use directory::DirectoryStore;
pub use error::{Damage, StoreError};
pub use snapshot::{Entry, Layout, Snapshot};

/// Keeps each task's state for each checkpoint, where every worker of a topology can reach it.
///
/// A checkpoint has an id, and a later one has a higher id. Each task [saves](Self::save) its state, and once all have
/// done so, one caller [commits](Self::commit) the checkpoint. After a failure each task [loads](Self::load) its state
/// from the [latest](Self::latest) committed checkpoint.
///
/// [`DirectoryStore`] is one such store, and has an example. To use an object store or a database, implement this
/// trait. The calls may block, and come from several threads and processes at once. What a call has written must
/// outlast a crash once it returns `Ok`, and a call that is cut off must take effect wholly or not at all.
pub trait Store: Send + Sync + 'static {
    /// Stores the state of `task`, whose name may be any text, in a checkpoint that is not yet committed.
    ///
    /// It replaces what an earlier attempt at the same checkpoint saved for that task. It fails with
    /// [`StoreError::AlreadyCommitted`] if the checkpoint is committed.
    fn save(&self, checkpoint: u64, task: &str, state: &[u8]) -> Result<(), StoreError>;

    /// Marks the checkpoint as complete, with the states that have been saved in it. Doing so again changes nothing.
    ///
    /// The caller sees to it that no `save` for this checkpoint is still under way, also not in a worker that was given
    /// up for dead. The sure way is never to use an id again after an attempt has failed.
    fn commit(&self, checkpoint: u64) -> Result<(), StoreError>;

    /// The highest id that is committed, if there is any.
    fn latest(&self) -> Result<Option<u64>, StoreError>;

    /// The state of `task` in a committed checkpoint, or `None` if the checkpoint was committed without one.
    ///
    /// A state that was committed and can no longer be read is an error, never `None`. So is a checkpoint that is not
    /// committed or has been pruned: [`StoreError::NotCommitted`].
    fn load(&self, checkpoint: u64, task: &str) -> Result<Option<Vec<u8>>, StoreError>;

    /// Deletes the checkpoints whose id is below `before`, committed or not. It always spares the latest committed one
    /// and all after it, and deletes nothing while none is committed. A topology only logs an error of this call.
    fn prune(&self, before: u64) -> Result<(), StoreError>;
}
