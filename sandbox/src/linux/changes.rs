//! Reads from the view what the program wrote and removed.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::{Effects, folder::make_accessible};

/// An overlay's mark on a folder that has replaced one of the same name.
const OPAQUE: &str = "user.overlay.opaque";

/// The entries that whyoom itself has put in the view. Any difference from them is the program's
/// work.
pub struct Untouched {
    view: PathBuf,
    entries: BTreeMap<PathBuf, Version>,
}

/// An inode, and the time of its last change.
type Version = (u64, i64, i64);

fn version(file: &Metadata) -> Version {
    (file.ino(), file.ctime(), file.ctime_nsec())
}

fn entries(view: &Path) -> impl Iterator<Item = PathBuf> {
    WalkDir::new(view).min_depth(1).into_iter().flatten().map(|entry| entry.into_path())
}

impl Untouched {
    pub fn of(view: PathBuf) -> Self {
        let mut untouched = Untouched { view: view.clone(), entries: BTreeMap::new() };
        untouched.extend(entries(&view));
        untouched
    }

    pub fn extend(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let versioned =
            |path: PathBuf| Some((path.clone(), version(&path.symlink_metadata().ok()?)));
        self.entries.extend(paths.into_iter().filter_map(versioned));
    }

    pub fn changes(mut self) -> Effects {
        make_accessible(&self.view);
        let real = |path: &Path| Path::new("/").join(path.strip_prefix(&self.view).unwrap_or(path));
        let (mut written, mut removed) = (Vec::new(), Vec::new());
        for path in entries(&self.view) {
            let Ok(now) = path.symlink_metadata() else { continue };
            let before = self.entries.remove(&path);
            // An overlay marks a removed file with a device of its name.
            if now.file_type().is_char_device() {
                removed.push(real(&path));
            } else if !now.is_dir() && before != Some(version(&now)) {
                written.push(real(&path));
            } else if now.is_dir()
                && xattr::get(&path, OPAQUE).is_ok_and(|it| it == Some(b"y".into()))
            {
                let hidden = fs::read_dir(real(&path)).into_iter().flatten().flatten();
                let is_gone =
                    |it: &fs::DirEntry| path.join(it.file_name()).symlink_metadata().is_err();
                removed.extend(hidden.filter(is_gone).map(|entry| entry.path()));
            }
        }
        let is_topmost =
            |path: &&PathBuf| !path.parent().is_some_and(|it| self.entries.contains_key(it));
        removed.extend(self.entries.keys().filter(is_topmost).map(|path| real(path)));
        let named = |paths: Vec<PathBuf>| {
            let files = paths.into_iter().filter(|path| !path.starts_with("/dev"));
            files.map(|path| path.to_string_lossy().into()).collect()
        };
        Effects { written: named(written), removed: named(removed), ..Effects::default() }
    }
}
