//! Reads a postcard sequence of numbers in place, several times faster than collecting it.

use crate::Result;

/// The bit of each byte that says that another follows.
const CONTINUES: u64 = 0x8080_8080_8080_8080;

#[derive(Clone, Copy, Default)]
pub(crate) struct Varints<'a> {
    /// The sequence and all that follows it, so that eight bytes can be read at once near its end.
    bytes: &'a [u8],
    pub left: usize,
}

impl<'a> Varints<'a> {
    /// Takes one sequence off the front of `bytes`.
    pub fn take(bytes: &mut &'a [u8]) -> Result<Self> {
        let (count, start) = postcard::take_from_bytes::<usize>(bytes)?;
        let (mut rest, mut left) = (start, count);
        // Skip eight bytes at a time. Each byte without the high bit ends one number.
        while let Some((word, after)) = rest.split_first_chunk().filter(|_| left >= 8) {
            left -= (!u64::from_le_bytes(*word) & CONTINUES).count_ones() as usize;
            rest = after;
        }
        while left > 0 {
            let (byte, after) = postcard::take_from_bytes::<u8>(rest)?;
            (rest, left) = (after, left - usize::from(byte < 0x80));
        }
        *bytes = rest;
        Ok(Varints { bytes: start, left: count })
    }

    /// For a number of more than eight bytes, or one at the very end of the input.
    #[cold]
    fn next_slowly(&mut self) -> Option<u64> {
        let (number, rest) = postcard::take_from_bytes(self.bytes).ok()?;
        self.bytes = rest;
        Some(number)
    }
}

impl Iterator for Varints<'_> {
    type Item = u64;

    #[inline(always)]
    fn next(&mut self) -> Option<u64> {
        self.left = self.left.checked_sub(1)?;
        let Some(&word) = self.bytes.first_chunk() else { return self.next_slowly() };
        let word = u64::from_le_bytes(word);
        if word & 0x80 == 0 {
            self.bytes = &self.bytes[1..];
            return Some(word & 0x7f);
        }
        let ends = !word & CONTINUES;
        if ends == 0 {
            return self.next_slowly();
        }
        self.bytes = &self.bytes[ends.trailing_zeros() as usize / 8 + 1..];
        // Keep this number's bytes, and close the gaps that their high bits leave: first between
        // pairs of bytes, then between pairs of those, and then between the two halves.
        let bits = word & (ends ^ (ends - 1)) & !CONTINUES;
        let bits = bits & 0x007f_007f_007f_007f | (bits & 0x7f00_7f00_7f00_7f00) >> 1;
        let bits = bits & 0x0000_3fff_0000_3fff | (bits & 0x3fff_0000_3fff_0000) >> 2;
        Some(bits & 0x0fff_ffff | (bits & 0x0fff_ffff_0000_0000) >> 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_postcard_writes_at_every_width() {
        let all: Vec<u64> = (0..64).flat_map(|bit| [1 << bit, u64::MAX >> bit, 0]).collect();
        for count in 0..all.len() {
            let file = postcard::to_stdvec(&(&all[..count], 7u8)).unwrap();
            let mut rest = &file[..];
            assert_eq!(Varints::take(&mut rest).unwrap().collect::<Vec<_>>(), all[..count]);
            assert_eq!(rest, [7]);
            assert!(Varints::take(&mut &file[..file.len() - 2]).is_err());
        }
    }
}
