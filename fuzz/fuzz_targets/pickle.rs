#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| whyoom_fuzz::exercise(&[b"\x80\x04", data].concat()));
