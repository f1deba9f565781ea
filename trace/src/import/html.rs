//! Traces inside web pages: whyoom's own, and snapshots in those that memory_viz exports.

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{Error, Result};

/// What comes right before the base64 text, in each kind of page.
const OPENINGS: [&str; 2] = [crate::page::TRACE_OPENING, "\"base64\": \""];

pub fn embedded(text: &str) -> Option<Result<Vec<u8>>> {
    let (_, rest) = OPENINGS.iter().find_map(|opening| text.split_once(opening))?;
    let encoded = rest.split(['<', '"']).next()?.trim();
    Some(STANDARD.decode(encoded).map_err(|_| Error::Damaged("the page's trace does not decode")))
}
