//! The scratch copy, for where there are no overlays.
//!
//! It mirrors the real disks, mostly by links. With `/home/me/net` as the working folder:
//!
//! ```text
//! view/usr                  → /usr
//! view/home/me/data         → /home/me/data
//! view/home/me/net/train.py   a copy, so that paths made from `__file__` stay inside
//! view/home/me/net/out/a.pt → /home/me/net/out/a.pt
//! ```
//!
//! A link is replaced by a copy just before the program writes through it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use crate::{
    Program, Rules,
    folder::{Folder, under},
};

/// Folders of the working folder are mirrored at the start until they have this many entries in
/// all, which takes about 0.2 s. The rest, usually data sets, wait for the first write.
const MOST_ENTRIES_AT_START: usize = 5000;
/// Files up to this size are copied, until the copies have taken about 0.1 s.
const LARGEST_COPY: u64 = 1 << 20;
const COPIED_BYTES: u64 = 64 << 20;
/// Making a file costs as much time as copying this many bytes.
const BYTES_OF_A_FILE: u64 = 64 << 10;
const SCRIPTS: [&str; 2] = ["py", "sh"];
/// Variables that name a folder in which libraries keep things.
const CACHES: [&str; 8] = [
    "HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_HOME",
];
/// Hugging Face's libraries resolve the links in a cache's path, which would lead them outside.
const RESOLVED_CACHES: [(&str, &str); 3] =
    [("HOME", ".cache/huggingface"), ("XDG_CACHE_HOME", "huggingface"), ("HF_HOME", "")];

pub struct ScratchCopy {
    sandbox: PathBuf,
    view: PathBuf,
    /// The real working folder, and not its mirror in the view.
    working: PathBuf,
    /// What is left of [`COPIED_BYTES`].
    spare_bytes: u64,
    /// What whyoom has put in the view since [`Self::take_new_entries`] was last called.
    new_entries: Vec<PathBuf>,
}

impl ScratchCopy {
    /// Also points the program's arguments and variables at the copy.
    pub fn create(folder: &Folder, rules: &Rules, program: &mut Program) -> io::Result<Self> {
        let (sandbox, view, working) = (folder.path().into(), folder.view(), env::current_dir()?);
        let mut copy = ScratchCopy {
            sandbox,
            view,
            working,
            spare_bytes: COPIED_BYTES,
            new_entries: Vec::new(),
        };
        let (view, working) = (copy.view.clone(), copy.working.clone());
        copy.fill(working.ancestors().last().unwrap_or(&working), &view, false)?;
        copy.open_way_to(&working)?;
        copy.mirror_small_folders()?;
        for (path, contents) in &rules.replaced_files {
            copy.open_way_to(path.parent().unwrap_or(path))?;
            let inside = under(&view, path);
            fs::remove_file(&inside)?;
            fs::write(&inside, contents)?;
        }
        copy.redirect(program)?;
        Ok(copy)
    }

    pub fn working_folder(&self) -> PathBuf {
        under(&self.view, &self.working)
    }

    #[cfg(target_os = "linux")]
    pub fn take_new_entries(&mut self) -> Vec<PathBuf> {
        std::mem::take(&mut self.new_entries)
    }

    /// If `link` leads from the view to a real file or folder, puts a copy in its place and returns
    /// true. A file that is about to be emptied gets no contents.
    #[cfg(target_os = "linux")]
    pub fn replace_link(&mut self, link: &Path, is_emptied: bool) -> io::Result<bool> {
        let real = fs::read_link(link)?;
        let is_kernels = ["/dev", "/proc", "/sys"].iter().any(|it| real.starts_with(it))
            && !real.starts_with("/dev/shm");
        let leaves_view = real.is_absolute() && !real.starts_with(&self.sandbox);
        if !link.starts_with(&self.view) || !leaves_view || is_kernels {
            return Ok(false);
        }
        match fs::metadata(&real) {
            Ok(it) if it.is_dir() => self.open(link, self.is_project_folder(&real))?,
            Ok(it) if it.is_file() => {
                let copy = tempfile::NamedTempFile::new_in(&self.sandbox)?;
                if !is_emptied {
                    fs::copy(&real, &copy)?;
                }
                fs::set_permissions(&copy, it.permissions())?;
                copy.persist(link)?;
            }
            Ok(_) => return Ok(false),
            Err(_) => fs::remove_file(link)?,
        }
        Ok(true)
    }

