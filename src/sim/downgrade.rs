//! Takes the features out of a hello on its way, so that each end has the other for one of the first release.

use crate::wire::{HEADER_LEN, Header, Hello, MAGIC, MAX_BODY_LEN};
use std::task::Poll;

/// `stream` is what has arrived from a client. Pending until the hello is whole. A damaged one is left as it is.
pub(super) fn downgrade(stream: &mut [u8]) -> Poll<()> {
    let Some(frame) = stream.get_mut(MAGIC.len()..) else { return Poll::Pending };
    let Some(header) = frame.first_chunk() else { return Poll::Pending };
    let Ok(header) = Header::decode(header, MAX_BODY_LEN) else { return Poll::Ready(()) };
    let Some(frame) = frame.get_mut(..HEADER_LEN + header.body_len as usize) else { return Poll::Pending };
    let body = &frame[HEADER_LEN..];
    if let (true, Ok(hello)) = (crc32fast::hash(body) == header.body_crc, Hello::decode(body)) {
        // The length stays the same for as long as the features fit in one byte.
        frame.copy_from_slice(&Hello { features: 0, ..hello }.encode().to_vec());
    }
    Poll::Ready(())
}
