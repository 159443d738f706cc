//! Counts the words of a text on several workers.
//!
//! ```text
//! cargo run --release --example word_count -- [FILE] [--workers N]
//! ```
//!
//! Words are split on whitespace, and case is kept. Standard output gets `count<TAB>word`, the most frequent first and
//! ties by word. Standard error gets the progress and a table of the tasks' metrics.

#[path = "../support/mod.rs"]
mod support;
mod text;
mod topology;

use clap::{Arg, ArgMatches, Command, value_parser};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use support::{Input, note, print_lines, value};
use taskwire::harness::{RunError, Running, TaskReport};
use text::Source;

const ABOUT: &str = "\
Counts the words of a text with a spout and two bolts, on several workers in this process.

Standard output gets `count<TAB>word`, the most frequent first. Standard error gets a table of the tasks' metrics.";

const BUILT_IN_TEXT: &str = "\
a spout reads the text and a bolt splits the text
the words cross the wire to the bolt that counts the words
and no word is lost on the wire
";

fn main() -> ExitCode {
    let workers = Arg::new("workers").long("workers").value_name("N").default_value("2");
    let command = Command::new("word_count")
        .about(ABOUT)
        .arg(Input::argument("A text in UTF-8", "a built-in text"))
        .arg(workers.value_parser(value_parser!(u8).range(1..=32)).help("How many workers count"));
    support::run(command, run)
}

fn run(arguments: &ArgMatches) -> support::Result {
    let source = match Input::chosen(arguments) {
        Some(Input::File(path)) => Source::File(path),
        Some(Input::Stdin) => Source::Stdin,
        None => Source::Memory(BUILT_IN_TEXT.as_bytes().into()),
    };
    let workers = value::<u8>(arguments, "workers").into();
    let (topology, counts) = topology::build(source, workers)?;
    let tasks = wait_with_progress(&topology.start(workers)?).map_err(|error| match error {
        // What is wrong with a file says enough without the name of the task that found it.
        RunError::Task { cause, .. } => cause.to_string(),
        other => other.to_string(),
    })?;
    print_metrics(&tasks);
    print_lines(counts.ranked().iter().map(|(word, count)| format!("{count}\t{word}")))
}

fn wait_with_progress(running: &Running) -> Result<Vec<TaskReport>, RunError> {
    let (ending, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout) {
                note!("{} words so far", words_counted(&running.tasks()));
            }
        });
        let outcome = running.wait();
        drop(ending);
        outcome
    })
}

fn words_counted(tasks: &[TaskReport]) -> u64 {
    tasks.iter().filter(|it| it.task.component() == topology::COUNTER).map(|it| it.metrics.executed).sum()
}

fn print_metrics(tasks: &[TaskReport]) {
    note!("{} words in all", words_counted(tasks));
    note!("task       worker    emitted   executed    execute  serialize deserialize    blocked");
    for TaskReport { task, worker, metrics, .. } in tasks {
        note!(
            "{task:<10} {worker:>6} {:>10} {:>10} {:>10.1?} {:>10.1?} {:>11.1?} {:>10.1?}",
            metrics.emitted,
            metrics.executed,
            metrics.execute_time,
            metrics.serialize_time,
            metrics.deserialize_time,
            metrics.blocked_time,
        );
    }
}
