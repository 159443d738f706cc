//! Counts what each transport copies in user space, by standing in for the C library's `memcpy` and `memmove`.
//!
//! That slows every copy, so it is a program of its own. It needs glibc.

use std::ffi::c_void;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use taskwire_arrow_bench::{Contents, SIZES, Table, Transport};

/// Smaller copies are mostly moves of Rust values. No buffer of a batch of 1,024 rows is as small.
const SMALLEST: usize = 1024;
const PASSES: usize = 8;

/// The memory of the tables' buffers, in order.
static SOURCES: OnceLock<Vec<Range<usize>>> = OnceLock::new();
static FROM_SOURCES: AtomicUsize = AtomicUsize::new(0);
static FROM_ELSEWHERE: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn __memmove_chk(to: *mut c_void, from: *const c_void, len: usize, room: usize) -> *mut c_void;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    // SAFETY: `memmove` asks less of its caller.
    unsafe { memmove(to, from, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    if let Some(sources) = SOURCES.get() {
        let after = sources.partition_point(|source| source.end <= from.addr());
        if sources.get(after).is_some_and(|source| source.contains(&from.addr())) {
            FROM_SOURCES.fetch_add(len, Relaxed);
        } else if len >= SMALLEST {
            FROM_ELSEWHERE.fetch_add(len, Relaxed);
        }
    }
    // SAFETY: it is `memmove` with a check of `room`. Hiding that keeps the compiler from calling this function again.
    unsafe { __memmove_chk(to, from, len, std::hint::black_box(len)) }
}

fn main() -> io::Result<()> {
    let tables = SIZES.map(|size| Table::new(size, Contents::Lineitem));
    let buffers = tables.iter().flat_map(|table| table.batches.iter()).flat_map(Table::buffers);
    let mut sources: Vec<_> =
        buffers.map(|buffer| buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len()).collect();
    sources.sort_by_key(|source| source.start);
    SOURCES.get_or_init(|| sources);

    writeln!(io::stdout(), "Bytes copied for each byte of the table: out of its buffers, and anywhere else")?;
    for (size, table) in SIZES.iter().zip(&tables) {
        writeln!(io::stdout(), "  {size} rows in a batch")?;
        let ways = [
            Transport::Taskwire,
            Transport::Flight { threads: 1, window_mib: 16 },
            Transport::BareBuffered,
            Transport::BareDirect,
        ];
        for way in ways {
            let in_place = way.run(table, PASSES).in_place;
            let sent = (table.bytes() * (PASSES + 1)) as f64;
            let [out, other] = [&FROM_SOURCES, &FROM_ELSEWHERE].map(|copied| copied.swap(0, Relaxed) as f64 / sent);
            let in_place = in_place.map(|share| format!("   {:.2}% of the batches decoded in place", share * 100.0));
            writeln!(
                io::stdout(),
                "    {:40}{out:8.4}{other:8.4}{}",
                format!("{way:?}"),
                in_place.unwrap_or_default()
            )?;
        }
    }
    Ok(())
}
