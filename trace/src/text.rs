//! Text as people save and paste it.

use std::borrow::Cow;

/// Reads UTF-8, or UTF-16 that starts with a byte-order mark, as PowerShell's `>` writes it.
/// Bytes that are not valid become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Removes what pasting adds: white space, quote and comment marks, escapes and colour codes.
pub(crate) fn squeeze(text: &str) -> String {
    let noise = r"(?:\x1b|\\u001[bB]|\\x1b|\\033|\^\[|\x{fffd})\[[0-9;]*m|\[rank\d+\]:|&(?:amp;)*(?:gt|lt|nbsp|quot|#\d+|#x[0-9a-f]+);|</?(?:br|p|b|strong|code) ?/?>|\\[nr]";
    let noise = regex_lite::Regex::new(noise).expect("a fixed pattern");
    let invisible = |c: char| c.is_whitespace() || "\u{ad}\u{200b}\u{2060}\u{feff}".contains(c);
    noise
        .replace_all(text, "")
        .chars()
        .filter(|&c| !invisible(c) && !">#*`|│".contains(c))
        .collect()
}

/// Makes a stranger's text safe to show on one line of a terminal, a page or Markdown.
pub fn printable(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| {
            if c == '\t' {
                ' '
            } else if c.is_control() || reorders(c) {
                '\u{fffd}'
            } else {
                c
            }
        })
        .collect()
}
