//! Finds the numbers below 100,000 with the longest Collatz sequences, with an exchange at every step.
//!
//! It takes timely's arguments. Run it alone, or as `collatz -n 2 -p 0` and `collatz -n 2 -p 1`.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::sync::OnceLock;
use timely::dataflow::operators::vec::{Filter, Map};
use timely::dataflow::operators::{Concat, ConnectLoop, Exchange, Feedback, Inspect, ToStream};

const LONG: u32 = 330;

const ABOUT: &str = "\
Finds the numbers below 100,000 with the longest Collatz sequences, on timely with taskwire between the processes.

Usage: collatz [OPTIONS]

Run it alone, or as `collatz -n 2 -p 0` and `collatz -n 2 -p 1`. Without a host file, the processes listen on
localhost, from port 2101 upward.";

/// The first failure to print. A worker has to go on all the same, since its peers depend on it.
static OUTPUT_FAILURE: OnceLock<io::Error> = OnceLock::new();

fn main() -> ExitCode {
    let outcome = run().and_then(|()| match OUTPUT_FAILURE.get() {
        // A reader that has gone, as `head` does, has all that it wants.
        Some(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}")),
        _ => Ok(()),
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    _ = writeln!(io::stderr(), "collatz: {error}");
    ExitCode::FAILURE
}

fn say(line: &str) {
    _ = writeln!(io::stdout(), "{line}").map_err(|error| OUTPUT_FAILURE.set(error));
}

fn run() -> Result<(), String> {
    // Timely has no help of its own, and ignores what is not an option.
    let mut options = getopts::Options::new();
    timely::Config::install_options(options.optflag("", "help", "print this help"));
    let arguments = options.parse(std::env::args_os().skip(1)).map_err(|error| format!("{error}; try --help"))?;
    if arguments.opt_present("help") {
        say(options.usage(ABOUT).trim_end());
        return Ok(());
    }
    if let Some(stray) = arguments.free.first() {
        return Err(format!("unexpected argument {stray:?}; try --help"));
    }

    // The only line that differs from a job on timely's own TCP.
    let guards = taskwire_timely::execute_from_args(std::env::args(), |worker| {
        let starts = (2 + worker.index() as u64..100_000).step_by(worker.peers());
        worker.dataflow::<u64, _, _>(|scope| {
            let (back, again) = scope.feedback(1);
            let stepped = starts
                .map(|start| (start, start, 0))
                .to_stream(scope)
                .concat(again)
                .exchange(|&(_, now, _)| now / 2)
                .map(|(start, now, steps)| (start, if now % 2 == 0 { now / 2 } else { 3 * now + 1 }, steps + 1));
            stepped.clone().filter(|&(_, now, _)| now != 1).connect_loop(back);
            stepped
                .filter(|&(_, now, steps)| now == 1 && steps >= LONG)
                .inspect(|(start, _, steps)| say(&format!("{start} takes {steps} steps")));
        });
    })?;
    // A worker's panic has printed its own message.
    guards.join().into_iter().try_for_each(|outcome| outcome.map_err(|_| "a worker has failed".into()))
}
