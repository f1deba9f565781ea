//! Keeps a saved model from filling the disk.
//!
//! Large tensors on the virtual GPU read as zeros. After each large write, the keeper turns the
//! zeros into holes, which read the same and take no room.

use std::{collections::HashMap, fs::File, ops::Range, os::unix::fs::FileExt};

use nix::fcntl::{FallocateFlags, fallocate};

use super::calls::Caller;

const BLOCK: usize = 1 << 16;
static ZEROS: [u8; BLOCK] = [0; BLOCK];

/// By thread: the file and the range of its last large write.
#[derive(Default)]
pub struct Holes(HashMap<i32, (File, Range<u64>)>);

impl Holes {
    pub fn note_write(
        &mut self,
        caller: &Caller,
        descriptor: i32,
        offset: Option<u64>,
        bytes: u64,
    ) {
        let path = caller.own(&format!("fd/{descriptor}"));
        // Standard output may be a real file, which the keeper leaves alone.
        if bytes > 0
            && descriptor > 2
            && path.is_file()
            && let Some(start) = offset.or_else(|| caller.descriptor_fact(descriptor, "pos"))
            && let Ok(file) = File::options().read(true).write(true).open(path)
        {
            self.0.insert(caller.thread, (file, start..start.saturating_add(bytes)));
        }
    }

    /// Called while the thread waits in its next call, so that write is complete.
    pub fn punch_last_write_of(&mut self, thread: i32) {
        let Some((file, range)) = self.0.remove(&thread) else { return };
        let punch = |hole: Range<u64>| {
            let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            if !hole.is_empty() {
                // A file system without holes keeps the zeros.
                let _ = fallocate(&file, flags, hole.start as i64, (hole.end - hole.start) as i64);
            }
        };
        let first = range.start.next_multiple_of(BLOCK as u64);
        let (mut hole, mut block) = (first..first, vec![0; BLOCK]);
        while hole.end + BLOCK as u64 <= range.end
            && file.read_exact_at(&mut block, hole.end).is_ok()
        {
            let next = hole.end + BLOCK as u64;
            if block != ZEROS {
                punch(hole.clone());
                hole.start = next;
            }
            hole.end = next;
        }
        punch(hole);
    }
}
