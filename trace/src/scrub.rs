//! Finds what is private inside a text: paths, addresses, tokens, arguments' values and people's names.

use std::collections::BTreeSet;

use regex_lite::{Captures, Regex, escape};

use crate::{Fact, Trace};

/// Keeps the patterns small, whatever a trace holds.
const MOST_WORDS: usize = 64;
/// A shorter word is in too many others.
const WORD_LENGTHS: std::ops::RangeInclusive<usize> = 3..=255;
/// A run of letters and digits this long is a key or a hash, and no word.
const SHORTEST_TOKEN: usize = 20;

pub struct Scrubber {
    people: Option<Regex>,
    arguments: Option<Regex>,
    /// Absolute paths and addresses; and any word with a slash.
    absolute: Regex,
    relative: Regex,
    tokens: Regex,
    /// In a line of Python: a string, perhaps cut short, or a comment.
    free_text: Regex,
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a fixed pattern")
}

/// Matches any of them as a word, with what is before and after it.
fn any_word(words: BTreeSet<&str>) -> Option<Regex> {
    let mut words: Vec<&str> =
        words.into_iter().filter(|word| WORD_LENGTHS.contains(&word.len())).collect();
    words.sort_by_key(|word| std::cmp::Reverse(word.len()));
    let words: Vec<String> = words.into_iter().take(MOST_WORDS).map(escape).collect();
    (!words.is_empty())
        .then(|| pattern(&format!("(?i)(^|[^a-z0-9])(?:{})($|[^a-z])", words.join("|"))))
}

/// `replace` gets what is before and after the word.
fn without(words: &Option<Regex>, text: String, keeps: impl Fn(&str, &str) -> bool) -> String {
    let Some(words) = words else { return text };
    let replace = |found: &Captures| {
        if keeps(&found[1], &found[2]) {
            found[0].into()
        } else {
            format!("{}redacted{}", &found[1], &found[2])
        }
    };
    // Twice, since two words that share a separator overlap as matches.
    words.replace_all(&words.replace_all(&text, replace), replace).into_owned()
}

impl Scrubber {
    pub fn new(trace: &Trace) -> Self {
        let homes = pattern(r"(?:/home|/Users|\\Users)[/\\]([^/\\]{1,64})");
        let texts = trace.tables.texts.iter();
        let mut people: BTreeSet<&str> =
            texts.filter_map(|text| Some(homes.captures(text)?.get(1)?.as_str())).collect();
        let mut arguments = BTreeSet::new();
        for fact in &trace.facts {
            if let Fact::Environment(environment) = fact {
                people.extend(environment.private.iter().map(|name| &**name));
                let parts = environment.arguments.iter().flat_map(|word| word.split(['=', ',']));
                let values = parts.filter(|part| !part.starts_with('-'));
                arguments.extend(values.flat_map(|value| {
                    [value, value.rsplit(['/', '\\']).next().unwrap_or_default()]
                }));
            }
        }
        // These name nobody, and are common in code.
        people.retain(|word| !["root", "user"].contains(word));
        Scrubber {
            people: any_word(people),
            arguments: any_word(arguments),
            absolute: pattern(
                r#"(^|[^\w./\\)\]~])(?:[A-Za-z][\w+.-]*://|[A-Za-z]:[/\\]|\\\\\w|~?/[\w.-]+/|~/)[^\s"',)\]]*"#,
            ),
            relative: pattern(
                r#"[^\s"'=:,(\[]*(?:[^\s"'=:,(\[]/|/[^\s"',)\]]|\w\\\\\w|\w\\[^nrt\s"'\\]\w)[^\s"',)\]]*"#,
            ),
            tokens: pattern(r"[A-Za-z0-9_+-]{20,}=*"),
            free_text: pattern(r#""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|#.*"#),
        }
    }

    /// For a version or a setting, and for the parts of code that are not free text.
    pub fn text(&self, text: &str) -> String {
        let text = self.absolute.replace_all(text, "$1<path>").into_owned();
        // A user may be called max or adam. `torch.max` and `max(…)` do not name them.
        without(&self.people, text, |before, after| before == "." || after == "(")
    }

    /// For whatever the program's author, or its arguments, have put in a string.
    pub fn label(&self, text: &str) -> String {
        let text = self.absolute.replace_all(text, "$1<path>");
        let text = self.relative.replace_all(&text, "<path>");
        let is_token = |found: &str| {
            let is_mixed = |part: &str| {
                part.contains(char::is_numeric)
                    || (part.contains(char::is_lowercase)
                        && part.matches(char::is_uppercase).count() > part.len() / 4)
            };
            found.split(['_', '-']).any(|part| {
                part.len() >= SHORTEST_TOKEN / 2
                    && is_mixed(part)
                    && part.contains(char::is_alphabetic)
            })
        };
        let text = self.tokens.replace_all(&text, |found: &Captures| {
            if is_token(&found[0]) { "<token>".into() } else { found[0].to_owned() }
        });
        without(&self.people, without(&self.arguments, text.into_owned(), |_, _| false), |_, _| {
            false
        })
    }

    pub fn code(&self, source: &str) -> String {
        let string = |found: &Captures| match self.label(&found[0]) {
            // A path may have spaces in it.
            scrubbed if scrubbed[1..].starts_with("<path>") && !scrubbed.starts_with('#') => {
                format!("{0}<path>{0}", &scrubbed[..1])
            }
            scrubbed => scrubbed,
        };
        self.text(&self.free_text.replace_all(source, string))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ending, Environment, Journal, Writer};

    fn scrubber() -> Scrubber {
        let mut journal = Journal::default();
        let arguments = ["--client=zeta", "--data", "/mnt/acme_set", "--optimizer", "sgd"]
            .map(Into::into)
            .into();
        journal.fact(Fact::Environment(Environment {
            arguments,
            private: vec!["max".into(), "adam".into()],
            ..Environment::default()
        }));
        Scrubber::new(&journal.finish(Writer::deflate(0), Ending::Finished).unwrap())
    }

    #[test]
    fn what_is_private_goes() {
        let cases = [
            (r#"load("clients/acme/x.csv")"#, r#"load("<path>")"#),
            (r#"load('/My Clients/acme')"#, r#"load('<path>')"#),
            (
                r#"x = read(f"s3://bucket/{name}")  # see data:/srv/acme/x"#,
                r#"x = read(f"<path>")  # see data:<path>"#,
            ),
            (r#"open(r"C:\Clients\acme")"#, r#"open(r"<path>")"#),
            (r#"login("hf_AbCdEfGhIjKlMnOpQrStUvWxYzAbCdEfGh")"#, r#"login("<token>")"#),
            (r#"log["zeta"] = max_acc"#, r#"log["redacted"] = redacted_acc"#),
        ];
        for (source, shared) in cases {
            assert_eq!(scrubber().code(source), shared);
        }
        assert_eq!(scrubber().label("files[/srv/acme/x] of acme_set"), "files[<path>] of redacted");
    }

    #[test]
    fn code_that_names_nobody_stays() {
        for source in [
            "y = torch.max(x, 1) / max(a/b, 2)",
            "o = torch.optim.Adam(p) or sgd(p)",
            r#"print("done\nnext", d["gradient_accumulation_steps"])"#,
        ] {
            assert_eq!(scrubber().code(source), source);
        }
    }
}
