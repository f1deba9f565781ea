//! Text as people save and paste it.

use std::borrow::Cow;

/// Reads UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        Cow::Owned(String::from_utf16_lossy(&units))
    };
    match bytes {
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8_lossy(rest),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [1..=255, 0, 1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, 1..=255, 0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes),
    }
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
