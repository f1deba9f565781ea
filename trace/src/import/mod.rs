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
    open_each(bytes).map(|mut contents| contents.traces.swap_remove(0))
}

/// What a file holds. It has at least one trace.
#[derive(Default)]
pub struct Contents {
    pub traces: Vec<Trace>,
    /// The traces in an archive that do not open, each with its name there.
    pub damaged: Vec<(String, Error)>,
}

impl From<Trace> for Contents {
    fn from(trace: Trace) -> Self {
        Contents { traces: vec![trace], damaged: Vec::new() }
    }
}

/// Every trace in a file: one, unless it is a page or an archive of several. A rank that was cut off
/// does not keep an archive's others from opening.
pub fn open_each(bytes: Vec<u8>) -> Result<Contents> {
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
fn unwrap(bytes: Vec<u8>, wrappers: usize) -> Result<Contents> {
    if bytes.len() > limits::FILE_BYTES && !bytes.starts_with(container::MAGIC) {
        return Err(too_large(&bytes));
    }
    let inner = match bytes.as_slice() {
        [] => return Err(Error::Empty),
        [first, ..] if *first == container::MAGIC[0] => return Ok(Trace::parse(bytes)?.into()),
        // gzip.
        [0x1f, 0x8b, ..] => vec![(None, archive::gunzip(&bytes))],
        _ if is_checkpoint(&bytes) => return Err(Error::Checkpoint),
        [b'P', b'K', 3, 4, ..] => archive::unzip(&bytes)?,
        // A pickle of protocol 2 to 5.
        [0x80, 2..=5, ..] => return Ok(snapshot::import(&bytes)?.into()),
        _ => match text::decode(&bytes).trim() {
            "" => return Err(Error::Empty),
            json if json.starts_with('{') => {
                // JSON that is no profile may be a log with an out-of-memory error in it.
                let or_message =
                    |error| if message::parse(json).is_ok() { Error::Message } else { error };
                return Ok(profiler::import(json).map_err(or_message)?.into());
            }
            text => inside_text(text)?.into_iter().map(|file| (None, Ok(file))).collect(),
        },
    };
    drop(bytes);
    let wrappers = wrappers
        .checked_sub(1)
        .ok_or(limits::too_many("archives inside each other", MOST_WRAPPERS))?;
    let (mut all, mut other) = (Contents::default(), None);
    for (name, bytes) in inner {
        match (bytes.and_then(|bytes| unwrap(bytes, wrappers)), name) {
            (Ok(mut more), name) => {
                let unnamed = more.traces.iter_mut().filter(|trace| trace.member.is_none());
                unnamed.for_each(|trace| trace.member.clone_from(&name));
                all.traces.extend(more.traces);
                all.damaged.extend(more.damaged);
            }
            (Err(error), name) if is_no_trace(&error, name.as_deref()) => {
                other = other.or(Some(error))
            }
            (Err(error), Some(name)) => all.damaged.push((name, error)),
            (Err(error), None) => return Err(error),
        }
    }
    if all.traces.is_empty() {
        let damage = all.damaged.into_iter().next().map(|(_, error)| error);
        return Err(damage.or(other).unwrap_or(Error::Empty));
    }
    Ok(all)
}

/// An archive may have a script, a log or a checkpoint beside its traces. A trace that was cut off
/// before its first byte can be told from those only by its name.
fn is_no_trace(error: &Error, name: Option<&str>) -> bool {
    matches!(error, Error::Foreign | Error::Empty | Error::Message | Error::Checkpoint)
        && !name.is_some_and(|name| name.ends_with(".whyoom"))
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
