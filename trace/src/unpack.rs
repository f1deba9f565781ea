//! Decompresses chunks, within a limit.

use std::io::Read;

use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use crate::{
    Error, Result, container,
    limits::{self, Limit},
};

pub(crate) const FACTS: Limit = ("unpacked names and facts", limits::FACT_BYTES);
pub(crate) const SPAN: Limit = ("an unpacked span", limits::SPAN_BYTES);

pub(crate) fn inflate(packed: &[u8], out: &mut Vec<u8>, (what, limit): Limit) -> Result<()> {
    limits::unpack(flate2::bufread::DeflateDecoder::new(packed), out, what, limit)
}

pub(crate) fn unzstd(
    frame: &mut FrameDecoder,
    packed: &[u8],
    out: &mut Vec<u8>,
    (what, limit): Limit,
) -> Result<()> {
    // The recorder flushes its zstd frames and never ends them, and ruzstd returns nothing from a
    // frame that has not ended. So this ending is appended.
    const EMPTY_LAST_BLOCK: &[u8] = &[1, 0, 0];
    if packed.is_empty() {
        return Ok(());
    }

    frame.set_max_window_size(1 << container::WINDOW_LOG);
    let source = packed.chain(EMPTY_LAST_BLOCK);
    let decoder = StreamingDecoder::new_with_decoder(source, frame)
        .map_err(|_| Error::Damaged("it does not decompress"))?;
    limits::unpack(decoder, out, what, limit)
}
