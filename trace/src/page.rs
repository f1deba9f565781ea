//! Puts traces into the page, which is one HTML file.

use base64::{Engine, engine::general_purpose::STANDARD};

/// Each embedded trace is a data block that starts like this. Browsers never run one.
pub const TRACE_OPENING: &str = "<script type=\"application/x-whyoom\">";

/// The opening of the block that holds a trace's name. It comes right before that trace's block.
const NAME_OPENING: &str = "<script type=\"application/x-whyoom-name\">";

/// The two content security policies. The page as built may fetch a trace that its address names,
/// while a page with a trace inside may make no request.
const HOSTED_POLICY: &str = "connect-src * data:; worker-src blob: 'self'";
const OFFLINE_POLICY: &str = "connect-src 'none'; worker-src blob:";

/// Only a page that [`hosted`] made has this.
pub const HOSTED_MARK: &str = "<html data-hosted ";

/// `page` for a static host: it registers the service worker beside it.
pub fn hosted(page: &str) -> String {
    page.replacen("<html ", HOSTED_MARK, 1)
}

/// `page` for `whyoom view --follow`: it asks the server that it came from for traces.
pub fn following(page: &str) -> String {
    page.replacen("<html ", "<html data-follows ", 1)
}

/// Each sample of the welcome screen is one line that starts like this.
const SAMPLE_OPENING: &str = "<script type=\"text/plain\" id=\"sample-";

pub fn without_samples(page: &str) -> String {
    page.split_inclusive('\n').filter(|line| !line.starts_with(SAMPLE_OPENING)).collect()
}

/// A copy of `page` that has `files` inside, has no samples, and can make no request. `names`
/// has their names, and may be shorter.
pub fn with_traces(page: &str, files: &[Vec<u8>], names: &[String]) -> String {
    let block =
        |opening: &str, bytes: &[u8]| format!("{opening}{}</script>\n", STANDARD.encode(bytes));
    let named = |(index, file): (usize, &Vec<u8>)| {
        let name = names.get(index).map(|name| block(NAME_OPENING, name.as_bytes()));
        name.unwrap_or_default() + &block(TRACE_OPENING, file)
    };
    let blocks: String = files.iter().enumerate().map(named).collect();
    without_samples(page).replacen(HOSTED_POLICY, OFFLINE_POLICY, 1).replacen(
        "</head>",
        &format!("{blocks}</head>"),
        1,
    )
}
