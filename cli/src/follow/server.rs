//! `whyoom view --follow`: hands a growing trace's bytes to the page, which analyses them as ever.
//!
//! It listens on loopback only, and answers nothing but these, each under a random token:
//!
//! | Path | Answer |
//! |---|---|
//! | `/TOKEN/` | The page |
//! | `/TOKEN/traces` | A line for each trace: `written`, `closed` or `gone`, a space, and its name |
//! | `/TOKEN/trace/INDEX/OFFSET` | That trace's bytes, from the offset on |

use std::{net::Ipv4Addr, path::PathBuf, thread};

use tiny_http::{Header, Method, Response, Server};
use whyoom_trace::{page, text::printable};

use super::source::{self, Source};
use crate::{
    files,
    host::Host,
    pages,
    terminal::{Result, say},
};

const TEXT: &str = "text/plain; charset=utf-8";
const HEADERS: [(&str, &str); 4] = [
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    // The page itself may fetch from anywhere, as a hosted one has to.
    ("Content-Security-Policy", "connect-src 'self'; frame-ancestors 'none'"),
];

struct Site<'a> {
    page: String,
    names: &'a [PathBuf],
    /// A trace keeps its index for good, also if its file goes away.
    sources: Vec<Source>,
}

impl Site<'_> {
    /// The type and the body for a path under the token.
    fn answer(&mut self, path: &str) -> Option<(&'static str, Vec<u8>)> {
        match path.split('/').collect::<Vec<_>>()[..] {
            [""] => Some(("text/html; charset=utf-8", self.page.clone().into())),
            ["traces"] => Some((TEXT, self.list().into())),
            ["trace", index, offset] => {
                let source = self.sources.get(index.parse::<usize>().ok()?)?;
                Some(("application/octet-stream", source.read_from(offset.parse().ok()?).ok()?))
            }
            _ => None,
        }
    }

    fn list(&mut self) -> String {
        for path in source::traces_of(self.names) {
            if self.sources.iter().all(|known| known.path != path) {
                self.sources.push(Source::new(path));
            }
        }
        let line = |source: &mut Source| {
            let state = match source.is_written() {
                _ if source.check().is_err() => "gone",
                true => "written",
                false => "closed",
            };
            format!("{state} {}\n", printable(&source.name()))
        };
        self.sources.iter_mut().map(line).collect()
    }
}

pub fn serve(host: &dyn Host, names: &[PathBuf]) -> Result<i64> {
    source::wait_for(names)?;
    let page = page::following(&pages::packaged(host, "page.html")?);
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(|error| format!("no token could be made ({error})"))?;
    let prefix = format!("/{:032x}/", u128::from_le_bytes(secret));
    let server = Server::http((Ipv4Addr::LOCALHOST, 0))
        .map_err(|error| format!("no port could be opened ({error}); try `whyoom watch`"))?;
    let address = format!("http://{}{prefix}", server.server_addr());
    let next = if open(host, &address)? {
        "It is opening in your browser"
    } else {
        "Open it in a browser"
    };
    say(&format!("following at {address} . {next}. Ctrl-C ends this, and not the job."));
    let mut site = Site { page, names, sources: Vec::new() };
    site.list();
    for request in server.incoming_requests() {
        let path = request.url().strip_prefix(&prefix).filter(|_| *request.method() == Method::Get);
        let (status, (kind, body)) = match path.and_then(|path| site.answer(path)) {
            Some(answer) => (200, answer),
            None => (404, (TEXT, "Not found. Use the whole address that whyoom printed.".into())),
        };
        let headers = HEADERS.into_iter().chain([("Content-Type", kind)]);
        let headers = headers.filter_map(|(name, value)| Header::from_bytes(name, value).ok());
        let response = headers.fold(Response::from_data(body), Response::with_header);
        // Whoever asked may be slow to send or to read, or have left.
        let respond = move || request.respond(response.with_status_code(status));
        let _ = thread::Builder::new().spawn(respond);
    }
    Ok(0)
}

/// Other users can read a browser's command line, so it gets a private file that leads on.
fn open(host: &dyn Host, address: &str) -> Result<bool> {
    let folder = files::temporary_folder()?;
    let (path, html) = (
        folder.join("follow.html"),
        format!(r#"<meta http-equiv="refresh" content="0; url={address}">"#),
    );
    files::write(&path, html.as_bytes(), &[])?;
    let has_opened = host.open_in_browser(&path)?;
    if !has_opened {
        let _ = std::fs::remove_dir_all(folder);
    }
    Ok(has_opened)
}
