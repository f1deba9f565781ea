#![no_main]

use whyoom_report::{Format, explain::Explanation};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(explanation) = Explanation::new(&whyoom_trace::text::decode(data)) {
        let figures = explanation.figures;
        assert!(figures.reserved.is_none() || figures.reserved >= figures.allocated);
        assert!(!explanation.remedies.is_empty());
        explanation.render(Format::Text);
    }
});
