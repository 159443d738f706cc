#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(taskwire_fuzz::targets::server_session(input)));
