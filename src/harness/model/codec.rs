//! Tuples to bytes and back.

mod compound;

pub use compound::{Array, List};

use super::error::TaskResult;
use crate::Bytes;

/// A type that can be a tuple.
///
/// A tuple is encoded if it leaves its worker, and wherever there are checkpoints or event time. One that goes to
/// several tasks is cloned. It is implemented for bytes, strings, numbers, `bool` and `()`, and for options, maps,
/// [`List`]s, [`Array`]s and Rust tuples of up to 12 fields that hold such types.
/// The feature `serde` adds `Serde` for any serde type.
///
/// ```
/// use taskwire::harness::{Codec, TaskResult};
///
/// #[derive(Clone, Debug, PartialEq)]
/// struct Order {
///     customer: String,
///     cents: u64,
/// }
///
/// impl Codec for Order {
///     fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
///         self.cents.encode(out)?;
///         self.customer.encode(out)
///     }
///
///     fn decode(bytes: &[u8]) -> TaskResult<Self> {
///         let (cents, customer) = bytes.split_at_checked(8).ok_or("the order is cut short")?;
///         Ok(Self { customer: String::decode(customer)?, cents: u64::decode(cents)? })
///     }
/// }
///
/// let (order, mut bytes) = (Order { customer: "Ada".into(), cents: 250 }, Vec::new());
/// order.encode(&mut bytes)?;
/// assert_eq!(Order::decode(&bytes)?, order);
/// # TaskResult::Ok(())
/// ```
pub trait Codec: Clone + Send + 'static {
    /// Appends the tuple to `out`, and leaves what is there alone. An error fails the sending task.
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult;

    /// Reads a tuple from exactly the bytes that `encode` appended.
    fn decode(bytes: &[u8]) -> TaskResult<Self>;
}

macro_rules! byte_strings {
    ($($kind:ty: $decode:expr;)*) => {$(
        impl Codec for $kind {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
                out.extend_from_slice(self.as_ref());
                Ok(())
            }

            #[inline]
            fn decode(bytes: &[u8]) -> TaskResult<Self> {
                $decode(bytes)
            }
        }
    )*};
}

byte_strings! {
    Vec<u8>: |bytes| Ok(Vec::from(bytes));
    Bytes: |bytes| Ok(Bytes::copy_from_slice(bytes));
    String: |bytes| Ok(std::str::from_utf8(bytes)?.to_owned());
}

impl<const N: usize> Codec for [u8; N] {
    #[inline]
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        out.extend_from_slice(self);
        Ok(())
    }

    #[inline]
    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        bytes.try_into().map_err(|_| format!("expected {N} bytes, found {}", bytes.len()).into())
    }
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(
        /// Little-endian.
        impl Codec for $kind {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
                self.to_le_bytes().encode(out)
            }

            #[inline]
            fn decode(bytes: &[u8]) -> TaskResult<Self> {
                Codec::decode(bytes).map(Self::from_le_bytes)
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, u128, i8, i16, i32, i64, i128, f32, f64);

macro_rules! sizes {
    ($($kind:ty as $wide:ty),*) => {$(
        /// As 64 bits, whatever the platform.
        impl Codec for $kind {
            fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
                <$wide>::try_from(*self)?.encode(out)
            }

            fn decode(bytes: &[u8]) -> TaskResult<Self> {
                Ok(<$wide>::decode(bytes)?.try_into()?)
            }
        }
    )*};
}

sizes!(usize as u64, isize as i64);

impl Codec for bool {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        u8::from(*self).encode(out)
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        match u8::decode(bytes)? {
            0 => Ok(false),
            1 => Ok(true),
            other => Err(format!("{other} is not a bool").into()),
        }
    }
}

impl Codec for () {
    fn encode(&self, _: &mut Vec<u8>) -> TaskResult {
        Ok(())
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        <[u8; 0]>::decode(bytes).map(drop)
    }
}

/// Appends `value` behind its length.
#[inline(always)]
pub fn encode_delimited(value: &impl Codec, out: &mut Vec<u8>) -> TaskResult {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    value.encode(out)?;
    let len = out.len().checked_sub(start).ok_or("`encode` removed bytes that were not its own")?;
    let len = u32::try_from(len).map_err(|_| "the encoding is larger than 4 GiB")?;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    Ok(())
}

/// Takes what [`encode_delimited`] appended off the front of `bytes`.
#[inline]
pub fn take_delimited<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *bytes = rest;
    Some(value)
}

/// Makes a tuple of any serde type, in the postcard format.
///
/// The format does not describe itself, so it cannot carry untagged enums or flattened fields.
#[cfg(feature = "serde")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serde<T>(pub T);

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned + Clone + Send + 'static> Codec for Serde<T> {
    fn encode(&self, out: &mut Vec<u8>) -> TaskResult {
        postcard::to_io(&self.0, out)?;
        Ok(())
    }

    fn decode(bytes: &[u8]) -> TaskResult<Self> {
        match postcard::take_from_bytes(bytes)? {
            (value, []) => Ok(Self(value)),
            (_, rest) => Err(format!("{} bytes follow the value", rest.len()).into()),
        }
    }
}
