//! `whyoom view`, `whyoom share` and `whyoom site`.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use whyoom_report::{
    share::{self, Post, Shareable},
    words,
};
use whyoom_trace::{Bytes, Redaction, Trace, page, text::printable};

use crate::{
    arguments::Sharing,
    files,
    host::Host,
    terminal::{Result, print, say},
};

const SERVICE_WORKER: &str = include_str!("service-worker.js");

/// Reads a file that ships in the Python package.
pub fn packaged(host: &dyn Host, name: &str) -> Result<String> {
    let path = host.package()?.join(name);
    fs::read_to_string(&path).map_err(|_| {
        files::about(&path, "this installation lacks it; install whyoom again with pip")
    })
}

/// The page with the traces inside, unredacted.
pub fn page_of(host: &dyn Host, paths: &[PathBuf]) -> Result<String> {
    let traces = files::map_traces(paths, |trace| Ok(trace.to_bytes()))?;
    let name = |path: PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (names, traces): (Vec<_>, Vec<_>) =
        traces.into_iter().map(|(path, bytes)| (name(path), bytes)).unzip();
    Ok(page::with_traces(&packaged(host, "page.html")?, &traces, &names))
}

pub fn view(host: &dyn Host, paths: &[PathBuf], output: Option<PathBuf>) -> Result<i64> {
    let page = page_of(host, paths)?;
    let output = output
        .map_or_else(|| files::temporary_folder().map(|folder| folder.join("trace.html")), Ok)?;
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

pub fn share(host: &dyn Host, options: Sharing) -> Result<i64> {
    let Sharing { files: paths, output, max_size, no_source, anonymize, preview, page } = options;
    let redaction = Redaction { drop_source: no_source, replace_names: anonymize };
    let shareable = |trace: Trace| Shareable::new(&trace, redaction);
    let all = || -> Result<Vec<Shareable>> {
        Ok(files::map_traces(&paths, shareable)?.into_iter().map(|(_, run)| run).collect())
    };
    if preview {
        let texts: BTreeSet<String> =
            all()?.iter().flat_map(|run| run.texts()).map(|text| printable(text) + "\n").collect();
        print(&texts.into_iter().collect::<String>())?;
    }
    let Some(output) = output else { return Ok(0) };
    let max_size = max_size.map(|size| size.0);
    let shared = match output.extension().map(|end| end.to_string_lossy().to_lowercase()).as_deref()
    {
        Some("md") => {
            let mut post = Post::default();
            files::map_traces(&paths, |trace| shareable(trace).map(|run| post.add(run)))?;
            post.markdown(max_size, page.as_deref())
        }
        Some("html") => share::html(&packaged(host, "page.html")?, &all()?, max_size),
        Some("whyoom") => match &all()?[..] {
            [run] => share::trace(run, max_size),
            _ => {
                return Err(
                    "a .whyoom file holds one trace; share several as .html, or one at a time"
                        .into(),
                );
            }
        },
        _ => {
            return Err(files::about(
                &output,
                "unknown kind of file; end its name in .md, .html or .whyoom",
            ));
        }
    };
    let share::Shared { bytes, abilities } = shared.map_err(|error| error.to_string())?;
    files::write(&output, &bytes, &paths)?;
    say(&format!("wrote {} ({}).", output.display(), Bytes(bytes.len() as u64)));
    say(&words::redaction(redaction));
    say(&abilities);
    Ok(0)
}

pub fn site(host: &dyn Host, folder: &Path) -> Result<i64> {
    fs::create_dir_all(folder).map_err(|error| files::io_problem(folder, &error))?;
    let index = page::hosted(&packaged(host, "page.html")?);
    let site = [
        ("index.html", index.as_str(), page::HOSTED_MARK),
        ("service-worker.js", SERVICE_WORKER, SERVICE_WORKER.lines().next().unwrap_or_default()),
    ];
    for (name, _, mark) in site {
        let path = folder.join(name);
        if fs::read(&path).is_ok_and(|old| !String::from_utf8_lossy(&old).contains(mark)) {
            return Err(files::about(&path, "whyoom did not write this; choose another folder"));
        }
    }
    for (name, text, _) in site {
        files::write(&folder.join(name), text.as_bytes(), &[])?;
    }
    say(&format!(
        "wrote the site to {}. Any static host can serve it, under any path.",
        folder.display()
    ));
    Ok(0)
}
