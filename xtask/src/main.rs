//! `cargo xtask page` builds the viewer into one HTML file. `cargo xtask wasm` only compiles it, and
//! `cargo xtask lint` lints its crates.

mod toolchain;

use std::{env, fs, io::Write, path::Path, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use lzma_rust2::{LzmaOptions, LzmaWriter};
use sha2::{Digest, Sha256};

const PAGE: &str = "recorder/python/whyoom/page.html";
/// Traces to offer as samples. `./run` records them; a build without torch has none.
const SAMPLES: &str = "target/samples";

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    match env::args().nth(1).as_deref() {
        Some("wasm") => wasm(),
        Some("page") => page(),
        Some("lint") => cargo_for_web(
            "clippy",
            &["--quiet", "--package", "whyoom-analyzer-wasm", "--", "--deny", "warnings"],
        ),
        _ => bail!("usage: cargo xtask wasm | page | lint"),
    }
}

fn cargo_for_web(verb: &str, more: &[&str]) -> Result<()> {
    let mut cargo = toolchain::cargo()?;
    cargo.args([verb, "--locked", "--target", toolchain::TARGET]);
    cargo.args(["--package", "whyoom-site", "--package", "whyoom-unpack"]);
    // Linting takes the build's settings, so that it reuses the macros that the build compiled.
    cargo.args(["--profile", "web", "--target-dir", "target/web"]);
    // Panic messages would carry the builder's home folder into every shared page.
    let home = env::var_os("CARGO_HOME")
        .map(Into::into)
        .or(env::home_dir().map(|home| home.join(".cargo")));
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        format!("--remap-path-prefix={}=cargo", home.unwrap_or_default().display()),
    );
    ensure!(cargo.args(more).status()?.success(), "cargo {verb} failed for the page");
    Ok(())
}

fn wasm() -> Result<()> {
    cargo_for_web("build", &[])
}

/// A compiled crate's WASM module, and the script that binds it.
fn bind(library: &str) -> Result<(Vec<u8>, String)> {
    // A worker that is an ES module does not start from file://, so the glue code is a classic
    // script.
    let mut bindings = wasm_bindgen_cli_support::Bindgen::new()
        .input_path(format!("target/web/{}/web/{library}.wasm", toolchain::TARGET))
        .no_modules(true)?
        .typescript(false)
        .remove_name_section(true)
        .remove_producers_section(true)
        .generate_output()?;
    // The generated glue code works out its own URL, which throws in a notebook's frame. It never
    // uses the result.
    let glue = bindings.js().replace("new URL(document.currentScript.src, location.href)", "''");
    let is_code =
        |line: &&str| !["/**", "* ", "*/", "//"].iter().any(|mark| line.starts_with(mark));
    let glue = glue.lines().map(str::trim).filter(is_code).collect::<Vec<_>>().join("\n");
    Ok((bindings.wasm_mut().emit_wasm(), glue))
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(bytes)?;
    Ok(packed.finish()?)
}

fn lzma(bytes: &[u8]) -> Result<Vec<u8>> {
    // WASM's instructions have no alignment, so their position says nothing about them.
    let options = LzmaOptions { pb: 0, nice_len: 273, ..LzmaOptions::with_preset(6) };
    let mut packed = LzmaWriter::new_use_header(Vec::new(), &options, Some(bytes.len() as u64))?;
    packed.write_all(bytes)?;
    Ok(packed.finish()?)
}

fn page() -> Result<()> {
    wasm()?;
    let ((main, glue), (unpacker, unpackers_glue)) = (bind("whyoom_site")?, bind("whyoom_unpack")?);
    // The content security policy has the scripts' hashes. A browser computes those with `\n` line
    // ends, whichever Git has checked out.
    let read = |name: &str| {
        let text = fs::read_to_string(format!("site/static/{name}")).context(name.to_owned());
        text.map(|text| text.replace("\r\n", "\n"))
    };
    let boot = read("boot.js")?.replacen("/* glue */", &unpackers_glue, 1);
    let style = read("style.css")?;
    let hash = |text: &str| format!("'sha256-{}'", STANDARD.encode(Sha256::digest(text)));
    let fields = [
        ("script_hashes", format!("{} {}", hash(&glue), hash(&boot))),
        ("style_hash", hash(&style)),
        ("samples", samples()?),
        ("unpacker", STANDARD.encode(gzip(&unpacker)?)),
        ("wasm", z85::encode(lzma(&main)?)),
        ("style", style),
        ("glue", glue),
        ("boot", boot),
    ];
    let page = fields.iter().fold(read("page.html")?, |page, (name, text)| {
        page.replacen(&format!("{{{{{name}}}}}"), text, 1)
    });
    Ok(fs::write(PAGE, page)?)
}

fn samples() -> Result<String> {
    let mut paths: Vec<_> =
        fs::read_dir(SAMPLES).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    let block = |path: &std::path::PathBuf| {
        let name = path.file_stem().unwrap_or_default().display();
        Ok(format!(
            "<script type=\"text/plain\" id=\"sample-{name}\">{}</script>\n",
            STANDARD.encode(fs::read(path)?)
        ))
    };
    paths.iter().map(block).collect()
}
