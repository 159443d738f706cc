//! Waiting for peers, for a time that only passes while this process runs.

use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

/// How long a process that is about to leave stays for its peers: twice the longest default pause between dials.
pub(crate) const LINGER: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_millis(1);
/// A step that takes longer was suspended, and the peers may have been too.
const LONGEST_STEP: Duration = Duration::from_millis(100);

/// Waits until `is_done`, or for `patience`.
pub(crate) fn linger(mut patience: Duration, mut is_done: impl FnMut() -> bool) {
    let mut last = Instant::now();
    while !is_done() && !patience.is_zero() {
        thread::sleep(STEP);
        let step = last.elapsed();
        last += step;
        patience = patience.saturating_sub(step.min(LONGEST_STEP));
    }
}

/// Makes a condition for [`linger`] of a future.
pub(crate) fn completion(future: impl Future) -> impl FnMut() -> bool {
    let (mut future, mut is_done) = (Box::pin(future), false);
    move || {
        is_done = is_done || future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        is_done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_uses_up_little_patience_and_the_wait_still_ends() {
        let (patience, mut looks) = (3 * LONGEST_STEP, 0);
        linger(patience, || {
            looks += 1;
            if looks == 1 {
                thread::sleep(patience);
            }
            false
        });
        assert!(looks > 3, "it gave up after {looks} looks");
    }
}
