//! Takes a file out of a gzip or zip wrapper.

use crate::{Error, Result, limits};

const WHAT: &str = "an unpacked file";

pub fn gunzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    limits::unpack(
        flate2::bufread::MultiGzDecoder::new(bytes),
        &mut out,
        WHAT,
        limits::FILE_BYTES,
    )?;
    Ok(out)
}

/// A wrapped file's name if it has one, and its bytes if they unpack.
pub type Unpacked = (Option<String>, Result<Vec<u8>>);

struct Member<'a> {
    name: &'a [u8],
    deflated: bool,
    checksum: u32,
    size: usize,
    data: &'a [u8],
}

const BROKEN: Error = Error::Damaged("the zip archive does not unpack");

/// torch.save() writes a zip whose first member is its pickle.
pub fn is_checkpoint(bytes: &[u8]) -> bool {
    let first_name = number(bytes, 26, 2).and_then(|length| bytes.get(30..30 + length));
    bytes.starts_with(b"PK") && first_name.is_some_and(|name| name.ends_with(b"/data.pkl"))
}

/// Every file with its name, except folders and the copies of attributes that a Mac adds. Shorter
/// names come first, so that `rank2` is before `rank10`.
pub fn unzip(bytes: &[u8]) -> Result<Vec<Unpacked>> {
    let mut files = members(bytes).ok_or(BROKEN)?;
    files.retain(|member| !member.name.starts_with(b"__MACOSX") && !member.name.ends_with(b"/"));
    files.sort_by_key(|member| (member.name.len(), member.name));
    if files.iter().map(|member| member.size as u64).sum::<u64>() > limits::FILE_BYTES as u64 {
        return Err(limits::too_large(WHAT, limits::FILE_BYTES));
    }
    let named =
        |member: &Member| (Some(String::from_utf8_lossy(member.name).into()), unpack(member));
    if files.is_empty() { Err(BROKEN) } else { Ok(files.iter().map(named).collect()) }
}

fn unpack(member: &Member) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    if member.deflated {
        let decoder = flate2::bufread::DeflateDecoder::new(member.data);
        limits::unpack(decoder, &mut out, WHAT, member.size)?;
    } else {
        out.extend(member.data);
    }
    if crc32fast::hash(&out) == member.checksum { Ok(out) } else { Err(BROKEN) }
}

/// Reads the zip's central directory. The numbers are the offsets and widths of the fields in the
/// format's end record, directory entries and local headers.
fn members(bytes: &[u8]) -> Option<Vec<Member<'_>>> {
    let end = bytes.windows(4).rposition(|window| window == b"PK\x05\x06")?;
    let mut entry = bytes.get(number(bytes, end + 16, 4)?..)?;
    let mut members = Vec::new();
    while entry.starts_with(b"PK\x01\x02") {
        let local = bytes.get(number(entry, 42, 4)?..)?;
        let data = local.get(30 + number(local, 26, 2)? + number(local, 28, 2)?..)?;
        let name_end = 46 + number(entry, 28, 2)?;
        members.push(Member {
            name: entry.get(46..name_end)?,
            deflated: number(entry, 10, 2)? == 8,
            checksum: number(entry, 16, 4)? as u32,
            size: number(entry, 24, 4)?,
            data: data.get(..number(entry, 20, 4)?)?,
        });
        entry = entry.get(name_end + number(entry, 30, 2)? + number(entry, 32, 2)?..)?;
    }
    Some(members)
}

/// The little-endian number of `width` bytes at `at`.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |n, &byte| n << 8 | usize::from(byte)))
}
