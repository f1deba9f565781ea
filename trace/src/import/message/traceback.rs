//! The traceback that belongs to an error, as Python, IPython, rich or pytest prints it.

use regex_lite::Regex;
use whyoom_semantics::Call;

use crate::text;

/// A traceback of a hundred calls is this long when rich draws a box around its source lines.
const LONGEST_TRACEBACK: usize = 256 << 10;
/// No style prints more lines between its last call and its error, or between an error and the
/// traceback that follows it. A call that is further off belongs to something else.
const MOST_LINES_APART: usize = 40;
const HEADER: &str = "Traceback (most recent call";

/// A file and its function, in these forms:
///
/// - Python: `File "a.py", line 3, in f`
/// - IPython 8, rich and pytest: `File a.py:3, in Net.f(x)`, `a.py:3 in f` and `a.py:3: in f`
/// - VS Code, which makes links: `File [a.py:3](file:///a.py:3), in f(x)`
/// - IPython 7: `a.py in f(x)`
/// - A notebook's cell: `Cell In[2], line 3, in f(x)` and `<ipython-input-2-ab> in f(x)`
const CALL: &str = concat!(
    r#"([^"'\s,│\[]+\.py|<ipython-input-[\w-]+>|(?:Cell|Input) In ?\[\d+\])"#,
    r#"(?:(?:\\*")?(?:, line \d+|:\d+)?(?:\]\([^)\s]*\))?[,:]? in[\s│]+(?:\w+\.)*(<?\w+>?)|, line \d+)"#,
);

#[derive(Default)]
pub struct Traceback {
    /// The outermost first.
    pub calls: Vec<Call>,
    pub is_windows: bool,
}

/// `before` ends with the error's line. Its traceback is there, or in ComfyUI's dialogs, `after` it.
pub fn beside(before: &str, after: &str) -> Traceback {
    let before = text::last(before, LONGEST_TRACEBACK);
    // An error in a replica or a worker has an "Original Traceback", which continues the first.
    let is_start = |&(at, _): &(usize, &str)| !before[..at].ends_with("Original ");
    let before = &before[before.rmatch_indices(HEADER).find(is_start).map_or(0, |found| found.0)..];
    let after = text::first(after, LONGEST_TRACEBACK);
    let is_near = |between: &str| between.lines().count() <= MOST_LINES_APART;
    // Another error's line in between has ended the traceback. The last line is this error's own.
    let other_error = Regex::new(r"(?m)^[\w.]+Error: .*\n.").expect("a fixed pattern");
    let is_ours = |between: &str| {
        is_near(between)
            && other_error.find(between).is_none_or(|line| line.as_str().contains("emory"))
    };
    let earlier = read(before).filter(|(_, _, end)| is_ours(&before[*end..]));
    let later = || read(after).filter(|(_, start, _)| is_near(&after[..*start]));
    earlier.or_else(later).map(|found| found.0).unwrap_or_default()
}

/// A log up to the start of its last traceback.
pub fn without_last(log: &str) -> &str {
    &log[..log.rfind(HEADER).unwrap_or(log.len())]
}

/// The calls in `text`, where the first starts, and where the last ends.
fn read(text: &str) -> Option<(Traceback, usize, usize)> {
    let pattern = Regex::new(CALL).expect("a fixed pattern");
    let found: Vec<_> = pattern.captures_iter(text).collect();
    let places: Vec<_> = found.iter().filter_map(|call| call.get(0)).collect();
    let calls = found.iter().enumerate().map(|(index, call)| {
        let next = places.get(index + 1).map_or(text.len(), |next| next.start());
        Call {
            file: call[1].replace(r"\\", "/").replace('\\', "/"),
            function: call.get(2).map_or("", |name| name.as_str()).into(),
            code: running_line(&text[places[index].end()..next]).into(),
        }
    });
    // A path with both kinds of slash has escapes in it, unless it starts with a drive.
    let is_windows = found.iter().map(|call| &call[1]).any(|path| {
        path.get(1..2) == Some(":") || path.contains('\\') && !path.contains(['/', '_'])
    });
    let traceback = Traceback { calls: calls.collect(), is_windows };
    Some((traceback, places.first()?.start(), places.last()?.end()))
}

/// The line that was running, in the text that follows a call. Python prints only that line.
/// IPython and rich print several, and point at it.
fn running_line(source: &str) -> &str {
    let lines = source.lines().flat_map(|line| line.split(r"\n")).skip(1);
    let is_pointed_at = |line: &&str| {
        line.contains('❱') || line.trim_start().starts_with('-') && line.contains("-> ")
    };
    lines.clone().find(is_pointed_at).or(lines.clone().next()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(pasted: &str) -> Vec<[String; 3]> {
        let calls = beside(&text::without_markup(pasted), "").calls.into_iter();
        calls.map(|call| [call.file, call.function, call.code]).collect()
    }

    #[test]
    fn every_style_gives_the_file_the_function_and_the_line() {
        let styles = [
            "  File \"lib/net.py\", line 3, in forward\n    y = f(x)\nError",
            "[rank0]:   File \"lib\\net.py\", line 3, in forward\r\n[rank0]:     y = f(x)\r\n",
            "File lib/net.py:3, in Net.forward(self, x)\n      2 a = 1\n----> 3 y = f(x)\n",
            "File [lib/net.py:3](https://host/lib/net.py:3), in forward(x)\n--> 3 y = f(x)\n",
            "lib/net.py in forward(self, x)\n      2 a = 1\n-> 3000 y = f(x)\n",
            "│ lib/net.py:3 in  │\n│ forward │\n│   2 a = 1 │\n│ ❱ 3 y = f(x) │\n",
            r#""File \"lib\\net.py\", line 3, in forward\n    y = f(x)\nError""#,
            r#""\u001b[0;32mlib/net.py\u001b[0m in \u001b[0;36mforward\u001b[0m(x)\n 2 a\n\u001b[0;32m--> 3 y = f(x)\n","#,
            "File &quot;lib/net\\.py&quot;, line 3, in forward<br>y = f(x)",
        ];
        for style in styles {
            let [[file, function, code]] = &calls(style)[..] else { panic!("{style}") };
            assert_eq!([file, function], ["lib/net.py", "forward"], "{style}");
            assert!(code.contains("y = f(x)"), "{style}");
        }
    }

    #[test]
    fn another_errors_traceback_is_left_out() {
        let first = format!("{HEADER} last):\n  File \"a.py\", line 1, in f\nKeyError: 1\n");
        assert_eq!(calls(&format!("{first}CUDA out of memory")), Vec::<[String; 3]>::new());
        let second = format!("{first}{HEADER} last):\nCell In[2], line 3\n");
        assert_eq!(calls(&second), [["Cell In[2]", "", ""]]);
    }
}
