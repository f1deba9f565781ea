//! A shared library that torch has loaded: its symbols, and the slots through which it calls them.

use std::{
    ffi::{CString, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use object::{
    Endianness, Object, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, elf,
    read::elf::ElfFile64,
};

pub struct Library {
    path: PathBuf,
    handle: *mut c_void,
    base: usize,
}

impl Library {
    /// `None` if it is not loaded. This never loads one.
    pub fn loaded(path: &Path) -> Option<Self> {
        let name = CString::new(path.as_os_str().as_bytes()).ok()?;
        let mut map: *const usize = std::ptr::null();
        // SAFETY: RTLD_NOLOAD runs no code, and a link map starts with its load address.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let found = !handle.is_null()
                && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0;
            found.then(|| Library { path: path.into(), handle, base: *map })
        }
    }

    fn missing(&self, what: &str) -> String {
        format!("{} has no {what}", self.path.file_name().unwrap_or_default().display())
    }

    pub fn exported(&self, name: &str) -> Result<usize, String> {
        let symbol = CString::new(name).map_err(|_| self.missing(name))?;
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { libc::dlsym(self.handle, symbol.as_ptr()) } as usize;
        if address == 0 { Err(self.missing(name)) } else { Ok(address) }
    }

    /// A function that is not exported, by the start of its name in the file's symbol table.
    pub fn internal(&self, prefix: &str) -> Result<usize, String> {
        let found = self.with_elf(|file| {
            // Names with a dot are fragments that the compiler split off.
            let wanted = |name: &[u8]| name.starts_with(prefix.as_bytes()) && !name.contains(&b'.');
            let mut symbols = file.symbols().chain(file.dynamic_symbols());
            symbols
                .find(|symbol| symbol.name_bytes().is_ok_and(wanted))
                .map(|symbol| symbol.address())
        })?;
        found.map(|address| self.base + address as usize).ok_or_else(|| self.missing(prefix))
    }

    /// The address of each exported function whose name starts with `prefix`, with what `describe`
    /// makes of the rest of that name.
    pub fn exported_with<T>(
        &self,
        prefix: &str,
        describe: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<(usize, T)>, String> {
        self.with_elf(|file| {
            let described = file.dynamic_symbols().filter_map(|symbol| {
                let rest = symbol.name_bytes().ok()?.strip_prefix(prefix.as_bytes())?;
                Some((self.base + symbol.address() as usize, describe(str::from_utf8(rest).ok()?)?))
            });
            described.collect()
        })
    }

    /// For each name, the slots of the global offset table that hold its address.
    pub fn slots(&self, names: &[&str]) -> Result<Vec<Vec<Slot>>, String> {
        self.with_elf(|file| {
            let mut slots = vec![Vec::new(); names.len()];
            let Some((relocations, symbols)) =
                file.dynamic_relocations().zip(file.dynamic_symbol_table())
            else {
                return slots;
            };
            for (offset, relocation) in relocations {
                if let RelocationFlags::Elf {
                    r_type: elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT,
                } = relocation.flags()
                    && let RelocationTarget::Symbol(index) = relocation.target()
                    && let Ok(name) =
                        symbols.symbol_by_index(index).and_then(|symbol| symbol.name_bytes())
                    && let Some(at) = names.iter().position(|wanted| wanted.as_bytes() == name)
                {
                    slots[at].push(Slot(self.base + offset as usize));
                }
            }
            slots
        })
    }

    /// Maps the file, since reading half a gigabyte would be slow.
    fn with_elf<T>(&self, inspect: impl FnOnce(&ElfFile64<Endianness>) -> T) -> Result<T, String> {
        let unreadable =
            |error: &dyn std::fmt::Display| format!("{}: {error}", self.path.display());
        let file = std::fs::File::open(&self.path).map_err(|error| unreadable(&error))?;
        // SAFETY: the process runs from this very file, so changing it would be fatal anyway.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| unreadable(&error))?;
        Ok(inspect(&ElfFile64::parse(&*bytes).map_err(|error| unreadable(&error))?))
    }
}

#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    /// # Safety
    /// `function` must be callable exactly as the function that the slot is for.
    pub unsafe fn redirect(self, function: usize) -> Result<(), String> {
        const PAGE: usize = 4096;
        let page = (self.0 & !(PAGE - 1)) as *mut c_void;
        // SAFETY: the slot is an aligned word in a loaded library's data. Under RELRO its page is
        // read-only; it stays writable, since other pages hold slots that are still to be bound.
        unsafe {
            if libc::mprotect(page, PAGE, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return Err(format!("mprotect: {}", std::io::Error::last_os_error()));
            }
            AtomicUsize::from_ptr(self.0 as *mut usize).store(function, Ordering::Release);
        }
        Ok(())
    }
}
