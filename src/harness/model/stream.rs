//! The typed name of a stream.

use std::fmt;
use std::marker::PhantomData;

/// Names one of a component's output streams, and fixes the type of its tuples. It is usually a constant:
///
/// ```
/// # use taskwire::harness::Stream;
/// const REJECTS: Stream<String> = Stream::new("rejects");
/// ```
pub struct Stream<T> {
    name: &'static str,
    tuples: PhantomData<fn(T) -> T>,
}

impl<T> Stream<T> {
    /// The stream that every component has, whose tuples are its `Output`.
    pub const DEFAULT: Self = Self::new("default");

    /// The stream to which a [`WindowBolt`](crate::harness::WindowBolt) emits the tuples that come too late for their
    /// windows. Its tuples are that bolt's `Input`.
    pub const LATE: Self = Self::new("late");

    /// A stream of this name. A component that emits to it has to declare it.
    pub const fn new(name: &'static str) -> Self {
        Self { name, tuples: PhantomData }
    }

    /// Its name.
    pub const fn name(&self) -> &str {
        self.name
    }

    pub(in crate::harness) const fn into_name(self) -> &'static str {
        self.name
    }
}

impl Stream<String> {
    /// The stream to which every task emits `"startup"`, once, before anything else.
    pub const SYSTEM: Self = Self::new("__system");
}

impl<T> Clone for Stream<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Stream<T> {}

impl<T> fmt::Debug for Stream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.name).finish()
    }
}
