#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| whyoom_fuzz::exercise(&[b"{", data].concat()));
