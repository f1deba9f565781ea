//! Builds the virtual GPU, since maturin builds only one library. pyproject.toml ships the results.

use std::{env, fs, path::PathBuf, process::Command};

/// The other names by which programs open the driver's libraries.
const ALIASES: [&str; 3] = ["libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo has not set {name}"))
}

fn run(command: &mut Command) {
    assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
}

fn main() {
    println!("cargo::rerun-if-changed=../virtual-gpu");
    if variable("CARGO_CFG_TARGET_OS") != "linux" || variable("PROFILE") != "release" {
        return;
    }
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    run(Command::new(variable("CARGO"))
        .args(["build", "--release", "--package", "whyoom-virtual-gpu", "--target", &target])
        .args(["--config", "profile.release.strip=true", "--target-dir"])
        .arg(out.join("target")));
    let (built, library) =
        (out.join("target").join(&target).join("release"), out.join("libcuda.so.1"));
    fs::copy(built.join("libvirtual_gpu.so"), &library).expect("the library was built");
    for name in ALIASES {
        run(Command::new(variable("RUSTC"))
            .args(["../virtual-gpu/alias.rs", "--crate-type=cdylib", "-Cpanic=abort", "-O"])
            .args(["--target", &target, &format!("-Clink-arg=-Wl,-soname,{name}")])
            .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
            .args(["-Clink-arg=-Wl,--no-as-needed", &format!("-Clink-arg={}", library.display())])
            .arg("-o")
            .arg(out.join(name)));
    }
}
