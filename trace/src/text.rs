//! Text as people save and paste it.

use std::{borrow::Cow, ops::Range};

use regex_lite::Regex;

use crate::limits;

/// The longest markup is a colour code that sets two colours by their red, green and blue.
const LONGEST_MARKUP: usize = 64;

/// Reads UTF-8, or UTF-16 that starts with a byte-order mark, as PowerShell's `>` writes it.
/// Bytes that are not valid become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Whether a file that starts with these bytes is a log, and no binary file, JSON or page.
pub fn is_log(start: &[u8]) -> bool {
    let text = decode(start);
    !text.contains('\0') && !text.trim_start().starts_with(['{', '<', '\u{fffd}'])
}

/// The part of a log of this length that need not be read, which is empty for a short log.
///
/// The first two bytes stay, and an even number goes, so that what is left of UTF-16 still has its
/// byte-order mark and whole characters.
pub fn unread_part(length: u64) -> Range<u64> {
    let start = length.min(2);
    start..start.max(length.saturating_sub(limits::LOG_END_BYTES as u64) & !1)
}

/// A log without its [`unread_part`].
pub fn end_of_log(log: &[u8]) -> Vec<u8> {
    let unread = unread_part(log.len() as u64);
    [&log[..unread.start as usize], &log[unread.end as usize..]].concat()
}

/// The last `bytes` of a text, or a few less if a character lies across that place.
pub(crate) fn last(text: &str, bytes: usize) -> &str {
    let start = (text.len().saturating_sub(bytes)..).find(|&at| text.is_char_boundary(at));
    &text[start.expect("the end is a boundary")..]
}

/// The first `bytes` of a text, or a few more if a character lies across that place.
pub(crate) fn first(text: &str, bytes: usize) -> &str {
    &text[..text.len() - last(text, text.len().saturating_sub(bytes)).len()]
}

/// Undoes what terminals, HTML and Markdown add inside a line: colour codes, tags, entities and
/// escaped points.
pub(crate) fn without_markup(text: &str) -> String {
    let markup = Regex::new(concat!(
        r"^(?:(?:\x1b|\\u001[bB]|\\x1b|\\033|\^\[|\x{fffd}|␛)\[[0-9;]*m",
        r"|&(?:amp;)*(gt|lt|nbsp|quot|#\d+|#x[0-9a-f]+);",
        r"|</?(br|p|b|strong|code) ?/?>|\\+(\.))",
    ))
    .expect("a fixed pattern");
    let (mut out, mut rest) = (String::new(), text);
    // The pattern is tried only where markup can start. Searching with it is ten times slower.
    while let Some(at) = rest.find(['\x1b', '\\', '^', '\u{fffd}', '␛', '&', '<']) {
        out += &rest[..at];
        rest = &rest[at..];
        let Some(found) = markup.captures(first(rest, LONGEST_MARKUP)) else {
            // Of a run of one character, only the last may start markup after all.
            let character = first(rest, 1);
            let run = rest.len() - rest.trim_start_matches(character).len();
            let (characters, after) = rest.split_at((run - character.len()).max(character.len()));
            out += characters;
            rest = after;
            continue;
        };
        out += match found.iter().skip(1).flatten().next().map(|name| name.as_str()) {
            Some("gt") => ">",
            Some("lt") => "<",
            Some("quot" | "#34") => "\"",
            Some("#39" | "#x27") => "'",
            Some("nbsp") => " ",
            Some("br" | "p") => "\n",
            Some(".") => ".",
            _ => "",
        };
        rest = &rest[found[0].len()..];
    }
    out + rest
}

/// Removes what wrapping and quoting add to a line: white space, quote and comment marks, escaped
/// line ends and a rank's label.
pub(crate) fn squeeze_line(line: &str) -> String {
    let line = line.trim_start_matches(|c: char| c == '>' || c.is_whitespace());
    let after_label = |rest| str::split_once(rest, "]:").map(|parts| parts.1);
    let line = line.strip_prefix("[rank").and_then(after_label).unwrap_or(line);
    let is_noise = |c: char| c.is_whitespace() || "#*`|│\u{ad}\u{200b}\u{2060}\u{feff}".contains(c);
    let mut line = line.replace("\\n", "").replace("\\r", "");
    line.retain(|c| c.is_ascii_alphanumeric() || !is_noise(c));
    // After a digit, `>` compares two figures. Anywhere else it is a quote mark.
    let mut previous = ' ';
    line.retain(|c| std::mem::replace(&mut previous, c).is_ascii_digit() || c != '>');
    line
}

/// Removes all that pasting adds.
pub(crate) fn squeeze(text: &str) -> String {
    without_markup(text).lines().map(squeeze_line).collect::<String>().replace(['<', '>'], "")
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_long_utf16_log_still_decodes() {
        let mut log = vec![0xff, 0xfe];
        log.extend(b"a\0".repeat(limits::LOG_END_BYTES / 2 + 7));
        log.extend(b"z\0");
        let end = end_of_log(&log);
        assert_eq!(end.len(), limits::LOG_END_BYTES + 2);
        assert!(decode(&end).ends_with("aaz"));
        assert_eq!([end_of_log(b"a"), end_of_log(b"abc")], [&b"a"[..], b"abc"]);
    }

    #[test]
    fn only_plain_text_is_a_log() {
        let starts: [&[u8]; 4] = [b"step 1", b"\xff\xfes\0t\0", b" {\"a\"", b"\x80\x04\x95"];
        assert_eq!(starts.map(is_log), [true, true, false, false]);
    }
}
