//! Reads UTF-8 text in small pieces that end between words, however long its lines are.

use std::fs::File;
use std::io::{BufReader, Cursor, Read};
use std::path::PathBuf;
use std::sync::Arc;

const PIECE_LEN: u64 = 1024;

#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    Stdin,
    Memory(Arc<[u8]>),
}

pub struct Pieces {
    name: String,
    reader: Box<dyn Read>,
    /// The start of a character whose end has not been read yet.
    undecoded: Vec<u8>,
    /// The start of a word whose end has not been read yet.
    unfinished: String,
    line: usize,
    is_at_start: bool,
}

impl Pieces {
    pub fn open(source: &Source) -> Result<Self, String> {
        let (name, reader): (_, Box<dyn Read>) = match source {
            Source::Memory(text) => ("the text".into(), Box::new(Cursor::new(text.clone()))),
            Source::Stdin => ("standard input".into(), Box::new(std::io::stdin())),
            Source::File(path) => {
                let file = File::open(path).map_err(|error| format!("cannot open {}: {error}", path.display()))?;
                (path.display().to_string(), Box::new(BufReader::with_capacity(64 * 1024, file)))
            }
        };
        Ok(Self { name, reader, undecoded: Vec::new(), unfinished: String::new(), line: 1, is_at_start: true })
    }

    pub fn read(&mut self) -> Result<Option<String>, String> {
        while let Some(text) = self.decode()? {
            let (words, rest) = text.split_at(text.rfind(char::is_whitespace).unwrap_or(0));
            if rest.starts_with(char::is_whitespace) {
                return Ok(Some(std::mem::replace(&mut self.unfinished, rest.into()) + words));
            }
            self.unfinished += rest;
        }
        Ok(Some(std::mem::take(&mut self.unfinished)).filter(|last| !last.is_empty()))
    }

    /// The next whole characters, without a byte order mark.
    fn decode(&mut self) -> Result<Option<String>, String> {
        let read = self.reader.by_ref().take(PIECE_LEN).read_to_end(&mut self.undecoded);
        let is_at_end = read.map_err(|error| format!("cannot read {}: {error}", self.name))? == 0;
        let Some(chunk) = self.undecoded.utf8_chunks().next() else { return Ok(None) };
        // UTF-16 of plain letters is valid UTF-8, and gives itself away only by its zero bytes.
        let text = chunk.valid().split('\0').next().unwrap_or_default();
        self.line += text.matches('\n').count();
        let rest = &self.undecoded[text.len()..];
        let may_go_on = !is_at_end && std::str::from_utf8(rest).is_err_and(|error| error.error_len().is_none());
        if let Some(byte) = rest.first().filter(|&&byte| byte == 0 || !may_go_on) {
            let (name, line) = (&self.name, self.line);
            let hint = if matches!(rest, [0, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) { " (UTF-16?)" } else { "" };
            return Err(format!(
                "{name} is not UTF-8 text{hint}: line {line} has the byte {byte:#04x}; save it as UTF-8"
            ));
        }
        let (len, bom) = (text.len(), text.strip_prefix('\u{feff}').filter(|_| self.is_at_start));
        let text = bom.unwrap_or(text).to_owned();
        self.undecoded.drain(..len);
        self.is_at_start = false;
        Ok(Some(text))
    }
}
