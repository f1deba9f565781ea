//! A trace as text that survives a forum post, a mail client or a link's fragment.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{Error, Result, limits, text};

pub const OPENING: &str = "whyoom1.";
const CLOSING: &str = ".end";

/// One line, safe in a URL. White space may be put anywhere in it.
pub fn encode(file: &[u8]) -> String {
    format!("{OPENING}{}{CLOSING}", URL_SAFE_NO_PAD.encode(file))
}

/// The file in the last capsule of `pasted`, if there is one.
pub fn decode(pasted: &str) -> Option<Result<Vec<u8>>> {
    // The base64 of the file's magic: it tells a capsule from text that merely names one.
    const MAGIC: &str = "iVdIWU9PTQ";
    if pasted.len() > limits::MESSAGE_BYTES {
        return None;
    }
    let squeezed = text::squeeze(pasted).replace('\\', "");
    let start = squeezed.rfind(&format!("{OPENING}{MAGIC}"))? + OPENING.len();
    let Some((encoded, _)) = squeezed[start..].split_once(CLOSING) else {
        return Some(Err(Error::Damaged("the capsule is cut short")));
    };
    Some(URL_SAFE_NO_PAD.decode(encoded).map_err(|_| Error::Damaged("the capsule does not decode")))
}
