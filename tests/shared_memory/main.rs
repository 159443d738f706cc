//! Sessions within one host. These tests count the process's mappings and descriptors, so they take turns.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod kills;
mod paths;
mod soak;

use std::sync::{Mutex, MutexGuard, PoisonError};
use support::wait_until;
use taskwire::{ClientConfig, LinkConfig, ServerConfig};

fn link() -> LinkConfig {
    LinkConfig::new().shared_memory(true)
}

fn client_config() -> ClientConfig {
    ClientConfig::new().link(link())
}

fn server_config() -> ServerConfig {
    ServerConfig::new().link(link())
}

/// The bytes of all rings that this process has mapped.
fn mapped() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let lengths = maps.lines().filter(|line| line.contains("/memfd:taskwire")).map(|line| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        let start = ends.next().unwrap();
        ends.next().unwrap() - start
    });
    lengths.sum()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// Has the process to itself, and checks at its end that the test has left nothing.
struct Alone {
    descriptors: usize,
    _turn: MutexGuard<'static, ()>,
}

fn alone() -> Alone {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Alone { descriptors: descriptors(), _turn: turn }
}

impl Drop for Alone {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            wait_until("no mapping or descriptor is left", || mapped() == 0 && descriptors() <= self.descriptors);
        }
    }
}
