//! A small module that unpacks the page's main one.
//!
//! Browsers can all unpack gzip, but LZMA makes the page a third smaller, and so keeps a shared one
//! under 2 MB.

use std::io::Read;

use lzma_rust2::LzmaReader;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
pub fn unpack(packed: &[u8]) -> Result<Vec<u8>, JsError> {
    let mut module = Vec::new();
    LzmaReader::new_mem_limit(packed, u32::MAX, None)?.read_to_end(&mut module)?;
    Ok(module)
}
