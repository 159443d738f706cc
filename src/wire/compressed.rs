//! A data frame's body as its plain length and one LZ4 block.

use super::{EncodedFrame, FrameBuilder, FrameKind, HEADER_LEN, MAX_BODY_LEN, WireError, require};
use crate::pool::{Buffer, BufferPool};
use bytes::BufMut;
use lz4_flex::block;

/// The compressed frame that has the effect of the data frame `plain`, if it is at least an eighth shorter.
pub fn compress(plain: &EncodedFrame, pool: &BufferPool) -> Option<EncodedFrame> {
    let mut joined = pool.take(plain.wire_len());
    let mut room = &mut joined[..];
    plain.slices().for_each(|slice| room.put_slice(slice));
    let body = &joined[HEADER_LEN..plain.wire_len()];

    let mut packed = pool.take(block::get_maximum_output_size(body.len()));
    let len =
        block::compress_into(body, &mut packed).ok().filter(|&len| size_of::<u32>() + len < body.len() / 8 * 7)?;
    let mut frame = FrameBuilder::new(FrameKind::Compressed);
    frame.put().bytes(&(body.len() as u32).to_le_bytes());
    frame.share(packed.freeze(len).into());
    Some(frame.finish())
}

/// A buffer that begins with the plain body, and that body's length.
pub(super) fn expand(body: &[u8], pool: &BufferPool) -> Result<(Buffer, usize), WireError> {
    let (len, packed) = body.split_first_chunk().ok_or(WireError::Violation("a compressed frame has no length"))?;
    let len = u32::from_le_bytes(*len) as usize;
    require(len <= MAX_BODY_LEN, "a compressed frame claims more than the size limit")?;
    let mut buffer = pool.take(len);
    // Anything less would deliver what the buffer's last user left in it.
    let is_exact = block::decompress_into(packed, &mut buffer[..len]).is_ok_and(|expanded| expanded == len);
    require(is_exact, "a compressed frame does not expand to the length that it claims").map(|()| (buffer, len))
}
