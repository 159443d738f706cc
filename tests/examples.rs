//! The examples as a user runs them: their help, their input, and output that is closed or full.
//!
//! A plain `cargo test` builds them. Before `cargo test --test examples`, run `cargo build --examples`.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::{env, fs};

const EXAMPLES: [&str; 7] =
    ["exchange", "per_core_engine", "recovery", "tokio_engine", "tokio_reactor", "window_count", "word_count"];
const ARRIVED: &str = "all arrived: counts and checksums match\n";

/// With nothing piped in.
fn example(name: &str, arguments: &[&str]) -> Command {
    let folder = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples");
    let program = folder.join(name).with_extension(env::consts::EXE_EXTENSION);
    assert!(program.exists(), "{program:?} is missing: run `cargo build --examples`");
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    command
}

/// The exit status, standard output and standard error.
fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, err)
}

fn piped(bytes: &[u8]) -> io::PipeReader {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(bytes).unwrap();
    reader
}

/// A pipe whose reader has gone.
fn closed() -> io::PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn each_has_a_help_and_refuses_what_it_does_not_know() {
    for name in EXAMPLES {
        for flag in ["-h", "--help"] {
            let (status, out, err) = run(&mut example(name, &[flag]));
            assert!(status == 0 && err.is_empty() && out.find(&format!("Usage: {name}")) > Some(40), "{out}{err}");
        }
        let (status, out, err) = run(&mut example(name, &["--bogus"]));
        assert!(status == 2 && out.is_empty() && err.contains("'--bogus'"), "{out}{err}");
        assert_eq!(run(example(name, &["--bogus"]).stderr(closed())).0, 2);
    }
}

#[test]
fn closed_output_is_no_failure() {
    for (name, arguments) in [("exchange", &["-"][..]), ("recovery", &["7", "1"]), ("tokio_reactor", &[])] {
        for arguments in [arguments, &["--help"]] {
            assert_eq!(run(example(name, arguments).stdout(closed()).stderr(closed())).0, 0, "{name} {arguments:?}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn full_output_is_an_error_that_names_the_cause() {
    let full = || fs::File::create("/dev/full").unwrap();
    let helps = EXAMPLES.map(|name| (name, &["--help"][..]));
    let runs = [("exchange", &["-"][..]), ("recovery", &[]), ("tokio_engine", &[]), ("tokio_reactor", &[])];
    for (name, arguments) in helps.into_iter().chain(runs) {
        let (status, _, err) = run(example(name, arguments).stdout(full()));
        assert!(status == 1 && err.starts_with(&format!("{name}: cannot write the output: No space")), "{err}");
    }
    assert_eq!(run(example("exchange", &["no such file"]).stderr(full())).0, 1);
}

#[test]
fn exchange_reads_a_file_a_dash_and_a_pipe_alike() {
    const TEXT: &[u8] = b"one\r\n\n\xff three";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, TEXT).unwrap();
    for (arguments, input, sent) in [
        (&[file.path().to_str().unwrap()][..], Stdio::from(piped(b"not this")), "3 lines (13 bytes)"),
        (&["-"], piped(TEXT).into(), "3 lines (13 bytes)"),
        (&[], piped(TEXT).into(), "3 lines (13 bytes)"),
        (&["--protocol=native"], file.reopen().unwrap().into(), "3 lines (13 bytes)"),
        (&[], piped(b"").into(), "0 lines (0 bytes)"),
    ] {
        let (status, out, err) = run(example("exchange", arguments).stdin(input));
        assert!(status == 0 && out.contains(&format!("sent {sent}")) && out.ends_with(ARRIVED), "{out}{err}");
    }
    let (status, _, err) = run(&mut example("exchange", &["no such file"]));
    assert!(status == 1 && err.starts_with("exchange: cannot open no such file: "), "{err}");
}

#[test]
fn exchange_listens_and_sends_with_the_protocol_anywhere_on_the_line() {
    let mut command = example("exchange", &["--protocol", "native", "listen", "127.0.0.1:0"]);
    let mut listener = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(listener.stdout.take().unwrap()).lines().map(Result::unwrap);
    let greeting = lines.next().unwrap();
    let address = greeting.strip_prefix("listening on ").unwrap();
    let (status, out, err) = run(example("exchange", &["send", address, "--protocol=native"]).stdin(piped(b"a\nb\n")));
    if status != 0 {
        listener.kill().unwrap();
    }
    assert!(listener.wait().unwrap().success() && out.starts_with("sent 2 lines"), "{out}{err}");
    assert_eq!(lines.last().unwrap(), ARRIVED.trim_end());
}

#[test]
fn window_count_is_exact_after_each_of_its_workers_is_killed() {
    let (status, out, err) = run(&mut example("window_count", &[]));
    assert!(status == 0 && err.ends_with("exact, after 3 kills\n"), "{out}{err}");
    assert!((0..3).all(|worker| err.contains(&format!("killing worker {worker}"))), "{err}");
    assert!(err.contains("the tasks start from checkpoint"), "{err}");
    let views = out.lines().map(|row| row.rsplit('\t').next().unwrap().parse::<u64>().unwrap());
    assert_eq!((out.lines().count(), views.sum()), (20, 300_000));
}

#[test]
fn word_count_reads_a_file_a_dash_and_a_pipe_alike() {
    const TEXT: &[u8] = b"\xef\xbb\xbfto be\r\nor not to be";
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, TEXT).unwrap();
    for arguments in [&[file.path().to_str().unwrap()][..], &["-", "--workers=3"], &[]] {
        let (status, out, err) = run(example("word_count", arguments).stdin(piped(TEXT)));
        assert_eq!((status, &*out), (0, "2\tbe\n2\tto\n1\tnot\n1\tor\n"), "{err}");
    }
}

#[cfg(unix)]
#[test]
fn word_count_with_few_descriptors_succeeds_or_names_the_cause() {
    let program = example("word_count", &[]).get_program().to_owned();
    // The last is enough even if every connection is in the middle of its move to shared memory.
    let statuses = Vec::from_iter((6..60).step_by(4).chain([128]).map(|limit| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" --workers 4"#)]).arg(&program);
        let (status, _, err) = run(shell.stdin(Stdio::null()));
        assert!(status == 0 || err.contains("Too many open files"), "with {limit}: {err}");
        status
    }));
    assert_eq!((statuses[0], statuses[statuses.len() - 1]), (1, 0));
}
