//! A waker that only takes note.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};

/// Remembers whether it was woken. Clones share that.
#[derive(Clone)]
pub struct Signal {
    flag: Arc<Flag>,
    waker: Waker,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// It starts out raised, as a new task is ready to run.
impl Default for Signal {
    fn default() -> Self {
        let flag = Arc::new(Flag(AtomicBool::new(true)));
        Self { waker: flag.clone().into(), flag }
    }
}

impl Signal {
    /// Whether it has been woken since it was last taken.
    pub fn is_raised(&self) -> bool {
        self.flag.0.load(SeqCst)
    }

    /// Lowers it, and says whether it was raised.
    pub fn take(&self) -> bool {
        self.flag.0.swap(false, SeqCst)
    }

    /// Does what its waker does.
    pub fn raise(&self) {
        self.flag.0.store(true, SeqCst);
    }

    /// Raises it when woken.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}
