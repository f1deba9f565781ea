//! A small module that unpacks the page's main one.
//!
//! Browsers can all read gzip in base64. LZMA in Z85 is over a third smaller, which keeps a shared
//! page under 2 MB.

use std::io::Read;

use lzma_rust2::LzmaReader;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
pub fn unpack(text: &str) -> Result<Vec<u8>, JsError> {
    let (packed, mut module) = (z85::decode(text)?, Vec::new());
    LzmaReader::new_mem_limit(&packed[..], u32::MAX, None)?.read_to_end(&mut module)?;
    Ok(module)
}
