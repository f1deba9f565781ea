//! Without namespaces, /dev/shm is the machine's own. The program may change only what it made there.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

const FOLDER: &str = "/dev/shm";

/// The entries that the program has made, each with its inode once that has been seen.
#[derive(Default)]
pub struct SharedMemory(BTreeMap<PathBuf, Option<u64>>);

impl SharedMemory {
    pub fn may_write(&mut self, path: &Path, creates: bool) -> bool {
        if !path.starts_with(FOLDER) {
            return false;
        }
        self.refresh();
        let is_in_own_folder =
            path.parent().is_some_and(|it| it == Path::new(FOLDER) || self.0.contains_key(it));
        if creates && is_in_own_folder && path.symlink_metadata().is_err() {
            self.0.insert(path.into(), None);
        }
        self.0.contains_key(path)
    }

    /// Forgets each name that the program has removed, since another process may take it.
    fn refresh(&mut self) {
        self.0.retain(|path, known| {
            let inode = path.symlink_metadata().ok().map(|it| it.ino());
            *known = known.or(inode);
            *known == inode
        });
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.refresh();
        for path in self.0.keys().rev() {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}
