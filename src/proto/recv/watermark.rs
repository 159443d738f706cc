//! When a task comes under flow control, and when it is released. That is a signal to its senders, and limits nothing.

use crate::config::{Marks, QueueConfig};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Crossing {
    Pause,
    Release,
}

#[derive(Debug)]
pub(crate) struct Watermark {
    marks: Option<Marks>,
    high: u64,
    /// While the task is paused, the level that releases it.
    release_at: Option<u64>,
}

impl Watermark {
    pub fn new(config: &QueueConfig) -> Self {
        let high = config.marks.map_or(u64::MAX, |marks| (config.capacity.bytes() as f64 * marks.high) as u64);
        Self { marks: config.marks, high, release_at: None }
    }

    pub fn is_paused(&self) -> bool {
        self.release_at.is_some()
    }

    pub fn observe(&mut self, level: u64) -> Option<Crossing> {
        match self.release_at {
            None if level > self.high => self.pause_at(self.high),
            Some(low) if level <= low => {
                self.release_at = None;
                Some(Crossing::Release)
            }
            _ => None,
        }
    }

    /// The queue cannot be lent the memory to pass `level`, so that serves as its high mark this once.
    pub fn saturate(&mut self, level: u64) -> Option<Crossing> {
        if self.is_paused() || level == 0 { None } else { self.pause_at(level) }
    }

    fn pause_at(&mut self, high: u64) -> Option<Crossing> {
        let marks = self.marks?;
        self.release_at = Some((high as f64 * marks.low / marks.high) as u64);
        Some(Crossing::Pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mark_is_reported_once_per_cycle() {
        let mut watermark = Watermark::new(&QueueConfig::new().capacity(10_000));
        let crossings = [8000, 8001, 9000, 2001, 8500, 1999, 0, 7999].map(|level| watermark.observe(level));
        assert_eq!(crossings, [None, Some(Crossing::Pause), None, None, None, Some(Crossing::Release), None, None]);
    }

    #[test]
    fn saturation_scales_the_low_mark_with_the_level() {
        let mut watermark = Watermark::new(&QueueConfig::new());
        assert_eq!(watermark.saturate(4000), Some(Crossing::Pause));
        assert_eq!([1001, 999].map(|level| watermark.observe(level)), [None, Some(Crossing::Release)]);
    }

    #[test]
    fn without_marks_nothing_pauses() {
        let mut watermark = Watermark::new(&QueueConfig::new().without_watermarks());
        assert_eq!([watermark.observe(u64::MAX), watermark.saturate(1)], [None, None]);
    }
}
