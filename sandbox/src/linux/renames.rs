//! Renames that work on a real disk, and that the sandbox would refuse. The keeper makes them.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use nix::errno::Errno;

use super::{
    calls::{Caller, Reply},
    writes::HasRoom,
};
use crate::folder::under;

/// Before Linux 5.19, Landlock refuses every rename from one folder to another.
pub fn across_folders(from: &Path, to: &Path, flags: u32) -> io::Result<Reply> {
    match is_plain(to, flags) && from.parent() != to.parent() {
        true => fs::rename(from, to).map(|()| Reply::Done),
        false => Ok(Reply::Continue),
    }
}

fn is_plain(to: &Path, flags: u32) -> bool {
    flags == 0 || (flags == libc::RENAME_NOREPLACE && to.symlink_metadata().is_err())
}

/// Overlays refuse to rename a folder that existed before, or from one overlay to another. The files
/// are then moved one by one, as `mv` would.
pub fn across_layers(
    caller: &Caller,
    from: &Path,
    to: &Path,
    flags: u32,
    has_room: HasRoom,
) -> io::Result<Reply> {
    let [from, to] = [from, to].map(|path| under(&caller.own("root"), path));
    let overlay = |path: &Path| Some(path.parent()?.metadata().ok()?.dev());
    let is_folder = from.symlink_metadata().is_ok_and(|it| it.is_dir());
    if !is_plain(&to, flags) || (!is_folder && overlay(&from) == overlay(&to)) {
        return Ok(Reply::Continue);
    }
    move_entry(&from, &to, has_room).map(|()| Reply::Done)
}

fn move_entry(from: &Path, to: &Path, has_room: HasRoom) -> io::Result<()> {
    let its = from.symlink_metadata()?;
    // Moving a real file copies it into the layer.
    if !has_room(its.blocks() * 512) {
        return Err(Errno::ENOSPC.into());
    }
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        moved => return moved,
    }
    if its.is_dir() {
        if to.symlink_metadata().is_ok() {
            fs::remove_dir(to)?;
        }
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
            move_entry(&entry.path(), &to.join(entry.file_name()), has_room)?;
        }
        fs::set_permissions(to, its.permissions())?;
        return fs::remove_dir(from);
    }
    if !its.is_file() && !its.is_symlink() {
        return Err(Errno::EXDEV.into());
    }
    // The keeper must not write through a link, which it would follow on the real disk.
    if to.symlink_metadata().is_ok() {
        fs::remove_file(to)?;
    }
    match fs::read_link(from) {
        Ok(target) => symlink(target, to)?,
        Err(_) => drop(fs::copy(from, to)?),
    }
    fs::remove_file(from)
}
