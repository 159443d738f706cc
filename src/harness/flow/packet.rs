//! Tuples as bytes.
//!
//! A packet is one message of the transport: a stream's number and a count, as 32 bits each, and then for each tuple
//! its lineage, its length and its encoding.

use super::lineage::Lineage;
use crate::Bytes;
use crate::harness::model::codec::{Codec, encode_delimited, take_delimited};
use crate::harness::model::error::TaskResult;
use bytes::Buf;

const HEADER_LEN: usize = 8;
/// A packet takes no more tuples once it has this size. Several fit in the transport's guaranteed window.
const TARGET_LEN: usize = 8 * 1024;
/// A buffer that a large tuple has grown beyond this is not kept.
const LARGEST_KEPT: usize = 128 * 1024;

/// Builds one packet after another in the same buffer.
pub struct PacketWriter {
    bytes: Vec<u8>,
    count: u32,
}

impl Default for PacketWriter {
    fn default() -> Self {
        Self { bytes: vec![0; HEADER_LEN], count: 0 }
    }
}

impl PacketWriter {
    #[inline]
    pub fn count(&self) -> usize {
        self.count as usize
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() >= TARGET_LEN
    }

    /// After an error the packet is of no use.
    #[inline(always)]
    pub fn push(&mut self, tuple: &impl Codec, lineage: &Lineage) -> TaskResult {
        lineage.encode(&mut self.bytes);
        self.count += 1;
        encode_delimited(tuple, &mut self.bytes)
    }

    /// Shows the finished packet to `send`, and starts the next.
    pub fn finish<T>(&mut self, stream: usize, send: impl FnOnce(&[u8]) -> T) -> T {
        self.bytes[..4].copy_from_slice(&(stream as u32).to_le_bytes());
        self.bytes[4..HEADER_LEN].copy_from_slice(&std::mem::take(&mut self.count).to_le_bytes());
        let outcome = send(&self.bytes);
        self.bytes.truncate(HEADER_LEN);
        if self.bytes.capacity() > LARGEST_KEPT {
            self.bytes.shrink_to(2 * TARGET_LEN);
        }
        outcome
    }
}

/// What is left of a packet.
pub struct PacketReader {
    bytes: Bytes,
    /// How many of them have been read.
    used: usize,
    pub stream: usize,
    left: usize,
}

#[derive(Debug)]
pub struct Malformed;

impl PacketReader {
    pub fn new(mut bytes: Bytes) -> Result<Self, Malformed> {
        let mut number = || bytes.try_get_u32_le().map(|number| number as usize).map_err(|_| Malformed);
        let (stream, left) = (number()?, number()?);
        let is_possible = left <= bytes.len() && (left > 0 || bytes.is_empty());
        if is_possible { Ok(Self { bytes, used: 0, stream, left }) } else { Err(Malformed) }
    }

    #[inline]
    pub fn tuples_left(&self) -> usize {
        self.left
    }

    pub fn bytes_left(&self) -> usize {
        self.bytes.len() - self.used
    }

    /// The encoding of the next tuple, of which there has to be one.
    #[inline(always)]
    pub fn take(&mut self) -> Result<(&[u8], Lineage), Malformed> {
        let (lineage, mut rest) = Lineage::decode(&self.bytes[self.used..]).ok_or(Malformed)?;
        let encoding = take_delimited(&mut rest).ok_or(Malformed)?;
        (self.used, self.left) = (self.bytes.len() - rest.len(), self.left - 1);
        if self.left == 0 && !rest.is_empty() { Err(Malformed) } else { Ok((encoding, lineage)) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::lineage::Branch;
    use super::*;

    fn sample() -> Vec<(String, Lineage)> {
        let lineage = |roots| Lineage::merged((0..roots).map(|root| Branch { root, edge: !root }).collect());
        let tracked = [0, 1, 2, 254, 255].map(|roots| (roots.to_string(), lineage(roots)));
        tracked.into_iter().chain([(String::new(), Lineage::Unfollowed)]).collect()
    }

    fn packet() -> Vec<u8> {
        let mut writer = PacketWriter::default();
        sample().iter().for_each(|(tuple, lineage)| writer.push(tuple, lineage).unwrap());
        writer.finish(3, <[u8]>::to_vec)
    }

    fn read(packet: &[u8]) -> Result<(usize, Vec<(String, Lineage)>), Malformed> {
        let mut reader = PacketReader::new(Bytes::copy_from_slice(packet))?;
        let tuples = (0..reader.tuples_left())
            .map(|_| reader.take().map(|(bytes, lineage)| (String::decode(bytes).unwrap(), lineage)));
        let tuples = tuples.collect::<Result<_, _>>()?;
        Ok((reader.stream, tuples))
    }

    #[test]
    fn tuples_keep_their_stream_order_and_lineage() {
        assert_eq!(read(&packet()).unwrap(), (3, sample()));
    }

    #[test]
    fn a_packet_of_the_wrong_length_is_malformed() {
        let mut packet = packet();
        assert!((0..packet.len()).step_by(7).all(|len| read(&packet[..len]).is_err()));
        packet.push(0);
        assert!(read(&packet).is_err());
    }
}
