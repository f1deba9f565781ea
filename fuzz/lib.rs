//! What the fuzz targets share. `./run fuzz` runs them.

#[path = "../analysis/report/tests/exercise/mod.rs"]
mod exercise;

pub fn exercise(file: &[u8]) {
    let _ = exercise::everything(file);
}

/// A trace file that has these facts and this span, with valid checksums. A fuzzer would never get
/// past the checksums by itself.
pub fn wrap(version: u8, facts: &[u8], events: u64, span: &[u8]) -> Vec<u8> {
    // One uncompressed deflate block.
    let stored = |bytes: &[u8]| {
        let length = bytes.len() as u16;
        [&[1][..], &length.to_le_bytes(), &(!length).to_le_bytes(), &bytes[..length.into()]]
            .concat()
    };
    let chunk = |tag: u8, payload: &[u8]| {
        let checked = postcard::to_stdvec(&(tag, payload)).unwrap();
        [&checked[..], &crc32fast::hash(&checked).to_le_bytes()].concat()
    };
    let (facts_tag, span_tag) = (4, 5);
    let span = [postcard::to_stdvec(&(0u64, events)).unwrap(), stored(span)].concat();
    [
        &whyoom_trace::MAGIC[..],
        &[version, 0],
        &chunk(facts_tag, &stored(facts)),
        &chunk(span_tag, &span),
    ]
    .concat()
}
