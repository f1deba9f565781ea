#![no_main]

use whyoom_trace::{Fact, Writer};

libfuzzer_sys::fuzz_target!(|json: &str| {
    let mut writer = Writer::deflate(0);
    writer.write_facts(&[Fact::Digest(json.into())]).unwrap();
    whyoom_fuzz::exercise(&writer.take());
});
