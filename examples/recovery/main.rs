//! A job that counts keyed records exactly, although its processes are killed.
//!
//! ```sh
//! cargo run --example recovery          # ten kills and two rescales, from a random seed
//! cargo run --example recovery -- 7 30  # seed 7, thirty kills
//! ```
//!
//! The supervisor starts this program again for each worker. Read `worker.rs` first: it is the part that uses taskwire.

mod input;
mod messages;
mod process;
mod store;
mod supervisor;
#[path = "../support/mod.rs"]
mod support;
mod worker;

use clap::{Arg, ArgMatches, Command, value_parser};
use std::path::PathBuf;
use std::process::ExitCode;
use support::{Result, value};

const ABOUT: &str = "\
Counts keyed records in several processes, kills one at random again and again, and checks that the counts are exact.

The job goes from three workers to four and then to two. Its checkpoints lie in a temporary folder.";

fn main() -> ExitCode {
    let number = |name| Arg::new(name).value_parser(value_parser!(u64));
    let worker = Command::new("worker")
        .hide(true)
        .arg(Arg::new("INDEX").required(true).value_parser(value_parser!(usize)))
        .arg(Arg::new("FOLDER").required(true).value_parser(value_parser!(PathBuf)));
    let command = Command::new("recovery")
        .about(ABOUT)
        .disable_help_subcommand(true)
        .arg(number("SEED").help("Decides who is killed, and when [default: a random one]"))
        .arg(number("KILLS").default_value("10").help("How many times a worker is killed"))
        .subcommand(worker);
    support::run(command, run)
}

fn run(arguments: &ArgMatches) -> Result {
    if let Some(("worker", arguments)) = arguments.subcommand() {
        return worker::run(value(arguments, "INDEX"), &store::Store::at(value(arguments, "FOLDER")));
    }
    let seed = arguments.get_one("SEED").copied().unwrap_or_else(|| fastrand::u64(..1_000_000));
    supervisor::run(seed, value(arguments, "KILLS"))
}
