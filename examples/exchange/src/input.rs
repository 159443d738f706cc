//! Lines from a file or standard input, or made up, one at a time.

use crate::support::{Input, Result};
use std::io::{BufRead, BufReader, Read, Write};

const GENERATED_LINES: u64 = 8_000_000;
/// A longer line goes in pieces, so that memory does not depend on the file even if it has no line ends.
const LONGEST_MESSAGE: u64 = 1024 * 1024;

pub enum Lines {
    Read { input: Input, reader: BufReader<Box<dyn Read + Send>> },
    Generated { count: u64 },
}

pub fn open(input: Option<Input>) -> Result<Lines> {
    let Some(input) = input else { return Ok(Lines::Generated { count: 0 }) };
    Ok(Lines::Read { reader: BufReader::with_capacity(256 * 1024, input.open()?), input })
}

impl Lines {
    /// Replaces `line` with the next one, line end and all, and says whether there was one. Any encoding will do.
    pub fn read(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        line.clear();
        match self {
            Self::Read { input, reader } => {
                let read = reader.take(LONGEST_MESSAGE).read_until(b'\n', line);
                read.map_err(|error| format!("cannot read {input}: {error}"))?;
            }
            Self::Generated { count: GENERATED_LINES } => {}
            Self::Generated { count } => {
                *count += 1;
                writeln!(line, "reading {count} from sensor {} is within its usual range", *count % 977)?;
            }
        }
        Ok(!line.is_empty())
    }
}
