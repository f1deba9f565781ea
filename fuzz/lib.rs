//! What the fuzz targets share. `./run fuzz` runs them.

#[path = "../analysis/report/tests/exercise/mod.rs"]
mod exercise;

pub fn exercise(file: &[u8]) {
    let _ = exercise::everything(file);
}

/// A file of these sections under good checksums, which a fuzzer could not get past by itself.
pub fn wrap(version: u8, facts: &[u8], events: u64, span: &[u8]) -> Vec<u8> {
    let stored = |bytes: &[u8]| {
        let length = bytes.len() as u16;
        [&[1][..], &length.to_le_bytes(), &(!length).to_le_bytes(), &bytes[..length.into()]]
            .concat()
    };
    let chunk = |tag: u8, payload: &[u8]| {
        let checked = postcard::to_stdvec(&(tag, payload)).unwrap();
        [&checked[..], &crc32fast::hash(&checked).to_le_bytes()].concat()
    };
    let span = [postcard::to_stdvec(&(0u64, events)).unwrap(), stored(span)].concat();
    [&whyoom_trace::MAGIC[..], &[version, 0], &chunk(4, &stored(facts)), &chunk(5, &span)].concat()
}
