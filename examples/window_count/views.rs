//! The input: a log of page views that can be read again from any position, as a partition of Kafka can.

use std::collections::BTreeMap;

/// The length of the whole log.
pub const VIEWS: u64 = 300_000;
pub const MINUTE: u64 = 60;
const PAGES: [&str; 4] = ["/", "/basket", "/help", "/search"];
const VIEWS_PER_SECOND: u64 = 1000;
/// Nearly every view is logged within this many seconds.
const USUAL_DELAY: u64 = 5;

/// Its second in event time, and its page.
pub type View = (u64, String);
/// The views of each minute and page.
pub type Counts = BTreeMap<(u64, String), u64>;

/// The views are a little out of order, and one in a thousand is up to two minutes behind.
pub fn view_at(position: u64) -> View {
    let mut rng = fastrand::Rng::with_seed(position);
    let longest_delay = if rng.u32(..1000) == 0 { 2 * MINUTE } else { USUAL_DELAY };
    let second = (position / VIEWS_PER_SECOND).saturating_sub(rng.u64(..=longest_delay));
    (second, PAGES[rng.usize(..PAGES.len())].into())
}

/// The second that the views from `position` on are expected to reach. One that does not may be late.
pub fn progress_at(position: u64) -> u64 {
    (position / VIEWS_PER_SECOND).saturating_sub(USUAL_DELAY)
}

pub fn plain_count() -> Counts {
    let mut counts = Counts::new();
    for (second, page) in (0..VIEWS).map(view_at) {
        *counts.entry((second / MINUTE, page)).or_default() += 1;
    }
    counts
}
