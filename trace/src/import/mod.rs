//! Opens any supported file. Its format is told from its content, and not from its name.

mod archive;
mod building;
mod html;
pub mod message;
mod pickle;
mod profiler;
pub mod snapshot;

use crate::{Error, Result, Trace, capsule, container, limits, text};

/// How deep wrappers such as zip, gzip and HTML may nest. A zipped page that holds a trace has two.
const MOST_WRAPPERS: usize = 4;

/// The first trace in a file.
pub fn open(bytes: Vec<u8>) -> Result<Trace> {
    open_all(bytes).map(|mut traces| traces.swap_remove(0))
}

/// Every trace in a file: one, unless it is a page or an archive of several.
pub fn open_all(bytes: Vec<u8>) -> Result<Vec<Trace>> {
    unwrap(bytes, MOST_WRAPPERS)
}

/// How many of a file's first bytes [`too_large`] needs.
pub const START_BYTES: usize = 1024;

/// The error for a file that is past the limit, given its first bytes.
pub fn too_large(start: &[u8]) -> Error {
    if is_checkpoint(start) {
        Error::Checkpoint
    } else {
        limits::too_large("a file", limits::FILE_BYTES)
    }
}

/// The traces in `bytes`, looking through at most this many `wrappers`.
fn unwrap(bytes: Vec<u8>, wrappers: usize) -> Result<Vec<Trace>> {
    if bytes.len() > limits::FILE_BYTES && !bytes.starts_with(container::MAGIC) {
        return Err(too_large(&bytes));
    }
    let inner = match bytes.as_slice() {
        [] => return Err(Error::Empty),
        [first, ..] if *first == container::MAGIC[0] => return Ok(vec![Trace::parse(bytes)?]),
        // gzip.
        [0x1f, 0x8b, ..] => vec![(None, archive::gunzip(&bytes)?)],
        _ if is_checkpoint(&bytes) => return Err(Error::Checkpoint),
        [b'P', b'K', 3, 4, ..] => archive::unzip(&bytes)?,
        // A pickle of protocol 2 to 5.
        [0x80, 2..=5, ..] => return Ok(vec![snapshot::import(&bytes)?]),
        _ => match text::decode(&bytes).trim() {
            "" => return Err(Error::Empty),
            json if json.starts_with('{') => {
                // JSON that is no profile may be a log with an out-of-memory error in it.
                let or_message =
                    |error| if message::parse(json).is_ok() { Error::Message } else { error };
                return Ok(vec![profiler::import(json).map_err(or_message)?]);
            }
            text => inside_text(text)?.into_iter().map(|file| (None, file)).collect(),
        },
    };
    drop(bytes);
    let wrappers = wrappers
        .checked_sub(1)
        .ok_or(limits::too_many("archives inside each other", MOST_WRAPPERS))?;
    // An archive may have a script, a log or a checkpoint beside its traces. A damaged trace is an error.
    let is_not_a_trace = |error: &Error| {
        matches!(error, Error::Foreign | Error::Empty | Error::Message | Error::Checkpoint)
    };
    let (mut traces, mut other) = (Vec::new(), None);
    for (name, bytes) in inner {
        match unwrap(bytes, wrappers) {
            Ok(mut more) => {
                more.iter_mut()
                    .filter(|trace| trace.member.is_none())
                    .for_each(|trace| trace.member.clone_from(&name));
                traces.extend(more);
            }
            Err(error) if is_not_a_trace(&error) => other = other.or(Some(error)),
            Err(error) => return Err(error),
        }
    }
    if traces.is_empty() { Err(other.unwrap_or(Error::Empty)) } else { Ok(traces) }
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

/// Whether the file holds a model's weights: the zip of `torch.save()`, its format before torch
/// 1.6, which starts with a magic number, or safetensors.
fn is_checkpoint(bytes: &[u8]) -> bool {
    archive::is_checkpoint(bytes)
        || matches!(bytes, [0x80, _, 0x8a, 0x0a, 0x6c, 0xfc, 0x9c, 0x46, ..])
        || matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..])
}
