//! Puts traces into the page, which is one HTML file.

use base64::{Engine, engine::general_purpose::STANDARD};

/// Each embedded trace is a data block that starts like this. Browsers never run one.
pub const TRACE_OPENING: &str = "<script type=\"application/x-whyoom\">";

/// The built page may fetch a trace that its fragment names. A page with a trace inside may not.
const HOSTED_POLICY: &str = "connect-src * data:; worker-src blob: 'self'";
const OFFLINE_POLICY: &str = "connect-src 'none'; worker-src blob:";

/// Only a page that [`hosted`] made has this.
pub const HOSTED_MARK: &str = "<html data-hosted ";

/// `page` for a static host: it registers the service worker beside it.
pub fn hosted(page: &str) -> String {
    page.replacen("<html ", HOSTED_MARK, 1)
}

/// `page` with `files` inside, unable to make any request.
pub fn with_traces(page: &str, files: &[Vec<u8>]) -> String {
    let blocks: String = files
        .iter()
        .map(|file| format!("{TRACE_OPENING}{}</script>\n", STANDARD.encode(file)))
        .collect();
    page.replacen(HOSTED_POLICY, OFFLINE_POLICY, 1).replacen(
        "</head>",
        &format!("{blocks}</head>"),
        1,
    )
}
