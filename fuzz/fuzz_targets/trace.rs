#![no_main]

// The input is either a whole file, or its parts in order: a version, the number of events, the
// length of the facts, the facts, and a span.
libfuzzer_sys::fuzz_target!(|data: &[u8]| match *data {
    [0x89, b'W', ..] => whyoom_fuzz::exercise(data),
    [version, a, b, c, d, ref sections @ ..] => {
        let length = usize::from(u16::from_le_bytes([c, d])).min(sections.len());
        let (facts, span) = sections.split_at(length);
        whyoom_fuzz::exercise(&whyoom_fuzz::wrap(
            version,
            facts,
            u16::from_le_bytes([a, b]).into(),
            span,
        ));
    }
    _ => {}
});
