//! Codecs for values that hold other values.
//!
//! No encoding has a count of items. A collection grows only as its items are decoded, each from at least four bytes,
//! so a claimed length cannot make it allocate.

use super::{Codec, TaskResult, encode_delimited, take_delimited};
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::ops::{Deref, DerefMut};

/// The byte 0 for `None`, or the byte 1 and then the value.
impl<T: Codec> Codec for Option<T> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        out.push(self.is_some().into());
        self.as_ref().map_or(Ok(()), |value| value.encode(out))
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        match bytes {
            [0] => Ok(None),
            [1, value @ ..] => T::decode(value).map(Some),
            _ => Err("an option is neither a lone 0 nor a 1 and a value".into()),
        }
    }
}

macro_rules! tuples {
    ($($($field:ident)* ; $last:ident),*) => {$(
        /// The fields in order. Each but the last follows its length, a little-endian `u32`.
        #[allow(non_snake_case, unused_mut, reason = "a field is named after its type, and may be the only one")]
        impl<$($field: Codec,)* $last: Codec> Codec for ($($field,)* $last,) {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
                let ($($field,)* $last,) = self;
                $(encode_delimited($field, out)?;)*
                $last.encode(out)
            }

            #[inline]
            fn decode(mut bytes: &[u8]) -> TaskResult<Self> {
                $(let $field = take_delimited(&mut bytes).ok_or("a field of a tuple is cut short")?;)*
                Ok(($($field::decode($field)?,)* $last::decode(bytes)?,))
            }
        }
    )*};
}

tuples! {
    ; A,
    A; B,
    A B; C,
    A B C; D,
    A B C D; E,
    A B C D E; F,
    A B C D E F; G,
    A B C D E F G; H,
    A B C D E F G H; I,
    A B C D E F G H I; J,
    A B C D E F G H I J; K,
    A B C D E F G H I J K; L
}

/// Gives a `Vec` of any [`Codec`] type a codec. A bare `Vec<u8>` has one already, as a string of bytes.
///
/// Each item is encoded behind its length, a little-endian `u32`.
///
/// ```
/// use taskwire::harness::{Codec, List, TaskResult};
///
/// let words: List<String> = "to be".split(' ').map(String::from).collect();
/// let mut bytes = Vec::new();
/// words.encode(&mut bytes)?;
/// assert_eq!(List::<String>::decode(&bytes)?.join("-"), "to-be");
/// # TaskResult::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct List<T>(pub Vec<T>);

impl<T: Codec> Codec for List<T> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        self.iter().try_for_each(|item| encode_delimited(item, out))
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        decode_items(bytes).collect()
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

/// Gives an array of any [`Codec`] type a codec. A bare `[u8; N]` has one already, as `N` bytes.
///
/// It is encoded as a [`List`] is, and decodes only from exactly `N` items.
///
/// ```
/// use taskwire::harness::{Array, Codec, TaskResult};
///
/// let mut bytes = Vec::new();
/// Array([52.5, 13.4]).encode(&mut bytes)?;
/// let Array([latitude, longitude]) = Array::<f64, 2>::decode(&bytes)?;
/// assert_eq!((latitude, longitude), (52.5, 13.4));
/// # TaskResult::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Array<T, const N: usize>(pub [T; N]);

impl<T: Codec, const N: usize> Codec for Array<T, N> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        self.iter().try_for_each(|item| encode_delimited(item, out))
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        let mut encoded = decode_items(bytes);
        let items = encoded.by_ref().take(N).collect::<TaskResult<Vec<T>>>()?;
        if encoded.next().is_some() {
            return Err(format!("expected {N} items, found more").into());
        }
        Ok(Self(items.try_into().map_err(|items: Vec<T>| format!("expected {N} items, found {}", items.len()))?))
    }
}

macro_rules! wrappers {
    ($([$($generics:tt)*] $wrapper:ty: $inner:ty;)*) => {$(
        impl<$($generics)*> Deref for $wrapper {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.0
            }
        }

        impl<$($generics)*> DerefMut for $wrapper {
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.0
            }
        }

        impl<$($generics)*> From<$inner> for $wrapper {
            fn from(items: $inner) -> Self {
                Self(items)
            }
        }

        impl<$($generics)*> IntoIterator for $wrapper {
            type Item = T;
            type IntoIter = <$inner as IntoIterator>::IntoIter;

            fn into_iter(self) -> Self::IntoIter {
                self.0.into_iter()
            }
        }
    )*};
}

wrappers! {
    [T] List<T>: Vec<T>;
    [T, const N: usize] Array<T, N>: [T; N];
}

/// Keys and values in turn, each behind its length, a little-endian `u32`.
impl<K: Codec + Ord, V: Codec> Codec for BTreeMap<K, V> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        encode_entries(self, out)
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        decode_entries(bytes, Self::insert)
    }
}

/// As a `BTreeMap`, but in the map's own order, so equal maps may differ in their bytes. No grouping looks at those.
impl<K: Codec + Eq + Hash, V: Codec, S: BuildHasher + Default + Clone + Send + 'static> Codec for HashMap<K, V, S> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        encode_entries(self, out)
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        decode_entries(bytes, Self::insert)
    }
}

fn encode_entries<'a, K: Codec, V: Codec>(
    entries: impl IntoIterator<Item = (&'a K, &'a V)>,
    out: &mut Vec<u8>,
) -> TaskResult {
    entries.into_iter().try_for_each(|(key, value)| {
        encode_delimited(key, out)?;
        encode_delimited(value, out)
    })
}

fn decode_entries<M: Default, K: Codec, V: Codec>(
    mut bytes: &[u8],
    insert: impl Fn(&mut M, K, V) -> Option<V>,
) -> TaskResult<M> {
    let mut map = M::default();
    while !bytes.is_empty() {
        if insert(&mut map, take_item(&mut bytes)?, take_item(&mut bytes)?).is_some() {
            return Err("a map has the same key twice".into());
        }
    }
    Ok(map)
}

/// The caller stops at the first error, which may repeat for ever.
fn decode_items<T: Codec>(mut bytes: &[u8]) -> impl Iterator<Item = TaskResult<T>> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| take_item(&mut bytes)))
}

fn take_item<T: Codec>(bytes: &mut &[u8]) -> TaskResult<T> {
    T::decode(take_delimited(bytes).ok_or("an item is cut short")?)
}
