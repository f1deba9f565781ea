//! What a reader accepts. A trace comes from a stranger, so everything has a bound.

use std::io::Read;

use crate::{Bytes, Error, Result};

/// A file, and what a gzip or zip wrapper unpacks to. A million-event snapshot is about 150 MiB.
pub const FILE_BYTES: usize = 1 << 30;
/// The names and facts of a trace, unpacked. A day's run has a few MiB.
pub const FACT_BYTES: usize = 128 << 20;
/// One span, unpacked. The recorder writes about 8 MiB.
pub const SPAN_BYTES: usize = 256 << 20;
/// One section of facts. Parsed, it can take 24 times as much.
pub const FACT_SECTION_BYTES: usize = 16 << 20;
/// Facts, and the entries of their lists, in all.
pub const FACT_ENTRIES: usize = 4_000_000;
/// A checkpoint of [`LIVE_BLOCKS`] fits.
pub const CHECKPOINT_BYTES: usize = 128 << 20;
/// One section of events, unpacked. The writer's are at most 3 MiB.
pub const EVENT_SECTION_BYTES: usize = 8 << 20;
/// Any one name, path or source line.
pub const TEXT_BYTES: usize = 64 << 10;
/// Parts of a holder's path. The recorder's have at most a few dozen.
pub const PATH_PARTS: usize = 256;
/// The JSON of a thinned trace's digest.
pub const DIGEST_BYTES: usize = 16 << 20;
/// Ids of blocks in all searches and reads.
pub const LISTED_BLOCKS: usize = 16_000_000;
/// Entries in any one table.
pub const TABLE_ENTRIES: usize = 4_000_000;
/// Frames in a stack. Writers keep the outermost and the innermost of a deeper one.
pub const STACK_DEPTH: usize = 256;
/// Dimensions of a tensor; PyTorch's own limit.
pub const DIMENSIONS: usize = 64;
/// Blocks alive at once.
pub const LIVE_BLOCKS: usize = 4_000_000;
/// Any size or total: 256 TiB, so that sums of them cannot overflow.
pub const SIZE: u64 = 1 << 48;
/// Events in a trace: a month at a million a second.
pub const EVENTS: u64 = 1 << 42;
/// Values in a pickle. A million-event snapshot has about 55 million.
pub const PICKLE_VALUES: usize = 240_000_000;
/// Its containers and strings. A million-event snapshot has about 3 million.
pub const PICKLE_OBJECTS: usize = 16_000_000;
/// Values that are in no finished container yet. Python's pickler has a thousand for each level.
pub const PICKLE_STACK: usize = 1_000_000;
/// A pasted forum post.
pub const POST_BYTES: usize = 4 << 20;
/// How much of a log's end is searched for an error. A notebook may have many pictures after it.
pub const LOG_END_BYTES: usize = 16 << 20;

/// What is limited, and to how many bytes.
pub(crate) type Limit = (&'static str, usize);

pub fn too_many(what: &'static str, limit: usize) -> Error {
    Error::TooLarge { what, limit: limit.to_string() }
}

pub fn too_large(what: &'static str, limit: usize) -> Error {
    Error::TooLarge { what, limit: Bytes(limit as u64).to_string() }
}

/// Appends all of `source` to `out`, giving up as soon as `out` passes `limit`.
pub(crate) fn unpack(
    mut source: impl Read,
    out: &mut Vec<u8>,
    what: &'static str,
    limit: usize,
) -> Result<()> {
    let mut piece = vec![0; 64 << 10];
    loop {
        match source.read(&mut piece).map_err(|_| Error::Damaged("it does not decompress"))? {
            0 => return Ok(()),
            count if out.len() + count > limit => return Err(too_large(what, limit)),
            count => out.extend_from_slice(&piece[..count]),
        }
    }
}
