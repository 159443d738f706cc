#![no_main]

#[path = "../../tests/arrow/fuzzed.rs"]
mod fuzzed;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    fuzzed::receive(stream);
});
