//! Engine frames, into a context with operations under way.
#![no_main]

#[path = "../../engine/tests/model/frame_fuzzer.rs"]
mod frame_fuzzer;
#[path = "../../engine/tests/model/support.rs"]
#[expect(dead_code, reason = "the model tests use the rest")]
mod support;

// A seed, then frames that each follow their length in units of 4 bytes.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&seed, mut rest)) = input.split_first() else { return };
    let frames = std::iter::from_fn(|| {
        let len = 4 * usize::from(*rest.split_off_first()?);
        rest.split_off(..len.min(rest.len()))
    });
    frame_fuzzer::feed(seed.into(), frames);
});
