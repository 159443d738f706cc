//! The typed name of a stream, and which of a bolt's tasks get its tuples.

use super::hash::stable_hash;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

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
    /// windows. Its tuples are that bolt's `Input`. If no bolt takes it, a late tuple is an error.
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

/// How a stream's tuples are divided among the tasks of a bolt.
///
/// ```
/// use taskwire::harness::Grouping;
///
/// type Order = (String, u64);
///
/// let by_customer = Grouping::fields(|(customer, _): &Order| customer);
/// let by_initial = Grouping::fields_by(|(customer, _): &Order| customer.chars().next());
/// ```
pub struct Grouping<T>(pub(in crate::harness) Rule<T>);

pub type KeyHash<T> = Arc<dyn Fn(&T) -> u64 + Send + Sync>;

pub enum Rule<T> {
    Shuffle,
    LocalFirst,
    Fields(KeyHash<T>),
    PartialKey(KeyHash<T>),
    All,
    Global,
    Direct,
    Custom(Chooser<T>),
}

/// Takes a tuple and the number of tasks, and appends the indexes of those that get it.
pub type Chooser<T> = Arc<dyn Fn(&T, usize, &mut Vec<usize>) + Send + Sync>;

/// The name of [`Rule::Direct`].
pub const DIRECT: &str = "direct";

impl<T> Grouping<T> {
    /// To each task in turn.
    pub fn shuffle() -> Self {
        Self(Rule::Shuffle)
    }

    /// To each task of the sender's own worker in turn, or to each of all tasks if that worker has none.
    pub fn local_first() -> Self {
        Self(Rule::LocalFirst)
    }

    /// Tuples with equal keys go to the same task, from every process. `key` borrows the key from the tuple.
    pub fn fields<K: Hash + ?Sized>(key: impl Fn(&T) -> &K + Send + Sync + 'static) -> Self {
        Self(Rule::Fields(Arc::new(move |tuple| stable_hash(key(tuple)))))
    }

    /// Like [`fields`](Self::fields), for a key that is computed.
    pub fn fields_by<K: Hash>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        Self(Rule::Fields(Arc::new(move |tuple| stable_hash(&key(tuple)))))
    }

    /// Each key has two tasks, and a tuple goes to the one that its sender has sent fewer. That spreads a frequent key,
    /// at the price of a later bolt that merges the two parts.
    pub fn partial_key<K: Hash + ?Sized>(key: impl Fn(&T) -> &K + Send + Sync + 'static) -> Self {
        Self(Rule::PartialKey(Arc::new(move |tuple| stable_hash(key(tuple)))))
    }

    /// Like [`partial_key`](Self::partial_key), for a key that is computed.
    pub fn partial_key_by<K: Hash>(key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        Self(Rule::PartialKey(Arc::new(move |tuple| stable_hash(&key(tuple)))))
    }

    /// To the task that the sender names in [`emit_direct`](crate::harness::Collector::emit_direct). Every subscriber
    /// of the stream has to use this grouping, and any other emit to it fails the sending task.
    pub fn direct() -> Self {
        Self(Rule::Direct)
    }

    /// `choose` is given the tuple and the number of the bolt's tasks, and returns the indexes of those that get it:
    /// none, one or several. An index out of range fails the sending task.
    ///
    /// ```
    /// use taskwire::harness::Grouping;
    ///
    /// let by_range = Grouping::custom(|&byte: &u8, tasks| [usize::from(byte) * tasks / 256]);
    /// ```
    pub fn custom<I: IntoIterator<Item = usize>>(choose: impl Fn(&T, usize) -> I + Send + Sync + 'static) -> Self {
        Self(Rule::Custom(Arc::new(move |tuple, tasks, chosen| chosen.extend(choose(tuple, tasks)))))
    }

    /// A copy to every task.
    pub fn all() -> Self {
        Self(Rule::All)
    }

    /// Everything to the first task.
    pub fn global() -> Self {
        Self(Rule::Global)
    }
}

impl<T> Rule<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Shuffle => "shuffle",
            Self::LocalFirst => "local_first",
            Self::Fields(_) => "fields",
            Self::All => "all",
            Self::Global => "global",
            Self::PartialKey(_) => "partial_key",
            Self::Direct => DIRECT,
            Self::Custom(_) => "custom",
        }
    }
}

impl<T> fmt::Debug for Grouping<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grouping").field(&self.0.name()).finish()
    }
}
