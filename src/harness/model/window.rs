//! Where windows lie, on an axis of event time or of tuples counted.

use super::error::TopologyError;

/// Each tuple is looked at once for each of its windows.
const MOST_WINDOWS_PER_TUPLE: u64 = 1 << 16;

/// Windows start at every multiple of `slide`, from zero.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub size: u64,
    pub slide: u64,
}

impl Shape {
    pub fn check(self, bolt: &str) -> Result<(), TopologyError> {
        let Self { size, slide } = self;
        let rule = if !(1..=size).contains(&slide) {
            "1 <= slide <= size".into()
        } else if size.div_ceil(slide) > MOST_WINDOWS_PER_TUPLE {
            format!("size <= {MOST_WINDOWS_PER_TUPLE} * slide")
        } else {
            return Ok(());
        };
        let problem = format!("size {size} and slide {slide} of bolt `{bolt}` do not satisfy {rule}");
        Err(TopologyError::InvalidSetting { setting: "windows", problem })
    }

    /// The length of a *pane*: every window starts and ends at a multiple of it.
    pub fn pane(self) -> u64 {
        gcd(self.size, self.slide)
    }

    /// The start of the first window that ends after `position`.
    pub fn first_start(self, position: u64) -> u64 {
        position.checked_sub(self.size).map_or(0, |past| (past / self.slide + 1) * self.slide)
    }
}

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
