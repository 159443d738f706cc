//! Counts page views for each minute of event time, in several processes, and is exact although they are killed.
//!
//! ```sh
//! cargo run --example window_count
//! cargo run --example window_count -- --workers 4 --kills 10
//! ```
//!
//! The supervisor starts this program again for each worker. Read `topology.rs` first, and then `worker.rs`: they are
//! the parts that use taskwire.

mod process;
mod supervisor;
#[path = "../support/mod.rs"]
mod support;
mod topology;
mod views;
mod worker;

use clap::{Arg, ArgMatches, Command, value_parser};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use support::{Result, value};

const ABOUT: &str = "\
Counts made-up page views for each minute of event time in several processes, kills each in turn, and checks that the
counts are exact.

Standard output gets `minute<TAB>page<TAB>views`. The checkpoints lie in a temporary folder.";

fn main() -> ExitCode {
    let option = |name: &'static str, default, range| {
        Arg::new(name).long(name).value_name("N").default_value(default).value_parser(value_parser!(u64).range(range))
    };
    let worker = Command::new("worker")
        .hide(true)
        .arg(Arg::new("INDEX").required(true).value_parser(value_parser!(usize)))
        .arg(Arg::new("ADDRESS").required(true).value_parser(value_parser!(SocketAddr)))
        .arg(Arg::new("FOLDER").required(true).value_parser(value_parser!(PathBuf)));
    let command = Command::new("window_count")
        .about(ABOUT)
        .disable_help_subcommand(true)
        .arg(option("workers", "3", 1..=16).help("How many processes run the topology"))
        .arg(option("kills", "3", 0..=1000).help("How many times a worker is killed"))
        .subcommand(worker);
    support::run(command, run)
}

fn run(arguments: &ArgMatches) -> Result {
    match arguments.subcommand() {
        Some((_, own)) => worker::run(value(own, "INDEX"), value(own, "ADDRESS"), &value::<PathBuf>(own, "FOLDER")),
        None => supervisor::run(value::<u64>(arguments, "workers") as usize, value(arguments, "kills")),
    }
}
