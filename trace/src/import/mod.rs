//! Opens any supported file, told by its content.

mod archive;
mod building;
mod html;
pub mod message;
mod pickle;
mod profiler;
pub mod snapshot;

use crate::{Error, Result, Trace, capsule, container, limits, text};

/// A zipped page that holds a trace is two wrappers; nobody brings more than this.
const WRAPPERS: usize = 4;

/// The first trace in a file.
pub fn open(bytes: Vec<u8>) -> Result<Trace> {
    open_all(bytes).map(|mut traces| traces.swap_remove(0))
}

/// Every trace in a file: one, unless it is a page of several ranks.
pub fn open_all(bytes: Vec<u8>) -> Result<Vec<Trace>> {
    unwrap(bytes, WRAPPERS)
}

fn unwrap(bytes: Vec<u8>, wrappers: usize) -> Result<Vec<Trace>> {
    if bytes.len() > limits::FILE_BYTES && !bytes.starts_with(container::MAGIC) {
        return Err(limits::too_large("a file", limits::FILE_BYTES));
    }
    let inner = match bytes.as_slice() {
        [] => return Err(Error::Empty),
        [first, ..] if *first == container::MAGIC[0] => return Ok(vec![Trace::parse(bytes)?]),
        [0x1f, 0x8b, ..] => vec![archive::gunzip(&bytes)?],
        [b'P', b'K', 3, 4, ..] => vec![archive::unzip(&bytes)?],
        _ if is_checkpoint(&bytes) => return Err(Error::Checkpoint),
        [0x80, 2..=5, ..] => return Ok(vec![snapshot::import(&bytes)?]),
        _ => match text::decode(&bytes).trim() {
            "" => return Err(Error::Empty),
            json if json.starts_with('{') => return Ok(vec![profiler::import(json)?]),
            text => inside_text(text)?,
        },
    };
    drop(bytes);
    let wrappers =
        wrappers.checked_sub(1).ok_or(limits::too_many("archives inside each other", WRAPPERS))?;
    let opened: Result<Vec<_>> = inner.into_iter().map(|bytes| unwrap(bytes, wrappers)).collect();
    Ok(opened?.into_iter().flatten().collect())
}

/// The files in a forum post or a page.
fn inside_text(text: &str) -> Result<Vec<Vec<u8>>> {
    if let Some(file) = capsule::decode(text) {
        return Ok(vec![file?]);
    }
    match html::embedded(text)? {
        files if !files.is_empty() => Ok(files),
        _ if message::parse(text).is_ok() => Err(Error::Message),
        _ => Err(Error::Foreign),
    }
}

/// torch.save()'s format before 1.6, which starts with a magic number, or safetensors.
fn is_checkpoint(bytes: &[u8]) -> bool {
    matches!(bytes, [0x80, _, 0x8a, 0x0a, 0x6c, 0xfc, 0x9c, 0x46, ..])
        || matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..])
}
