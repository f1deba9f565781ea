#![no_main]

use whyoom_trace::Fact;

/// One of each version of the stored workload.
const FIXTURES: [&[u8]; 2] = [
    include_bytes!("../../tests/fixtures/v2/projected.whyoom"),
    include_bytes!("../../tests/fixtures/v2/workload.whyoom"),
];

// Each three bytes of input change a real stored workload: two give an offset in it, and the
// third the new byte there.
libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    let mut trace = whyoom_trace::open(FIXTURES[edits.len() % 2].to_vec()).unwrap();
    for fact in &mut trace.facts {
        if let Fact::Projection(bytes) | Fact::Workload { bytes, .. } = fact {
            for edit in edits.chunks_exact(3) {
                let place = usize::from(u16::from_le_bytes([edit[0], edit[1]])) % bytes.len();
                bytes[place] = edit[2];
            }
        }
    }
    whyoom_fuzz::exercise(&trace.to_bytes());
});