    /// Whether a folder belongs to the user's project. Those are mirrored with their subfolders,
    /// since the program may walk them, and `os.walk` does not follow links. Hidden folders belong
    /// to tools.
    fn is_project_folder(&self, real: &Path) -> bool {
        let is_hidden = |name: &OsStr| name.as_encoded_bytes().starts_with(b".");
        real.strip_prefix(&self.working).is_ok_and(|inside| !inside.iter().any(is_hidden))
            && self.working.parent().is_some()
            && !real.starts_with(&self.sandbox)
            && is_on_same_disk(real, &self.working)
    }

    fn mirror_small_folders(&mut self) -> io::Result<()> {
        let count = |real: &Path| {
            WalkDir::new(real)
                .same_file_system(true)
                .into_iter()
                .take(MOST_ENTRIES_AT_START)
                .count()
        };
        let mut folders: Vec<(usize, PathBuf)> = (fs::read_dir(&self.working)?.flatten())
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
            .filter(|real| self.is_project_folder(real))
            .map(|real| (count(&real), real))
            .collect();
        folders.sort();
        let mut total = 0;
        for (entries, real) in folders {
            total += entries;
            let inside = under(&self.view, &real);
            if total < MOST_ENTRIES_AT_START && inside.is_symlink() {
                self.open(&inside, true)?;
            }
        }
        Ok(())
    }

    /// Makes `real`, and each folder above it, a true folder in the view, as far as they exist.
    fn open_way_to(&mut self, real: &Path) -> io::Result<()> {
        for folder in real.ancestors().collect::<Vec<_>>().into_iter().rev() {
            let inside = under(&self.view, folder);
            if inside.is_symlink() && inside.is_dir() {
                self.open(&inside, false)?;
            }
        }
        Ok(())
    }

    /// Replaces a link to a folder with a folder of links.
    fn open(&mut self, link: &Path, with_subfolders: bool) -> io::Result<()> {
        let real = link.canonicalize()?;
        fs::remove_file(link)?;
        fs::create_dir(link)?;
        self.new_entries.push(link.into());
        self.fill(&real, link, with_subfolders)
    }

    fn fill(&mut self, real: &Path, inside: &Path, with_subfolders: bool) -> io::Result<()> {
        for entry in fs::read_dir(real).into_iter().flatten().flatten() {
            let (from, to) = (entry.path(), inside.join(entry.file_name()));
            let Ok(kind) = entry.file_type() else { continue };
            let is_script = from.extension().is_some_and(|its| SCRIPTS.iter().any(|it| its == *it));
            if kind.is_dir() && with_subfolders && self.is_project_folder(&from) {
                fs::create_dir(&to)?;
                self.fill(&from, &to, true)?;
            } else if let Ok(target) = fs::read_link(&from) {
                link(&target, &to)?;
            } else if !(kind.is_file()
                && (is_script || self.can_spare_copy(&entry))
                && copy_file(&from, &to).is_ok())
            {
                link(&from, &to)?;
            }
            self.new_entries.push(to);
        }
        // The way to the working folder must exist even through a folder that cannot be listed, as
        // /home often cannot.
        let next = self.working.ancestors().find(|folder| folder.parent() == Some(real));
        if let Some((from, name)) = next.and_then(|from| Some((from, from.file_name()?)))
            && !inside.join(name).exists()
        {
            link(from, &inside.join(name))?;
        }
        Ok(())
    }

