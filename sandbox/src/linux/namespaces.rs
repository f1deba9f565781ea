//! The first route: a new root, in which every real folder lies under a copy-on-write layer.
//!
//! The kernel refuses an overlay on a folder that has a mount below it, such as `/`. So those
//! folders are made anew in the view, and each of their subfolders gets an overlay of its own,
//! whose upper layer is that subfolder's place in the view. What is not put there does not exist
//! for the program.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io,
    net::IpAddr,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, chown, symlink},
    },
    path::{Path, PathBuf},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{self, CloneFlags},
    sys::statvfs::{FsFlags, statvfs},
    unistd::{AccessFlags, Pid, access, getegid, geteuid, pivot_root},
};
use procfs::process::Process;

use super::{connections::local_addresses, devices, during, sys};
use crate::{
    Program, Rules,
    folder::{Folder, under},
};

/// In a folder that is made anew, a file up to this size is copied. A larger one is read-only.
const LARGEST_COPY: u64 = 1 << 20;
const NOTHING: Option<&str> = None;

/// Whether overlays would let the program do all that it can really do in the working folder.
///
/// There are two cases where they would not. A subfolder with an overlay of its own cannot be
/// removed. And an ordinary user's namespace knows only that user and one group, so the kernel
/// cannot copy up a file of any other owner, as in a team's shared folder.
pub fn suit_working_folder() -> bool {
    let Ok((working, its)) = env::current_dir().and_then(|it| Ok((it.clone(), it.metadata()?)))
    else {
        return true;
    };
    let is_own = (its.uid(), its.gid()) == (geteuid().as_raw(), getegid().as_raw());
    let is_split = mount_points().is_ok_and(|points| has_mount_below(&points, &working));
    access(&working, AccessFlags::W_OK).is_err()
        || working.parent().is_none()
        || ((is_own || geteuid().is_root()) && !is_split)
}

fn mount_points() -> io::Result<BTreeSet<PathBuf>> {
    let mounts = Process::myself().and_then(|me| me.mountinfo()).map_err(during("/proc"))?;
    // /proc writes a space as \040.
    let unescaped = |point: PathBuf| match point.to_str() {
        Some(text) => text.replace(r"\040", " ").into(),
        None => point,
    };
    Ok(mounts.into_iter().map(|mount| unescaped(mount.mount_point)).collect())
}

fn has_mount_below(points: &BTreeSet<PathBuf>, folder: &Path) -> bool {
    points.iter().any(|point| point != folder && point.starts_with(folder))
}

pub fn unshare(rules: &Rules) -> io::Result<()> {
    let mut kinds = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC;
    kinds.set(CloneFlags::CLONE_NEWNET, !rules.allows_network);
    // A job's ranks may meet at the machine's own address, as with `MASTER_ADDR=$(hostname -i)`.
    let own = local_addresses().into_iter().filter_map(|address| match address {
        IpAddr::V4(address) if !address.is_loopback() => Some(address),
        _ => None,
    });
    let own: Vec<_> = own.collect();
    sched::unshare(kinds).map_err(during("namespaces are refused"))?;
    if !rules.allows_network {
        sys::bring_loopback_up(&own).map_err(during("namespaces are refused"))?;
    }
    Ok(())
}

/// The keeper calls this, to map each user in the program's namespace to itself. An ordinary user
/// can map only their own id, and root maps all.
pub fn map_users(process: Pid) -> io::Result<()> {
    for (file, own) in [("uid_map", geteuid().as_raw()), ("gid_map", getegid().as_raw())] {
        let known = fs::read_to_string(format!("/proc/self/{file}"))?;
        let to_itself = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [first, _, count] => format!("{first} {first} {count}\n"),
            _ => String::new(),
        };
        let path = format!("/proc/{process}/{file}");
        if fs::write(&path, known.lines().map(to_itself).collect::<String>()).is_err() {
            fs::write(format!("/proc/{process}/setgroups"), "deny")
                .and_then(|()| fs::write(&path, format!("{own} {own} 1")))
                .map_err(during("namespaces are refused"))?;
        }
    }
    Ok(())
}

