//! Finds a Rust toolchain that can build for wasm32, and gets one if there is none.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

pub const TARGET: &str = "wasm32-unknown-unknown";
/// An environment variable. It names a folder whose `bin` has a cargo and a rustc with the target.
const OVERRIDE: &str = "WHYOOM_WASM_TOOLCHAIN";
/// conda-forge has the compiler and the target's library as a pair at this version.
const CONDA_RUST: &str = "1.96";
/// How long to wait for rustup, which retries for minutes if it cannot reach its server.
const RUSTUP_PATIENCE: Duration = Duration::from_secs(60);

/// A `cargo` command that can build for [`TARGET`].
pub fn cargo() -> Result<Command> {
    let Some(prefix) = find()? else { return Ok(Command::new("cargo")) };
    // Only PATH changes: activating a conda environment would also swap the host's linker.
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths([prefix.join("bin")].into_iter().chain(env::split_paths(&inherited)))?;
    let mut cargo = Command::new(prefix.join("bin/cargo"));
    cargo.env("PATH", path).env_remove("CARGO").env_remove("RUSTC").env_remove("LD_LIBRARY_PATH");
    Ok(cargo)
}

/// The folder of a toolchain with the target. `None` means the toolchain that is already on PATH.
fn find() -> Result<Option<PathBuf>> {
    if let Some(prefix) = env::var_os(OVERRIDE) {
        return Ok(Some(prefix.into()));
    }
    let cached = cache().join("wasm-toolchain");
    let is_cached = || has_target(&cached.join("bin/rustc"));
    if has_target("rustc".as_ref()) {
        return Ok(None);
    }
    if !is_cached() {
        if add_with_rustup() && has_target("rustc".as_ref()) {
            return Ok(None);
        }
        let packages = [format!("rust={CONDA_RUST}"), format!("rust-std-{TARGET}={CONDA_RUST}")];
        let create = ["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"];
        let _ = Command::new("micromamba").args(create).arg(&cached).args(packages).status();
    }
    if !is_cached() {
        bail!(
            "no Rust toolchain here builds for {TARGET}. Run `rustup target add {TARGET}`, install micromamba, or set {OVERRIDE}."
        );
    }
    Ok(Some(cached))
}

fn cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    let default = || env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("whyoom");
    env::var_os("WHYOOM_CACHE").map_or_else(default, PathBuf::from)
}

fn has_target(rustc: &Path) -> bool {
    let output =
        Command::new(rustc).args(["--print", "target-libdir", "--target", TARGET]).output();
    output.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
}

fn add_with_rustup() -> bool {
    let Ok(mut rustup) =
        Command::new("rustup").args(["target", "add", TARGET]).stderr(Stdio::null()).spawn()
    else {
        return false;
    };
    let started = Instant::now();
    while matches!(rustup.try_wait(), Ok(None)) && started.elapsed() < RUSTUP_PATIENCE {
        thread::sleep(Duration::from_millis(200));
    }
    let _ = rustup.kill();
    rustup.wait().is_ok_and(|status| status.success())
}
