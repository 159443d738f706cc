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
mod worker;

use std::process::ExitCode;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[String]) -> Result<()> {
    let number = |text: &String| text.parse::<u64>().map_err(|_| format!("{text:?} is not a number"));
    match arguments {
        [role, index, folder] if role == "worker" => worker::run(index.parse()?, &store::Store::at(folder.into())),
        [] => supervisor::run(fastrand::u64(..1_000_000), 10),
        [seed] => supervisor::run(number(seed)?, 10),
        [seed, kills] => supervisor::run(number(seed)?, number(kills)?),
        _ => Err("usage: recovery [SEED [KILLS]]".into()),
    }
}