pub fn enter_view(folder: &Folder, rules: &Rules, program: &Program) -> io::Result<()> {
    mount(NOTHING, "/", NOTHING, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NOTHING)
        .map_err(during("namespaces are refused"))?;
    let mut view = View::new(folder, program)?;
    view.cover(Path::new("/"))?;
    view.add_kernels_folders(rules)?;
    // Of the sandbox's own folder, only the outbox shows.
    let (inside, outbox) = (under(&view.root, folder.path()), folder.outbox());
    fs::create_dir_all(&inside)?;
    mount(Some("tmpfs"), &inside, Some("tmpfs"), MsFlags::empty(), Some("size=64k"))?;
    view.bind(&outbox)?;
    env::set_current_dir(&view.root)?;
    pivot_root(".", ".").map_err(during("the root cannot be changed"))?;
    Ok(umount2(".", MntFlags::MNT_DETACH)?)
}

struct View {
    /// [`Folder::view`], which holds the upper layers.
    layers: PathBuf,
    /// The same folder mounted once more, with the overlays on top.
    root: PathBuf,
    /// The parent of the overlays' own work folders.
    work: PathBuf,
    overlays: usize,
    mount_points: BTreeSet<PathBuf>,
    working: PathBuf,
    /// Folders where the program is likely to write, and all those above them.
    likely: BTreeSet<PathBuf>,
}

impl View {
    fn new(folder: &Folder, program: &Program) -> io::Result<Self> {
        let (layers, root) = (folder.view(), folder.path().join("root"));
        let (mount_points, working) = (mount_points()?, env::current_dir()?);
        fs::create_dir(&root)?;
        mount(Some(&layers), &root, NOTHING, MsFlags::MS_BIND, NOTHING)?;
        let words = program.command.iter().chain(program.variables.values());
        let named = words.filter_map(|word| Some(Path::new(word.to_str()?.rsplit('=').next()?)));
        let likely = (named.chain([&working, Path::new("/var/tmp")]))
            .filter_map(|path| path.ancestors().find_map(|it| it.canonicalize().ok()))
            .filter(|path| !path.starts_with(folder.path()))
            .flat_map(|path| path.ancestors().map(Path::to_owned).collect::<Vec<_>>())
            .filter(|path| path.is_dir())
            .collect();
        let work = folder.path().join("work");
        Ok(View { layers, root, work, overlays: 0, mount_points, working, likely })
    }

    /// Makes a real file or folder appear in the view, in such a way that it cannot be changed.
    fn cover(&mut self, real: &Path) -> io::Result<()> {
        if ["/proc", "/sys", "/dev"].iter().any(|it| real == Path::new(it)) {
            return Ok(());
        }
        let (Ok(its), layer) = (real.symlink_metadata(), under(&self.layers, real)) else {
            return Ok(());
        };
        if its.is_symlink() {
            symlink(fs::read_link(real)?, layer)?;
        } else if its.is_file() && (its.len() > LARGEST_COPY || fs::copy(real, layer).is_err()) {
            self.show_read_only(real)?;
        } else if its.is_dir() {
            self.make_folder(real)?;
            if has_mount_below(&self.mount_points, real) {
                self.entries(real).iter().try_for_each(|entry| self.cover(entry))?;
            } else if is_read_only(real) {
                self.show_read_only(real)?;
            } else if let Err(error) = self.overlay(real) {
                if self.working.starts_with(real) {
                    return Err(during("overlays are refused")(error));
                }
                self.show_read_only(real)?;
            }
        }
        Ok(())
    }

    /// A folder's entries, with those known to exist even if it cannot be listed, as /home often
    /// cannot.
    fn entries(&self, real: &Path) -> BTreeSet<PathBuf> {
        let listed = fs::read_dir(real).into_iter().flatten().flatten().map(|entry| entry.path());
        let known = self.mount_points.iter().chain(&self.likely).flat_map(|it| it.ancestors());
        listed.chain(known.filter(|it| it.parent() == Some(real)).map(Path::to_owned)).collect()
    }

    fn make_folder(&self, real: &Path) -> io::Result<()> {
        let (layer, its) = (under(&self.layers, real), real.metadata()?);
        fs::create_dir_all(&layer)?;
        if geteuid().is_root() {
            // This fails if the namespace lacks that user.
            let _ = chown(&layer, Some(its.uid()), Some(its.gid()));
        }
        fs::set_permissions(layer, its.permissions())
    }

