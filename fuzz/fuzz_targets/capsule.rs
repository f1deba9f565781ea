#![no_main]

// Posts, and the other wrappers: pages, gzip and zip.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    use whyoom_trace::{MAGIC, capsule};
    let _ = whyoom_trace::import::open_each(data.to_vec());
    let file = [MAGIC, data].concat();
    assert_eq!(capsule::decode(&capsule::encode(&file)), Some(Ok(file)));
});
