//! When the master starts a checkpoint, and when it commits one.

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
}
