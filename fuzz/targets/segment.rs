//! Records and control words of a shared-memory segment that is in use.
#![no_main]

#[path = "../../shm_backend/tests/lanes/vandal.rs"]
mod vandal;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    vandal::vandalise(script);
});
