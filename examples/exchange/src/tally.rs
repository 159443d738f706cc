//! What each side counts for a task.

use std::fmt;

#[derive(Default)]
pub struct Tally {
    pub messages: u64,
    pub lines: u64,
    pub bytes: u64,
    /// Whether the last message stopped in the middle of a line.
    mid_line: bool,
    checksum: u32,
}

impl Tally {
    pub fn add(&mut self, message: &[u8]) {
        self.messages += 1;
        self.lines += u64::from(!self.mid_line);
        self.mid_line = !message.ends_with(b"\n");
        self.bytes += message.len() as u64;
        // The CRC runs on from message to message, so it also checks their order.
        let mut crc = crc32fast::Hasher::new_with_initial(self.checksum);
        crc.update(message);
        self.checksum = crc.finalize();
    }

    pub fn is_mid_line(&self) -> bool {
        self.mid_line
    }
}

/// The sender's text is its last marker, which the receiver compares with its own.
impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} lines in {} messages, {} bytes, CRC {:08x}", self.lines, self.messages, self.bytes, self.checksum)
    }
}
