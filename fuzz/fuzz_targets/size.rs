#![no_main]

use whyoom_trace::Bytes;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(size @ Bytes(..0x1000_0000_0000_0000)) = text.parse() {
        let printed: Bytes = size.to_string().parse().unwrap();
        assert!(printed.0.abs_diff(size.0) <= size.0 / 100);
    }
});
