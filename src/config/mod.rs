//! Settings, split by owner. Setters never fail; the constructor that takes the settings checks them.

mod cap;
mod client;
mod context;
mod link;
mod protocol;
mod queue;
mod server;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use cap::Cap;
pub use client::ClientConfig;
pub use context::ContextConfig;
pub(crate) use context::Resolve;
pub(crate) use link::EventHook;
pub use link::LinkConfig;
pub use protocol::Protocol;
pub(crate) use queue::Marks;
pub use queue::QueueConfig;
pub(crate) use server::Admit;
pub use server::ServerConfig;
#[cfg(feature = "tls")]
pub use tls::{ClientTls, ServerTls};

use crate::error::Error;
use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
/// No window or buffer is larger, which keeps credit arithmetic far from overflow.
const LARGEST_BUFFER: usize = 1024 * MIB;
const LONGEST_NAME: usize = 255;
/// Stands in for any longer duration, so that adding one to an `Instant` cannot overflow.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A function of the user's inside settings that are `Clone` and `Debug`.
pub(crate) struct Hook<F: ?Sized>(Arc<F>);

impl<F: ?Sized> Clone for Hook<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> Deref for Hook<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.0
    }
}

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<function>")
    }
}

fn check_range<T: PartialOrd + fmt::Debug>(
    setting: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if value < *range.start() {
        Err(Error::invalid_setting(setting, format!("{value:?} is below the minimum of {:?}", range.start())))
    } else if value > *range.end() {
        Err(Error::invalid_setting(setting, format!("{value:?} is above the maximum of {:?}", range.end())))
    } else {
        Ok(())
    }
}

fn check_not_below<T: PartialOrd + fmt::Debug>(
    (setting, value): (&'static str, T),
    (other, bound): (&str, T),
) -> Result<(), Error> {
    if value < bound {
        return Err(Error::invalid_setting(setting, format!("{value:?} is below `{other}`, which is {bound:?}")));
    }
    Ok(())
}

fn check_duration(setting: &'static str, value: Duration) -> Result<(), Error> {
    check_range(setting, value, Duration::from_millis(1)..=FOREVER)
}
