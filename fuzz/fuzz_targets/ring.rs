#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| taskwire_fuzz::targets::ring(input));
