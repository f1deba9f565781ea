//! The outer layers of a file: header, checksummed chunks, and the sections inside them.

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Error, Position, Result,
    limits::{self, Limit},
};

pub const MAGIC: &[u8; 8] = b"\x89WHYOOM\n";
pub const VERSION: u16 = 2;

/// The zstd window, as a power of two: 8 MiB.
pub(crate) const WINDOW_LOG: u32 = 23;

/// Chunk tags. A reader skips any other.
pub(crate) mod tag {
    /// All of a file's chunks with this tag together make one zstd frame.
    pub const FACTS_ZSTD: u8 = 1;
    pub const SPAN_START_ZSTD: u8 = 2;
    pub const SPAN_MORE_ZSTD: u8 = 3;
    /// The deflate chunks each hold a whole deflate stream.
    pub const FACTS_DEFLATE: u8 = 4;
    pub const SPAN_START_DEFLATE: u8 = 5;
    pub const SPAN_MORE_DEFLATE: u8 = 6;
}

pub(crate) fn header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub(crate) const HEADER_BYTES: usize = MAGIC.len() + 2;

/// The format's version, if it is one that this release reads.
pub(crate) fn check_header(file: &[u8]) -> Result<u16> {
    match file.strip_prefix(MAGIC).map(<[u8]>::first_chunk) {
        None if file.is_empty() => Err(Error::Empty),
        None if !MAGIC.starts_with(file) => Err(Error::Foreign),
        None | Some(None) => Err(Error::Damaged("it ends inside its header")),
        Some(Some(&version)) => match u16::from_le_bytes(version) {
            0 => Err(Error::Damaged("its format version is 0")),
            known @ 1..=VERSION => Ok(known),
            newer => Err(Error::Newer(newer)),
        },
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always serializes")
}

pub(crate) fn write_chunk(out: &mut Vec<u8>, tag: u8, payload: &[u8]) {
    let start = out.len();
    out.push(tag);
    out.extend(encode(&(payload.len() as u64)));
    out.extend(payload);
    out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
}

pub(crate) struct Chunk<'a> {
    pub tag: u8,
    pub payload: &'a [u8],
    /// The length of the whole chunk, from its tag to its checksum.
    pub length: usize,
}

/// The chunk at the start of `bytes`, or `None` if it is cut short or fails its checksum.
pub(crate) fn read_chunk(bytes: &[u8]) -> Option<Chunk<'_>> {
    let ((tag, payload), rest) = postcard::take_from_bytes::<(u8, &[u8])>(bytes).ok()?;
    let checked = &bytes[..bytes.len() - rest.len()];
    let sound = crc32fast::hash(checked) == u32::from_le_bytes(*rest.first_chunk()?);
    sound.then_some(Chunk { tag, payload, length: checked.len() + 4 })
}

/// Splits a span chunk's payload into its first position and number of events, which are not
/// compressed, and the rest.
pub(crate) fn split_span_payload(payload: &[u8]) -> Result<((Position, u64), &[u8])> {
    Ok(postcard::take_from_bytes(payload)?)
}

/// Appends a section: its length, and then the enum. Postcard starts an enum with its variant's
/// index, which serves as the section's tag.
pub(crate) fn write_section(out: &mut Vec<u8>, section: &impl Serialize) {
    let body = encode(section);
    out.extend(encode(&(body.len() as u64)));
    out.extend(body);
}

pub(crate) struct Section<'a> {
    body: &'a [u8],
}

impl<'a> Section<'a> {
    /// The section's bytes, unless they are past the limit.
    pub fn within(&self, (what, limit): Limit) -> Result<&'a [u8]> {
        if self.body.len() > limit { Err(limits::too_large(what, limit)) } else { Ok(self.body) }
    }

    pub fn parse<T: DeserializeOwned>(&self, limit: Limit) -> Result<T> {
        Ok(postcard::from_bytes(self.within(limit)?)?)
    }
}

/// Takes the next section off `bytes`. It skips those that a later release has added, whose tags
/// are `known` or higher.
pub(crate) fn next_section<'a>(bytes: &mut &'a [u8], known: u32) -> Result<Option<Section<'a>>> {
    while !bytes.is_empty() {
        let (body, rest) = postcard::take_from_bytes::<&[u8]>(bytes)?;
        *bytes = rest;
        if postcard::from_bytes::<u32>(body)? < known {
            return Ok(Some(Section { body }));
        }
    }
    Ok(None)
}
