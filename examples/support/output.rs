//! Printing that does not panic, as `println!` does when the output is closed or the disk is full.

use super::Result;
use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

/// `println!` that returns a `Result`. See [`print_lines`].
macro_rules! say {
    ($($format:tt)*) => {
        $crate::support::print_lines([format!($($format)*)])
    };
}

/// `eprintln!` that ignores a failure, since there is nowhere left to report it.
macro_rules! note {
    ($($format:tt)*) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($format)*) + "\n").as_bytes())
    };
}

pub(crate) use {note, say};

/// Writes to standard output. It is no error if the reader has gone, as `head` does once it has enough: the example
/// then finishes its work, and its exit status still says how that went.
pub fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> Result {
    let mut out = BufWriter::new(io::stdout().lock());
    match lines.into_iter().try_for_each(|line| writeln!(out, "{line}")).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}").into()),
        _ => Ok(()),
    }
}
