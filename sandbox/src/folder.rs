//! The temporary folder that holds all that one sandboxed run leaves.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

const PREFIX: &str = "whyoom-sandbox-";
/// A file in the folder, which is locked for as long as the folder is in use.
const LOCK: &str = "lock";

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn create(parent: &Path) -> io::Result<Self> {
        remove_abandoned(parent);
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let path = builder.prefix(PREFIX).tempdir_in(parent.canonicalize()?)?.keep();
        // The file gets its name only once it is locked, or another run could take the folder for
        // abandoned.
        let lock = tempfile::NamedTempFile::new_in(&path)?;
        lock.as_file().lock()?;
        let folder = Folder { _lock: lock.persist(path.join(LOCK))?, path };
        fs::create_dir_all(folder.temporary())?;
        fs::create_dir(folder.view())?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The one folder that both the program and the caller see, such as for traces.
    pub fn outbox(&self) -> PathBuf {
        self.path.join("out")
    }

    /// The program's `TMPDIR`.
    pub fn temporary(&self) -> PathBuf {
        self.outbox().join("tmp")
    }

    /// What the program writes to `/a/b` lands in `a/b` under this.
    pub fn view(&self) -> PathBuf {
        self.path.join("view")
    }

    pub fn remove(&self) {
        remove_tree(&self.path);
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.remove();
    }
}

/// The place of the absolute `path` in a tree that starts at `root`.
pub fn under(root: &Path, path: &Path) -> PathBuf {
    let names = path.components().skip_while(|part| {
        matches!(part, std::path::Component::Prefix(_) | std::path::Component::RootDir)
    });
    names.fold(root.to_owned(), |whole, name| whole.join(name))
}

/// Removes the folders of earlier runs whose keeper was killed, or whose machine went down.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_ours && File::open(entry.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            remove_tree(&entry.path());
        }
    }
}

fn remove_tree(path: &Path) {
    if fs::remove_dir_all(path).is_err() {
        make_accessible(path);
        let _ = fs::remove_dir_all(path);
    }
}

/// The program, and the overlay itself, make folders that their owner may not list or empty.
pub fn make_accessible(folder: &Path) {
    #[cfg(unix)]
    let _ = fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            make_accessible(&entry.path());
        }
    }
}
