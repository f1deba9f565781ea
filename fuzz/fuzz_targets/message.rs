#![no_main]

use whyoom_report::{Format, explain::Explanation};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(explanation) = Explanation::new(&whyoom_trace::text::decode(data)) {
        assert!(explanation.reserved.is_none() || explanation.reserved >= explanation.allocated);
        explanation.render(Format::Text);
    }
});
