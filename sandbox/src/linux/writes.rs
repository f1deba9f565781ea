//! Decides where the program may write, and names the writes that are denied.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use nix::errno::Errno;

use super::{
    calls::{Caller, Need, Target},
    changes::Untouched,
    devices,
    launch::Launch,
    namespaces::is_read_only,
    processes,
    shared_memory::SharedMemory,
};
use crate::{Effects, copy::ScratchCopy, folder::under};

/// Whether the disk has room for so many more bytes.
pub type HasRoom<'a> = &'a dyn Fn(u64) -> bool;

/// The kernel's own limit for one path.
const MOST_LINKS: usize = 40;

pub struct Writes {
    /// The scratch copy of the Landlock route. The overlay route has none.
    copy: Option<ScratchCopy>,
    /// With a copy, the program may write under these.
    writable: Vec<PathBuf>,
    shared_memory: SharedMemory,
    /// The real files that the program has descriptors of from the start, as after `< file`.
    inherited: Vec<FileId>,
    untouched: Untouched,
    denied: BTreeSet<String>,
}

impl Writes {
    pub fn new(launch: &Launch, mut copy: Option<ScratchCopy>) -> Self {
        let folder = launch.folder;
        let mut writable =
            vec![folder.view(), folder.outbox(), "/dev/ptmx".into(), "/dev/pts".into()];
        writable.extend(devices(launch.rules));
        copy.iter_mut().for_each(|copy| drop(copy.take_new_entries()));
        let (shared_memory, denied) = Default::default();
        let descriptors =
            fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|it| it.path());
        let inherited =
            descriptors.filter(|it| !is_stream(it)).filter_map(|it| file_id(&it)).collect();
        Writes {
            copy,
            writable,
            shared_memory,
            inherited,
            untouched: Untouched::of(folder.view()),
            denied,
        }
    }

    /// Decides on a write. If it may go on, this returns the target's path with all links resolved.
    pub fn permit(
        &mut self,
        caller: &Caller,
        target: &Target,
        has_room: HasRoom,
    ) -> io::Result<PathBuf> {
        let path = self.resolve(caller, target, Some(has_room))?;
        let seen = under(&caller.own("root"), &path);
        if self.may_write(target, &path, &seen) {
            return Ok(path);
        }
        // `os.makedirs(exist_ok=True)` and `rm -f` must get the error that they expect.
        let exists = seen.symlink_metadata().is_ok();
        match target.need {
            Need::Absent if exists => Err(Errno::EEXIST.into()),
            Need::Present if !exists => Err(Errno::ENOENT.into()),
            _ => {
                self.denied.insert(path.to_string_lossy().into());
                Err(Errno::EACCES.into())
            }
        }
    }

    /// `path` is the file as the program names it, and `seen` is the same file by way of /proc.
    fn may_write(&mut self, target: &Target, path: &Path, seen: &Path) -> bool {
        // Devices such as /dev/null are the real ones on both routes, so they may be opened but not
        // removed.
        if !target.opens && seen.symlink_metadata().is_ok_and(|it| it.file_type().is_char_device())
        {
            return false;
        }
        if let Ok(inside) = path.strip_prefix("/proc") {
            let process = inside.iter().next().and_then(|it| it.to_str()?.parse().ok());
            return process.is_some_and(processes::is_inside);
        }
        if self.copy.is_none() {
            return !seen.ancestors().find(|it| it.exists()).is_some_and(is_read_only);
        }
        self.writable.iter().any(|folder| path.starts_with(folder))
            || self.shared_memory.may_write(path, target.need != Need::Present)
    }

    /// Resolves a path's links as the kernel will. If `has_room` is given, each link that leads out
    /// of the scratch copy is replaced by a copy on the way.
    pub fn resolve(
        &mut self,
        caller: &Caller,
        target: &Target,
        has_room: Option<HasRoom>,
    ) -> io::Result<PathBuf> {
        // The kernel follows a link whose name ends in a slash, whatever the call.
        let spelled = target.path.as_os_str().as_encoded_bytes();
        let follows = target.follows || spelled.ends_with(b"/") || spelled.ends_with(b"/.");
        let names = |path: &Path| -> Vec<OsString> {
            let parts = path.components().filter(|part| *part != Component::CurDir);
            parts.rev().map(|part| part.as_os_str().into()).collect()
        };
        let (mut rest, mut path, mut links) = (names(&target.path), PathBuf::new(), 0);
        while let Some(name) = rest.pop() {
            if name == ".." {
                path.pop();
                continue;
            }
            path.push(name);
            if path == Path::new("/proc/self") || path == Path::new("/proc/thread-self") {
                path = caller.own("");
            }
            let is_last = rest.is_empty();
            // The slash matters for the path `/`, which would otherwise name /proc's link to the
            // root.
            let Ok(link) = fs::read_link(under(&caller.own("root/"), &path)) else { continue };
            if is_last && (!follows || is_stream(&path)) {
                break;
            }
            // /proc's link for an inherited descriptor leads to the real file, outside the sandbox.
            if path.starts_with("/proc")
                && file_id(&path).is_some_and(|it| self.inherited.contains(&it))
            {
                self.denied.insert(link.to_string_lossy().into());
                return Err(Errno::EACCES.into());
            }
            let is_emptied = is_last && target.need == Need::Emptied;
            if let Some(has_room) = has_room
                && self.replace_link(&path, is_emptied, has_room)?
            {
                continue;
            }
            links += 1;
            if links > MOST_LINKS {
                return Err(Errno::ELOOP.into());
            }
            path.pop();
            rest.extend(names(&link));
        }
        Ok(path)
    }

    fn replace_link(
        &mut self,
        link: &Path,
        is_emptied: bool,
        has_room: HasRoom,
    ) -> io::Result<bool> {
        let Some(copy) = &mut self.copy else { return Ok(false) };
        if !is_emptied && link.metadata().is_ok_and(|it| it.is_file() && !has_room(it.size())) {
            return Err(Errno::ENOSPC.into());
        }
        let was_replaced = copy.replace_link(link, is_emptied)?;
        self.untouched.extend(copy.take_new_entries());
        Ok(was_replaced)
    }

    /// Called once the program's processes are gone.
    pub fn finish(self) -> Effects {
        Effects { denied: self.denied, ..self.untouched.changes() }
    }
}

/// A device and an inode.
type FileId = (u64, u64);

fn file_id(path: &Path) -> Option<FileId> {
    path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()))
}

/// Whether a link in /proc stands for standard output, standard error, or a pipe or a socket.
fn is_stream(link: &Path) -> bool {
    link.starts_with("/proc")
        && (link.ends_with("fd/1")
            || link.ends_with("fd/2")
            || fs::read_link(link).is_ok_and(|it| it.is_relative()))
}
