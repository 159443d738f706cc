//! What the examples share: the command line, the input and the output. None of it is needed to use taskwire.
#![allow(dead_code, unused_imports, unused_macros, reason = "each example uses its own part")]

mod input;
pub mod output;

pub use input::Input;
pub(crate) use output::{note, print_lines, say};

use clap::{ArgMatches, Command};
use std::process::ExitCode;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Parses the command line and runs `example`. The exit status is 1 if that fails, and 2 for wrong arguments.
pub fn run(command: Command, example: impl FnOnce(&ArgMatches) -> Result) -> ExitCode {
    let name = command.get_name().to_owned();
    let outcome = match command.try_get_matches() {
        Ok(arguments) => example(&arguments),
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => say!("{}", help.to_string().trim_end()),
    };
    outcome.inspect_err(|error| note!("{name}: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// The value of an argument that is required or has a default.
pub fn value<T: Clone + Send + Sync + 'static>(arguments: &ArgMatches, name: &str) -> T {
    arguments.get_one(name).cloned().expect("the argument is required or has a default")
}
