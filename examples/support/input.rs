//! The argument `FILE`, and standard input in its place.

use super::{Result, note};
use clap::{Arg, ArgMatches, value_parser};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

const FILE: &str = "FILE";

/// Where the user's data comes from. It displays as its name in a message.
#[derive(Clone, Debug)]
pub enum Input {
    File(PathBuf),
    Stdin,
}

impl Input {
    /// The optional argument. `content` says what the file holds, and `otherwise` what is used without any input.
    pub fn argument(content: &str, otherwise: &str) -> Arg {
        let help = format!("{content}, or - for standard input\n[default: piped input, or else {otherwise}]");
        Arg::new(FILE).value_parser(value_parser!(PathBuf)).help(help)
    }

    /// `None` if the user has neither named a file nor piped anything in.
    pub fn chosen(arguments: &ArgMatches) -> Option<Self> {
        match arguments.get_one::<PathBuf>(FILE) {
            Some(path) if path.as_os_str() == "-" => Some(Self::Stdin),
            Some(path) => Some(Self::File(path.clone())),
            None if is_piped() => {
                // A script may pass on a pipe that nobody writes to, and the wait would be a mystery.
                note!("reading standard input");
                Some(Self::Stdin)
            }
            None => None,
        }
    }

    pub fn open(&self) -> Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::File(path) => Box::new(File::open(path).map_err(|error| format!("cannot open {self}: {error}"))?),
            Self::Stdin => Box::new(io::stdin()),
        })
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdin => f.write_str("standard input"),
        }
    }
}

/// A terminal is no input, and neither is the `/dev/null` that a service or a script is given.
#[cfg(unix)]
fn is_piped() -> bool {
    use std::os::{fd::AsFd, unix::fs::FileTypeExt};
    let metadata = io::stdin().as_fd().try_clone_to_owned().and_then(|stdin| File::from(stdin).metadata());
    metadata.is_ok_and(|metadata| !metadata.file_type().is_char_device())
}

#[cfg(not(unix))]
fn is_piped() -> bool {
    !io::IsTerminal::is_terminal(&io::stdin())
}
