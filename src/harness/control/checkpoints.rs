//! When the master starts a checkpoint, commits one, and has all tasks go back to one.

use super::Standing;
use std::time::{Duration, Instant};

/// One checkpoint is under way at a time. The last is taken when every spout is exhausted, before the drain.
pub struct Checkpoints {
    interval: Duration,
    last_id: u64,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// For the next step, which starts the interval.
    Waiting,
    Resting {
        until: Instant,
    },
    UnderWay {
        is_last: bool,
    },
    Committing {
        is_last: bool,
    },
    Over,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Begin(u64),
    Commit(u64),
}

impl Checkpoints {
    pub fn new(interval: Duration, last_id: u64) -> Self {
        Self { interval, last_id, stage: Stage::Waiting }
    }

    /// To be called once every task is ready, and until it returns `None`.
    pub fn step(&mut self, all_saved: impl Fn(u64) -> bool, is_exhausted: bool, now: Instant) -> Option<Step> {
        match self.stage {
            Stage::Waiting => {
                self.stage = Stage::Resting { until: now + self.interval };
                self.step(all_saved, is_exhausted, now)
            }
            Stage::Resting { until } if is_exhausted || now >= until => {
                self.stage = Stage::UnderWay { is_last: is_exhausted };
                self.last_id = self.last_id.saturating_add(1);
                Some(Step::Begin(self.last_id))
            }
            Stage::UnderWay { is_last } if all_saved(self.last_id) => {
                self.stage = Stage::Committing { is_last };
                Some(Step::Commit(self.last_id))
            }
            _ => None,
        }
    }

    pub fn note_committed(&mut self) {
        if let Stage::Committing { is_last } = self.stage {
            self.stage = if is_last { Stage::Over } else { Stage::Waiting };
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Stage::Resting { until } = self.stage { Some(until) } else { None }
    }

    pub fn are_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }
}

/// An *attempt* is one run of all tasks from a checkpoint, until a session is lost.
///
/// This starts one whenever all workers are connected, and one of them has restarted or lost a session since.
pub struct Attempts {
    standings: Vec<Option<Standing>>,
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
        Self { standings: vec![None; workers], basis: Vec::new(), latest: 0 }
    }

    pub fn hear(&mut self, standing: Standing) {
        if let Some(slot) = self.standings.get_mut(standing.worker) {
            *slot = Some(standing);
        }
    }

    pub fn decide(&mut self) -> Option<NextAttempt> {
        let all: Vec<_> = self.standings.iter().map(|it| it.filter(|it| it.reaches_all)).collect::<Option<_>>()?;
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
    fn only_a_checkpoint_that_began_after_the_spouts_were_exhausted_is_the_last() {
        let (start, interval) = (Instant::now(), Duration::from_secs(1));
        let mut checkpoints = Checkpoints::new(interval, 7);
        assert_eq!(checkpoints.step(|_| false, false, start), None);
        let step = |checkpoints: &mut Checkpoints, saved, is_exhausted| {
            (checkpoints.step(|id| id == saved, is_exhausted, start + interval), checkpoints.are_over())
        };
        assert_eq!(step(&mut checkpoints, 0, false), (Some(Step::Begin(8)), false));
        assert_eq!(step(&mut checkpoints, 0, true), (None, false));
        for id in [8, 9] {
            assert_eq!(step(&mut checkpoints, id, true), (Some(Step::Commit(id)), false));
            assert_eq!(step(&mut checkpoints, id, true), (None, false));
            checkpoints.note_committed();
            let next = if id == 8 { (Some(Step::Begin(9)), false) } else { (None, true) };
            assert_eq!(step(&mut checkpoints, id, true), next);
        }
    }

    #[test]
    fn each_restart_or_loss_starts_one_attempt_once_all_are_connected() {
        let first = Standing { run: 10, reaches_all: true, ..Standing::default() };
        let second = Standing { worker: 1, run: 11, attempt: 6, last_checkpoint: 40, ..first };
        let mut attempts = Attempts::new(2);
        let mut number_after = |standing| {
            attempts.hear(standing);
            attempts.decide().map(|next| (next.number, next.runs[1], next.last_checkpoint))
        };
        assert_eq!(number_after(first), None);
        assert_eq!(number_after(second), Some((7, 11, 40)));
        assert_eq!(number_after(Standing { attempt: 7, ..second }), None);
        assert_eq!(number_after(Standing { attempt: 9, ..second }), Some((10, 11, 40)));
        assert_eq!(number_after(Standing { reaches_all: false, ..first }), None);
        assert_eq!(number_after(Standing { run: 12, attempt: 0, ..second }), None);
        assert_eq!(number_after(Standing { losses: 1, ..first }), Some((11, 12, 40)));
        assert_eq!(number_after(Standing { losses: 2, ..first }), Some((12, 12, 40)));
    }
}
