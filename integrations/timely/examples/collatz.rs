//! Finds the numbers below 100,000 with the longest Collatz sequences, with an exchange at every step.
//!
//! It takes timely's arguments. Run it alone, or as `collatz -n 2 -p 0` and `collatz -n 2 -p 1`.

use std::process::ExitCode;
use timely::dataflow::operators::vec::{Filter, Map};
use timely::dataflow::operators::{Concat, ConnectLoop, Exchange, Feedback, Inspect, ToStream};

const LONG: u32 = 330;

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("collatz: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<(), String> {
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
                .inspect(|(start, _, steps)| println!("{start} takes {steps} steps"));
        });
    })?;
    // A worker's panic has printed its own message.
    guards.join().into_iter().try_for_each(|outcome| outcome.map_err(|_| "a worker has failed".into()))
}
