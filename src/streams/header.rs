//! What a consumer and a producer tell each other.
//!
//! A consumer has one channel to each producer's task 0. A request on it is a marker with the [`Header`], and then one
//! message. Markers have 16 KiB of credit and of buffer, which limits the waiting requests to about 100 on each side. A
//! marker without a message is what an `open` leaves that was cancelled or overtaken. A producer that closes drops the
//! queue, and its refusal counts the markers and messages that it has taken.
//!
//! A stream is a channel back. Its messages are the stream's, up to a marker: the message after that is the error.

use crate::TaskId;
use bytes::{Buf, BufMut};

/// The task that receives requests.
pub(super) const REQUESTS: TaskId = TaskId(0);

/// The most streams of one request.
pub(super) const MOST_STREAMS: usize = 16_384;

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// Where the consumer's host takes the answers.
    pub port: u16,
    /// That of the consumer's server. A successor on its port must not get its streams.
    pub incarnation: u64,
    /// The number of the first stream. The others follow.
    pub first: u64,
    pub count: u16,
    /// That of the consumer's server, which the producer may need before it has connected.
    pub max_message_size: u32,
}

impl Header {
    const LEN: usize = 24;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let mut rest = &mut bytes[..];
        rest.put_u16_le(self.port);
        rest.put_u64_le(self.incarnation);
        rest.put_u64_le(self.first);
        rest.put_u16_le(self.count);
        rest.put_u32_le(self.max_message_size);
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let header = (bytes.len() == Self::LEN).then(|| Self {
            port: bytes.get_u16_le(),
            incarnation: bytes.get_u64_le(),
            first: bytes.get_u64_le(),
            count: bytes.get_u16_le(),
            max_message_size: bytes.get_u32_le(),
        });
        header.filter(|header| (1..=MOST_STREAMS).contains(&header.count.into()))
    }

    /// Each stream's source and target: the halves of its number. The upper one is random, and the lower one counts.
    pub fn tasks(&self) -> impl Iterator<Item = (TaskId, TaskId)> + use<> {
        let first = self.first;
        (0..self.count).map(move |index| {
            let number = first.wrapping_add(index.into());
            (TaskId((number >> 32) as u32), TaskId(number as u32))
        })
    }
}

/// The `worker` name of the server with this incarnation.
pub(super) fn worker_name(incarnation: u64) -> String {
    format!("{incarnation:016x}")
}
