//! The master's side of a rollback. An *attempt* is one run of all tasks from a checkpoint, until a session is lost.

use super::Presence;

/// Starts an attempt whenever all workers are connected, and one of them has restarted or lost a session since the last.
pub struct Attempts {
    presences: Vec<Option<Presence>>,
    /// Each worker's run and losses when the latest attempt was ordered.
    basis: Vec<(u64, u64)>,
    latest: u64,
}

/// An attempt that is to be ordered.
#[derive(Debug, PartialEq, Eq)]
pub struct NextAttempt {
    pub number: u64,
    /// By worker.
    pub runs: Vec<u64>,
    /// The highest checkpoint that any worker has been asked for.
    pub last_checkpoint: u64,
}

impl Attempts {
    pub fn new(workers: usize) -> Self {
        Self { presences: vec![None; workers], basis: Vec::new(), latest: 0 }
    }

    pub fn hear(&mut self, presence: Presence) {
        if let Some(slot) = self.presences.get_mut(presence.worker) {
            *slot = Some(presence);
        }
    }

    pub fn decide(&mut self) -> Option<NextAttempt> {
        let all: Vec<_> = self.presences.iter().map(|it| it.filter(|it| it.reaches_all)).collect::<Option<_>>()?;
        let basis: Vec<_> = all.iter().map(|it| (it.run, it.losses)).collect();
        let highest = all.iter().map(|it| it.attempt).fold(self.latest, u64::max);
        // A worker that is ahead has read an order of a killed master, after it had reported to this one.
        if basis == self.basis && highest == self.latest {
            return None;
        }
        self.basis = basis;
        self.latest = highest.saturating_add(1);
        let last_checkpoint = all.iter().map(|it| it.last_checkpoint).max()?;
        Some(NextAttempt { number: self.latest, runs: all.iter().map(|it| it.run).collect(), last_checkpoint })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restart_or_loss_starts_one_attempt_once_all_are_connected() {
        let first = Presence { worker: 0, run: 10, losses: 0, reaches_all: true, attempt: 0, last_checkpoint: 0 };
        let second = Presence { worker: 1, run: 11, attempt: 6, last_checkpoint: 40, ..first };
        let mut attempts = Attempts::new(2);
        let mut number_after = |presence| {
            attempts.hear(presence);
            attempts.decide().map(|next| (next.number, next.runs[1], next.last_checkpoint))
        };
        assert_eq!(number_after(first), None);
        assert_eq!(number_after(second), Some((7, 11, 40)));
        assert_eq!(number_after(Presence { attempt: 7, ..second }), None);
        assert_eq!(number_after(Presence { attempt: 9, ..second }), Some((10, 11, 40)));
        assert_eq!(number_after(Presence { reaches_all: false, ..first }), None);
        assert_eq!(number_after(Presence { run: 12, attempt: 0, ..second }), None);
        assert_eq!(number_after(Presence { losses: 1, ..first }), Some((11, 12, 40)));
        assert_eq!(number_after(Presence { losses: 2, ..first }), Some((12, 12, 40)));
    }
}
