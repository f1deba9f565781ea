//! Puts traces into the page, which is one HTML file.

use base64::{Engine, engine::general_purpose::STANDARD};

/// Each embedded trace is a data block that starts like this. Browsers never run one.
pub const TRACE_OPENING: &str = "<script type=\"application/x-whyoom\">";

/// A block like this before it holds the trace's name.
const NAME_OPENING: &str = "<script type=\"application/x-whyoom-name\">";

/// The built page may fetch a trace that its fragment names. A page with a trace inside may not.
const HOSTED_POLICY: &str = "connect-src * data:; worker-src blob: 'self'";
const OFFLINE_POLICY: &str = "connect-src 'none'; worker-src blob:";

/// Only a page that [`hosted`] made has this.
pub const HOSTED_MARK: &str = "<html data-hosted ";

/// `page` for a static host: it registers the service worker beside it.
pub fn hosted(page: &str) -> String {
    page.replacen("<html ", HOSTED_MARK, 1)
}

/// `page` with `files` inside, unable to make any request. They may have `names`.
pub fn with_traces(page: &str, files: &[Vec<u8>], names: &[String]) -> String {
    let block =
        |opening: &str, bytes: &[u8]| format!("{opening}{}</script>\n", STANDARD.encode(bytes));
    let named = |(index, file): (usize, &Vec<u8>)| {
        let name = names.get(index).map(|name| block(NAME_OPENING, name.as_bytes()));
        name.unwrap_or_default() + &block(TRACE_OPENING, file)
    };
    let blocks: String = files.iter().enumerate().map(named).collect();
    page.replacen(HOSTED_POLICY, OFFLINE_POLICY, 1).replacen(
        "</head>",
        &format!("{blocks}</head>"),
        1,
    )
}
