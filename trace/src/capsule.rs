//! A capsule is a trace as text, which survives a forum post, a mail client or a link's fragment.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{Error, Result, limits, text};

pub const OPENING: &str = "whyoom1.";
const CLOSING: &str = ".end";

/// The capsule, as one line that is safe in a URL. It still decodes with white space put anywhere
/// in it.
pub fn encode(file: &[u8]) -> String {
    format!("{OPENING}{}{CLOSING}", URL_SAFE_NO_PAD.encode(file))
}

/// The file in the last capsule of `pasted`, if there is one.
pub fn decode(pasted: &str) -> Option<Result<Vec<u8>>> {
    // The base64 of a file's first bytes. It tells a capsule from text that only mentions the
    // opening.
    const MAGIC: &str = "iVdIWU9PTQ";
    if pasted.len() > limits::POST_BYTES {
        return None;
    }
    // Markdown editors escape `_` and `-` with backslashes.
    let squeezed = text::squeeze(pasted).replace('\\', "");
    let start = squeezed.rfind(&format!("{OPENING}{MAGIC}"))? + OPENING.len();
    let Some((encoded, _)) = squeezed[start..].split_once(CLOSING) else {
        return Some(Err(Error::Damaged("the capsule is cut short")));
    };
    Some(URL_SAFE_NO_PAD.decode(encoded).map_err(|_| Error::Damaged("the capsule does not decode")))
}
