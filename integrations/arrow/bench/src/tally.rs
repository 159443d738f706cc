//! The consumer: it sums a column, and keeps the time.

use crate::table::{Table, sum_of_quantity};
use arrow_array::RecordBatch;
use std::num::Wrapping;
use std::time::{Duration, Instant};

pub struct Tally<'a> {
    table: &'a Table,
    passes: usize,
    rows: usize,
    sum: Wrapping<i128>,
    started: Option<Instant>,
    elapsed: Option<Duration>,
}

impl<'a> Tally<'a> {
    pub fn new(table: &'a Table, passes: usize) -> Self {
        Self { table, passes, rows: 0, sum: Wrapping(0), started: None, elapsed: None }
    }

    /// What the sender has to send.
    pub fn input(&self) -> (&'a Table, usize) {
        (self.table, self.passes + 1)
    }

    pub fn add(&mut self, batch: &RecordBatch) {
        self.sum += sum_of_quantity(batch);
        self.rows += batch.num_rows();
        if self.rows == Table::ROWS {
            self.started = Some(Instant::now());
        } else if self.rows == Table::ROWS * (self.passes + 1) {
            self.elapsed = self.started.map(|started| started.elapsed());
        }
    }

    pub fn rate(&self) -> f64 {
        assert_eq!(self.sum, self.table.sum * Wrapping(self.passes as i128 + 1), "the sum is wrong");
        (Table::ROWS * self.passes) as f64 / self.elapsed.expect("rows are missing").as_secs_f64()
    }
}
