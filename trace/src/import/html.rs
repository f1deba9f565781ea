//! Traces inside web pages: whyoom's own, and snapshots in those that memory_viz exports.

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{Error, Result};

/// What comes right before the base64 text, in each kind of page.
const OPENINGS: [&str; 2] = [crate::page::TRACE_OPENING, "\"base64\": \""];

pub fn embedded(text: &str) -> Result<Vec<Vec<u8>>> {
    let decode = |rest: &str| {
        let encoded = rest.split(['<', '"']).next().unwrap_or_default().trim();
        STANDARD.decode(encoded).map_err(|_| Error::Damaged("the page's trace does not decode"))
    };
    OPENINGS.iter().flat_map(|opening| text.split(opening).skip(1)).map(decode).collect()
}