    fn overlay(&mut self, real: &Path) -> io::Result<()> {
        // A write to /data/me makes the kernel copy /data into the upper layer first, which fails
        // for an ordinary user if root owns /data. So the likely folders are made there beforehand.
        for folder in self.likely.iter().filter(|it| it.starts_with(real)) {
            self.make_folder(folder)?;
        }
        self.overlays += 1;
        let work = self.work.join(self.overlays.to_string());
        fs::create_dir_all(&work)?;
        mount_overlay([real, &under(&self.layers, real), &work], &under(&self.root, real))
    }

    /// Covers /dev/shm with a layer of the real one's size, so that a DataLoader runs out of it as
    /// it really would.
    fn add_shared_memory(&self) -> io::Result<()> {
        let (real, layer) = (Path::new("/dev/shm"), self.work.with_file_name("shm"));
        let Ok(its) = statvfs(real) else { return Ok(()) };
        let options = format!("size={}", its.blocks() * its.fragment_size());
        let target = under(&self.root, real);
        let [upper, work] = ["upper", "work"].map(|name| layer.join(name));
        [&layer, &target].into_iter().try_for_each(fs::create_dir_all)?;
        mount(Some("tmpfs"), &layer, Some("tmpfs"), MsFlags::empty(), Some(&*options))?;
        [&upper, &work].into_iter().try_for_each(fs::create_dir)?;
        fs::set_permissions(&upper, real.metadata()?.permissions())?;
        mount_overlay([real, &upper, &work], &target)
            .or_else(|_| Ok(mount(Some(&upper), &target, NOTHING, MsFlags::MS_BIND, NOTHING)?))
    }

    fn bind(&self, real: &Path) -> io::Result<PathBuf> {
        let target = under(&self.root, real);
        if real.is_dir() {
            fs::create_dir_all(&target)?;
        } else {
            File::create(&target)?;
        }
        mount(Some(real), &target, NOTHING, MsFlags::MS_BIND | MsFlags::MS_REC, NOTHING)?;
        Ok(target)
    }

    /// What cannot be mounted, such as another user's drive, is left empty.
    fn show_read_only(&self, real: &Path) -> io::Result<()> {
        self.bind(real).map_or(Ok(()), |target| {
            sys::make_read_only(&target).map_err(during("a mount cannot be made read-only"))
        })
    }

    fn add_kernels_folders(&mut self, rules: &Rules) -> io::Result<()> {
        // The keeper decides on each write to /proc.
        self.bind(Path::new("/proc"))?;
        self.show_read_only(Path::new("/sys"))?;
        let (dev, terminals) = (self.root.join("dev"), self.root.join("dev/pts"));
        fs::create_dir_all(&terminals)?;
        mount(Some("devpts"), &terminals, Some("devpts"), MsFlags::empty(), Some("ptmxmode=0666"))?;
        devices(rules).iter().try_for_each(|device| self.bind(device).map(drop))?;
        for (name, target) in [
            ("ptmx", "pts/ptmx"),
            ("fd", "/proc/self/fd"),
            ("stdin", "/proc/self/fd/0"),
            ("stdout", "/proc/self/fd/1"),
            ("stderr", "/proc/self/fd/2"),
        ] {
            symlink(target, dev.join(name))?;
        }
        self.add_shared_memory()
    }
}

fn mount_overlay(lower_upper_work: [&Path; 3], target: &Path) -> io::Result<()> {
    // The options have no way to quote a path, so they name descriptors.
    let open = |path| File::options().read(true).custom_flags(libc::O_PATH).open(path);
    let [lower, upper, work] = lower_upper_work.map(open);
    let folders = [lower?, upper?, work?];
    let [lower, upper, work] =
        folders.each_ref().map(|it| format!("/proc/self/fd/{}", it.as_raw_fd()));
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr,volatile");
    Ok(mount(Some("overlay"), target, Some("overlay"), MsFlags::empty(), Some(&*options))?)
}

pub fn is_read_only(path: &Path) -> bool {
    statvfs(path).is_ok_and(|it| it.flags().contains(FsFlags::ST_RDONLY))
}
