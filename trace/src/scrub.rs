//! Takes absolute paths, and the names of the user and the host, out of names, code and settings.

use std::collections::BTreeSet;

use regex_lite::{Captures, Regex, escape};

use crate::{Fact, Trace};

/// The most names of users and hosts that are looked for. It keeps the pattern small, whatever a
/// trace holds.
const MOST_WORDS: usize = 64;
/// A shorter name would match too much ordinary code.
const WORD_LENGTHS: std::ops::RangeInclusive<usize> = 3..=255;

pub struct Scrubber {
    /// Matches the name of a user or host as a whole word, and captures the characters on either
    /// side.
    people: Option<Regex>,
    /// Matches an absolute path or a URL, and captures the character before it.
    absolute: Regex,
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a fixed pattern")
}

impl Scrubber {
    pub fn new(trace: &Trace) -> Self {
        let homes = pattern(r"(?:/home|/Users|\\Users)[/\\]([^/\\]{1,64})");
        let texts = trace.tables.texts.iter();
        let mut people: BTreeSet<&str> =
            texts.filter_map(|text| Some(homes.captures(text)?.get(1)?.as_str())).collect();
        for fact in &trace.facts {
            if let Fact::Environment(environment) = fact {
                people.extend(environment.private.iter().map(|name| &**name));
            }
        }
        // These name nobody, and are common in code.
        people
            .retain(|word| !["root", "user"].contains(word) && WORD_LENGTHS.contains(&word.len()));
        let mut people = Vec::from_iter(people);
        people.sort_by_key(|word| std::cmp::Reverse(word.len()));
        let people: Vec<String> = people.into_iter().take(MOST_WORDS).map(escape).collect();
        Scrubber {
            people: (!people.is_empty())
                .then(|| pattern(&format!("(?i)(^|[^a-z0-9])(?:{})($|[^a-z])", people.join("|")))),
            absolute: pattern(
                r#"(^|[^\w./\\)\]~])(?:[A-Za-z][\w+.-]*://|[A-Za-z]:[/\\]|\\\\\w|~?/[\w.-]+/|~/)[^\s"',)\]]*"#,
            ),
        }
    }

    pub fn text(&self, text: &str) -> String {
        let text = self.absolute.replace_all(text, "$1<path>").into_owned();
        let Some(people) = &self.people else { return text };
        // A user may be called max or adam. But after a dot or before a bracket, as in `torch.max`
        // and `max(…)`, the word is code.
        let replace = |found: &Captures| match (&found[1], &found[2]) {
            (".", _) | (_, "(") => found[0].into(),
            (before, after) => format!("{before}redacted{after}"),
        };
        // Replace twice: of two names with one character between them, a pass matches only the
        // first.
        people.replace_all(&people.replace_all(&text, replace), replace).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ending, Environment, Journal, Writer};

    #[test]
    fn a_users_name_goes_and_a_function_of_that_name_stays() {
        let mut journal = Journal::default();
        let private = vec!["max".into(), "adam".into()];
        journal.fact(Fact::Environment(Environment { private, ..Environment::default() }));
        let scrubber =
            Scrubber::new(&journal.finish(Writer::deflate(0), Ending::Finished).unwrap());
        assert_eq!(scrubber.text("max_acc of /srv/acme/x"), "redacted_acc of <path>");
        for code in ["y = torch.max(x, 1) / max(a/b, 2)", "o = torch.optim.Adam(p)"] {
            assert_eq!(scrubber.text(code), code);
        }
    }
}