    /// Whether to copy a file, and not link to it. A program can tell a link, by `Path.resolve()`
    /// or `find -type f`, so the project's small files are copied while the budget lasts.
    fn can_spare_copy(&mut self, file: &fs::DirEntry) -> bool {
        let bytes = file.metadata().map_or(u64::MAX, |it| it.len().max(BYTES_OF_A_FILE));
        let is_copied =
            bytes <= LARGEST_COPY.min(self.spare_bytes) && file.path().starts_with(&self.working);
        self.spare_bytes -= if is_copied { bytes } else { 0 };
        is_copied
    }

    fn redirect(&mut self, program: &mut Program) -> io::Result<()> {
        let path = |name: &str| program.variable(name).map(PathBuf::from);
        let caches: Vec<_> = (CACHES.into_iter())
            .filter_map(|name| Some((name, path(name).filter(|it| it.is_absolute())?)))
            .collect();
        for (name, below) in RESOLVED_CACHES {
            for kind in ["hub", "datasets"] {
                path(name).map_or(Ok(()), |it| self.open_way_to(&it.join(below).join(kind)))?;
            }
        }
        for (name, real) in caches {
            self.open_way_to(&real)?;
            program.set(name, under(&self.view, &real));
        }
        program.set("PWD", self.working_folder());
        if let Some(paths) = program.variable("PYTHONPATH") {
            let moved = env::split_paths(paths).map(|path| self.moved(path.as_os_str()));
            program.set("PYTHONPATH", env::join_paths(moved).map_err(io::Error::other)?);
        }
        for (index, word) in program.command.iter_mut().enumerate() {
            let moved = self.moved(word);
            // The executable's path is changed only for a shell script. An interpreter finds its
            // packages by its own path.
            if index > 0 || Path::new(word).extension().is_some_and(|its| its == "sh") {
                *word = moved;
            }
        }
        Ok(())
    }

    /// Points a path in the working folder at the copy, also after `=` as in
    /// `--to=/home/me/net/out`. Any other word is returned unchanged.
    fn moved(&self, word: &OsStr) -> OsString {
        let (name, value) = match word.to_str().and_then(|word| word.split_once('=')) {
            Some((name, value)) if !Path::new(word).is_absolute() => {
                (format!("{name}="), value.as_ref())
            }
            _ => (String::new(), Path::new(word)),
        };
        // The working folder may be known by a path with links in it.
        let is_working = |folder: &&Path| folder.canonicalize().is_ok_and(|it| it == self.working);
        let inside = (value.ancestors().filter(|_| value.is_absolute()).find(is_working))
            .and_then(|folder| value.strip_prefix(folder).ok())
            .filter(|_| self.working.parent().is_some() && !value.starts_with(&self.sandbox));
        let Some(inside) = inside else { return word.into() };
        let mut moved = OsString::from(name);
        moved.push(self.working_folder().join(inside));
        if word.as_encoded_bytes().ends_with(b"/") && !moved.as_encoded_bytes().ends_with(b"/") {
            moved.push("/");
        }
        moved
    }
}

/// Keeps the time of modification too, since programs choose the latest checkpoint by it.
fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to).inspect_err(|_| drop(fs::remove_file(to)))?;
    let _ = fs::File::open(to).and_then(|it| it.set_modified(from.metadata()?.modified()?));
    Ok(())
}

#[cfg(unix)]
fn link(target: &Path, at: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, at)
}

#[cfg(windows)]
fn link(target: &Path, at: &Path) -> io::Result<()> {
    use std::os::windows::fs::{symlink_dir, symlink_file};
    if target.is_dir() { symlink_dir(target, at) } else { symlink_file(target, at) }
}

/// A mounted drive may be remote, and slow to list.
fn is_on_same_disk(one: &Path, other: &Path) -> bool {
    #[cfg(unix)]
    let disk =
        |path: &Path| path.metadata().ok().map(|it| std::os::unix::fs::MetadataExt::dev(&it));
    #[cfg(windows)]
    let disk = |path: &Path| path.ancestors().last().map(Path::to_owned);
    disk(one) == disk(other)
}
