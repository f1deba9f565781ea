#![no_main]

use whyoom_trace::without_free_text;

libfuzzer_sys::fuzz_target!(|line: &str| {
    let shared = without_free_text(line);
    assert!(!shared.contains('#'));
    // Nothing but the blank stands between quotes.
    assert!(shared.split(['"', '\'']).skip(1).step_by(2).all(|text| ["", "…"].contains(&text)));
});
