//! The example's topology against a plain count.

#[path = "../../examples/word_count/text.rs"]
#[expect(dead_code, reason = "only the program reads standard input")]
mod text;
#[path = "../../examples/word_count/topology.rs"]
mod topology;

use crate::kit::*;
use crate::support::proxy::{Direction, Faults};
use crate::support::{KIB, wait_until};
use std::collections::BTreeMap;
use taskwire::ClientConfig;
use taskwire::harness::WorkerConfig;
use text::{Pieces, Source};

fn text_of(len: usize) -> String {
    let (mut rng, mut text) = (fastrand::Rng::with_seed(1), String::new());
    while text.len() < len {
        let rarity = rng.u32(1..2000);
        text += ["w", "W", "größe", "語", "🦀"][rng.usize(..5)];
        text += &rng.u32(..rarity).to_string();
        text += [" ", " ", "\n", "\r\n", "\t ", "\u{3000}"][rng.usize(..6)];
    }
    text
}

fn plain_count(text: &str) -> Vec<(String, u64)> {
    let mut counts = BTreeMap::new();
    text.split_whitespace().for_each(|word| *counts.entry(word.to_owned()).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts
}

fn count(source: Source, workers: usize) -> Result<Vec<(String, u64)>, String> {
    let (topology, counts) = topology::build(source, workers).unwrap();
    outcome(&topology.start(workers).unwrap()).map(|_| counts.ranked()).map_err(|error| error.to_string())
}

#[test]
fn it_equals_a_plain_count_on_one_two_and_four_workers() {
    let text = text_of(300 * KIB);
    let expected = plain_count(&text);
    for workers in [1, 2, 4] {
        assert!(count(Source::Memory(text.as_bytes().into()), workers).unwrap() == expected, "on {workers} workers");
    }
}

#[test]
fn it_is_exact_while_the_links_between_workers_keep_being_cut() {
    let text = text_of(1024 * KIB);
    let (topology, counts) = topology::build(Source::Memory(text.as_bytes().into()), 3).unwrap();
    let client = ClientConfig::new().redial(MILLISECOND, 5 * MILLISECOND);
    let config = WorkerConfig::new().client(client);
    let cut_at = |offset| Faults { cut_at: Some(offset), ..Faults::default() };
    let mut cuts = [20_000; 3];
    let (workers, proxies) = start_with_faults(&topology, 3, &config, cut_at(cuts[0]));
    let mut rng = fastrand::Rng::with_seed(2);
    wait_until("the count is done", || {
        for (proxy, cut) in proxies.iter().zip(&mut cuts) {
            let read = proxy.bytes_read(Direction::ToServer);
            if read > *cut {
                *cut = read + rng.u64(1..150_000);
                proxy.set_faults(Direction::ToServer, cut_at(*cut));
            }
        }
        workers.iter().all(|worker| worker.has_ended())
    });
    workers.iter().for_each(|worker| drop(worker.wait().unwrap()));
    assert!(counts.ranked() == plain_count(&text));
    let connections: u64 = proxies.iter().map(|proxy| proxy.connections_accepted()).sum();
    assert!(connections > 6, "no link was cut");
}

#[test]
fn a_byte_order_mark_or_a_missing_last_newline_changes_nothing() {
    let long = format!("a {}", "x".repeat(5000));
    for (text, same) in [("\u{feff}b a\r\nb\r\n", "b a b"), ("", ""), ("\u{feff}", ""), (&long, &long)] {
        assert_eq!(count(Source::Memory(text.as_bytes().into()), 1).unwrap(), plain_count(same));
    }
}

#[test]
fn a_text_without_line_breaks_is_still_read_in_small_pieces() {
    let mut pieces = Pieces::open(&Source::Memory("word ".repeat(100_000).into_bytes().into())).unwrap();
    let lengths = Vec::from_iter(std::iter::from_fn(|| pieces.read().unwrap()).map(|piece| piece.len()));
    assert!(lengths.iter().sum::<usize>() == 500_000 && lengths.iter().all(|&len| len < 16 * KIB));
}

#[test]
fn a_file_that_is_missing_or_not_utf8_is_refused_with_the_cause() {
    let error = count(Source::File("no-such-file".into()), 2).unwrap_err();
    assert!(error.contains("cannot open no-such-file: "), "{error}");
    let late = [&b"fine\n".repeat(1000)[..], b"caf\xe9 au lait"].concat();
    for (bytes, cause) in [
        (&late[..], "not UTF-8 text: line 1001 has the byte 0xe9"),
        (b"cut \xe8\xaa", "not UTF-8 text: line 1 has the byte 0xe8"),
        (b"\xff\xfea\0", "not UTF-8 text (UTF-16?): line 1"),
        (b"a\0b\0", "not UTF-8 text (UTF-16?): line 1"),
    ] {
        let error = count(Source::Memory(bytes.into()), 2).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
