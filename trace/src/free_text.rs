//! Blanks the strings and comments in a line of Python, and finds the dictionary keys that it has
//! as literals.
//!
//! A trace has only single lines, which may be cut short or lie inside a longer string. So whatever
//! cannot be shown to be code is blanked.

/// What stands for the text that was taken out.
pub const BLANK: &str = "…";
/// How deep strings may nest inside the braces of f-strings. A line with more is blanked whole.
const DEEPEST_NESTING: usize = 8;

/// `load("a", d["b"])  # c` becomes `load("…", d["…"])`.
pub fn without_free_text(line: &str) -> String {
    let Some(pieces) = pieces(line) else { return BLANK.into() };
    let shown = pieces.into_iter().map(|piece| match piece {
        Piece::Code(code) => code.into(),
        Piece::String { quote, text: "" } => format!("{quote}{quote}"),
        Piece::String { quote, .. } => format!("{quote}{BLANK}{quote}"),
    });
    shown.collect::<String>().trim_end().into()
}

/// The string literals that are used as subscripts: `val` in `log["val"].append(x)`, but not `a` in
/// `x = ["a"]`, which is a list.
pub fn subscripts(line: &str) -> Vec<&str> {
    let pieces = pieces(line).unwrap_or_default();
    let key = |three: &[Piece<'_>]| match three {
        [Piece::Code(before), Piece::String { .. }, Piece::Code(after)] => {
            let ends_value = |c: char| c.is_alphanumeric() || "_)]".contains(c);
            before.strip_suffix('[').is_some_and(|it| it.ends_with(ends_value))
                && after.starts_with(']')
        }
        _ => false,
    };
    let keys = pieces.windows(3).filter(|three| key(three));
    keys.filter_map(
        |three| if let Piece::String { text, .. } = three[1] { Some(text) } else { None },
    )
    .collect()
}

#[derive(Clone, Copy)]
enum Piece<'a> {
    Code(&'a str),
    String { quote: char, text: &'a str },
}

/// Splits a line into code and strings, and drops its comment. `None` if the line may have begun
/// inside a string.
fn pieces(line: &str) -> Option<Vec<Piece<'_>>> {
    if line.contains("\"\"\"") || line.contains("'''") {
        return None;
    }
    let (mut pieces, mut rest) = (Vec::new(), line);
    loop {
        let (code, after) = rest.split_at(rest.find(['"', '\'', '#']).unwrap_or(rest.len()));
        pieces.push(Piece::Code(code));
        let Some(quote) = after.chars().next().filter(|c| *c != '#') else { return Some(pieces) };
        let length = string_length(code, after, 0)?;
        pieces.push(Piece::String { quote, text: &after[1..length - 1] });
        rest = &after[length..];
    }
}

/// The length of the string that `text` starts with, counting both quotes. `before` is the code
/// before it, which ends with any prefix such as `f`.
fn string_length(before: &str, text: &str, nesting: usize) -> Option<usize> {
    let prefix = before.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    let has_fields =
        ["f", "fr", "rf", "t", "tr", "rt"].iter().any(|it| prefix.eq_ignore_ascii_case(it));
    let (bytes, mut at, mut braces) = (text.as_bytes(), 1, 0);
    if nesting > DEEPEST_NESTING {
        return None;
    }
    loop {
        match *bytes.get(at)? {
            b'\\' if !matches!(bytes.get(at + 1), Some(b'{' | b'}')) => at += 1,
            b'{' if has_fields && braces == 0 && bytes.get(at + 1) == Some(&b'{') => at += 1,
            b'{' if has_fields => braces += 1,
            b'}' if braces > 0 => braces -= 1,
            // Since Python 3.12, a string in a field may have the same quotes as the one around it.
            b'"' | b'\'' if braces > 0 => {
                at += string_length(&text[..at], &text[at..], nesting + 1)? - 1
            }
            quote if quote == bytes[0] => return Some(at + 1),
            _ => {}
        }
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_string_and_comment_goes() {
        for (line, shared) in [
            (r#"a = load("pw=x", b'y', sep="")  # ask jo"#, r#"a = load("…", b'…', sep="")"#),
            (r##"a = "it's #1" + 'say "x"' + "\"x\\" + y"##, r#"a = "…" + '…' + "…" + y"#),
            (r#"log(f"{d["secret"]:>{w}} {{", x)"#, r#"log(f"…", x)"#),
            (r#"open(rf"C:\{d["secret"]}")"#, r#"open(rf"…")"#),
            (r#"x = 1 if"{" else é("é")"#, r#"x = 1 if"…" else é("…")"#),
            ("y = torch.max(x, 1) / 2", "y = torch.max(x, 1) / 2"),
        ] {
            assert_eq!(without_free_text(line), shared);
            assert_eq!(without_free_text(shared), shared);
        }
    }

    #[test]
    fn a_line_that_may_begin_inside_a_string_goes_whole() {
        for line in [r#"password=x""").cuda()"#, r#"password=x").cuda()"#, r#"load("cut sho"#] {
            assert_eq!(without_free_text(line), BLANK);
        }
    }

    #[test]
    fn a_subscript_is_told_from_a_list() {
        let line = r#"log['val']["a"] = ["b"] + f(x)["c"] + d[f"e"] + d["f" + g]  # d["h"]"#;
        assert_eq!(subscripts(line), ["val", "a", "c"]);
    }
}
