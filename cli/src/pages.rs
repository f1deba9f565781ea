//! `whyoom view`, `whyoom share` and `whyoom site`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use whyoom_report::{
    share::{self, Shareable},
    words,
};
use whyoom_trace::{Bytes, Redaction, page};

use crate::{
    arguments::Sharing,
    files,
    host::Host,
    terminal::{Result, say},
};

const SERVICE_WORKER: &str = include_str!("service-worker.js");

/// A file that ships in the Python package.
pub fn packaged(host: &dyn Host, name: &str) -> Result<String> {
    let path = host.package()?.join(name);
    fs::read_to_string(&path).map_err(|_| {
        files::about(&path, "this installation lacks it; install whyoom again with pip")
    })
}

pub fn temporary_folder() -> Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("whyoom-").tempdir();
    folder
        .map(tempfile::TempDir::keep)
        .map_err(|error| files::io_problem(&std::env::temp_dir(), &error))
}

/// The page with the traces inside, unredacted.
pub fn page_of(host: &dyn Host, paths: &[PathBuf]) -> Result<String> {
    let traces: Vec<Vec<u8>> =
        files::open_all(paths)?.iter().map(|(_, trace)| trace.to_bytes()).collect();
    Ok(page::with_traces(&packaged(host, "page.html")?, &traces))
}

pub fn view(host: &dyn Host, paths: &[PathBuf], output: Option<PathBuf>) -> Result<i32> {
    let page = page_of(host, paths)?;
    let output =
        output.map_or_else(|| temporary_folder().map(|folder| folder.join("trace.html")), Ok)?;
    files::refuse_other_kind(&output, "html", paths)?;
    files::write(&output, page.as_bytes(), paths)?;
    let opened = host.open_in_browser(&output)?;
    say(&format!(
        "wrote {}. {}",
        output.display(),
        if opened { "It is opening in your browser." } else { "Open it in a browser." }
    ));
    Ok(0)
}

pub fn share(host: &dyn Host, options: Sharing) -> Result<i32> {
    let Sharing { files: paths, output, max_size, no_source, anonymize } = options;
    let redaction = Redaction { drop_source: no_source, replace_names: anonymize };
    let shareable = |(path, trace): (PathBuf, _)| {
        Shareable::new(&trace, redaction).map_err(|error| files::about(&path, error))
    };
    let runs = files::open_all(&paths)?.into_iter().map(shareable).collect::<Result<Vec<_>>>()?;
    let max_size = max_size.map(|size| size.0);
    let bytes = match (
        output.extension().map(|end| end.to_string_lossy().to_lowercase()).as_deref(),
        runs.as_slice(),
    ) {
        (Some("md"), _) => share::markdown(&runs, None, max_size).map(String::into_bytes),
        (Some("html"), _) => {
            share::html(&packaged(host, "page.html")?, &runs, max_size).map(String::into_bytes)
        }
        (Some("whyoom"), [run]) => run.file(max_size),
        (Some("whyoom"), _) => {
            return Err(
                "a .whyoom file holds one trace; share several as .html, or one at a time".into()
            );
        }
        _ => {
            return Err(files::about(
                &output,
                "unknown kind of file; end its name in .md, .html or .whyoom",
            ));
        }
    };
    let bytes = bytes.map_err(|error| error.to_string())?;
    files::write(&output, &bytes, &paths)?;
    say(&format!("wrote {} ({}).", output.display(), Bytes(bytes.len() as u64)));
    say(&words::redaction(redaction));
    Ok(0)
}

pub fn site(host: &dyn Host, folder: &Path) -> Result<i32> {
    fs::create_dir_all(folder).map_err(|error| files::io_problem(folder, &error))?;
    files::write(
        &folder.join("index.html"),
        page::hosted(&packaged(host, "page.html")?).as_bytes(),
        &[],
    )?;
    files::write(&folder.join("service-worker.js"), SERVICE_WORKER.as_bytes(), &[])?;
    say(&format!(
        "wrote the site to {}. Any static host can serve it, under any path.",
        folder.display()
    ));
    Ok(0)
}
