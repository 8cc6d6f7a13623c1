//! Records and control words of a shared-memory segment that is in use.
#![no_main]

#[path = "../../shm_backend/tests/fifos/segment_fuzzer.rs"]
mod segment_fuzzer;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    segment_fuzzer::corrupt(script);
});
