//! Host files as editors save them.

use crate::job;
use crate::launch::{self, Reservation};
use crate::support::wait_until;
use std::path::Path;
use std::{fs, process, thread};

/// Runs the first `started` of two processes from a host file with this text, in which `A` and `B` are addresses.
fn run(text: &str, started: usize) -> Result<(), String> {
    let ports = Reservation::several(2);
    let addresses = launch::addresses(&ports);
    let name = format!("hosts-{}-{}", process::id(), ports[0].address.port());
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&file, text.replace('A', &addresses[0]).replace('B', &addresses[1])).unwrap();
    let start = |process: usize| {
        let args = ["job", "-n", "2", "-p", &process.to_string(), "-h", file.to_str().unwrap()].map(String::from);
        thread::spawn(|| taskwire_timely::execute_from_args(args.into_iter(), job::checked)?.join().remove(0))
    };
    let processes: Vec<_> = (0..started).map(start).collect();
    wait_until("the job ends", || processes.iter().all(|process| process.is_finished()));
    fs::remove_file(file).unwrap();
    processes.into_iter().try_for_each(|process| process.join().unwrap())
}

#[test]
fn line_endings_a_byte_order_mark_and_spaces_make_no_difference() {
    for text in ["A\nB", "\u{feff}A\r\nB\r\n", "\u{feff} A\t\n\u{a0}B \n\n\n"] {
        assert_eq!(run(text, 2), Ok(()), "{text:?}");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_said_to_be_the_host_file() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("hosts-{}-utf-16", process::id()));
    let refusal = || {
        let args = ["job", "-n", "2", "-h", file.to_str().unwrap()].map(String::from);
        taskwire_timely::execute_from_args(args.into_iter(), |_| ()).err().unwrap().to_string()
    };
    fs::write(&file, b"\xff\xfe1\0").unwrap();
    let undecodable = refusal();
    fs::remove_file(&file).unwrap();
    for error in [undecodable, refusal()] {
        assert!(error.contains("cannot read the host file"), "{error}");
    }
}

#[test]
fn a_line_without_an_address_is_named() {
    for (text, complaint) in [
        ("A\n\nB\n", "process 1 has no address: line 2 of the host list is blank"),
        ("\u{feff} \r\nA\r\nB\r\n", "process 0 has no address: line 1 of the host list is blank"),
        ("A\n#old:2101\nB\n", "line 2 of the host list is a comment"),
        ("hosts\nA\nB\n", "`hosts`: expected `host:port` (line 1 of the host list, for process 0)"),
        ("A\nB # the second\n", "(line 2 of the host list, for process 1)"),
    ] {
        let error = run(text, 1).unwrap_err();
        assert!(error.contains(complaint), "{text:?}: {error}");
    }
}
