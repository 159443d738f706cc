//! Keeps a label's values few.

use std::collections::HashSet;
use std::sync::Arc;

/// The first values that it is shown, up to a limit.
///
/// A value keeps its place after its task or peer has gone. A recorder cannot be told to forget a series, so handing
/// the place on would let the number of series grow without end.
#[derive(Debug)]
pub(super) struct Values {
    pub limit: usize,
    known: HashSet<Arc<str>>,
}

impl Values {
    pub fn new(limit: usize) -> Self {
        Self { limit, known: HashSet::new() }
    }

    /// `value` if it has a place or can get one, and otherwise the empty value.
    pub fn admit(&mut self, value: &str) -> Arc<str> {
        if !value.is_empty() && self.known.len() < self.limit && !self.known.contains(value) {
            self.known.insert(value.into());
        }
        self.known.get(value).cloned().unwrap_or_default()
    }
}
