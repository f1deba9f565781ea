//! Takes what is private out of a trace's tables and facts. Events hold only numbers.

use std::collections::BTreeMap;

use regex_lite::{Captures, Regex};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use whyoom_semantics::{is_builtin_node, is_library};

use crate::{Censor, Fact, Redact, Tables, TextId, Trace};

/// Names of users and hosts, absolute paths and command-line arguments always go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redaction {
    pub drop_source: bool,
    /// Also replaces the user's file, function, module and variable names. Drops source lines.
    pub replace_names: bool,
}

pub struct Redactor {
    options: Redaction,
    private: Option<Regex>,
    paths: Regex,
    words: Regex,
    files: BTreeMap<String, String>,
    short_names: FxHashSet<String>,
    names: BTreeMap<String, String>,
}

/// Words of whyoom's and Python's own, which say nothing about the user.
const PLAIN_WORDS: [&str; 12] = [
    "self",
    "module",
    "forward",
    "parameters",
    "buffers",
    "grad",
    "state",
    "__init__",
    "closure",
    "cycle",
    "py",
    "cache",
];

impl Redactor {
    pub fn new(trace: &Trace, options: Redaction) -> Self {
        let pattern = |source: &str| Regex::new(source).expect("a fixed pattern");
        let homes = pattern(r"(?:/home|/Users|\\Users)[/\\]([^/\\]{1,64})");
        let mut private: Vec<&str> = trace
            .tables
            .texts
            .iter()
            .filter_map(|text| Some(homes.captures(text)?.get(1)?.as_str()))
            .collect();
        for fact in &trace.facts {
            if let Fact::Environment(environment) = fact {
                private.extend(environment.private.iter().map(|name| &**name));
            }
        }
        // These name nobody, and are common in code.
        private.retain(|word| (3..=255).contains(&word.len()) && !["root", "user"].contains(word));
        private.sort_unstable_by_key(|word| (std::cmp::Reverse(word.len()), *word));
        private.dedup();
        let words: Vec<String> =
            private.iter().take(64).map(|word| regex_lite::escape(word)).collect();
        let private = format!("(?i)(^|[^a-z0-9])(?:{})($|[^a-z])", words.join("|"));
        Redactor {
            options,
            private: (!words.is_empty()).then(|| pattern(&private)),
            paths: pattern(
                r#"(["'])(?:[A-Za-z]:[/\\]|~?/[^/\s"']|\\\\)[^"']*|(^|[\s=(#])(?:[A-Za-z]:[/\\]|~?/[\w.-]+/)[^\s"')]*"#,
            ),
            words: pattern(
                r"[^\x00-\x40\x5b-\x5e\x60\x7b-\x7f][^\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]*",
            ),
            files: BTreeMap::new(),
            short_names: FxHashSet::default(),
            names: BTreeMap::new(),
        }
    }

    /// The redacted trace. It has no digest, whose fields only the analysis knows.
    pub fn trace(&mut self, original: &Trace) -> Trace {
        let mut trace = original.clone();
        trace.tables = self.tables(&original.tables);
        trace.facts.retain_mut(|fact| self.fact(fact));
        let activities = original.activities().into_iter().map(|activity| activity as u8);
        trace.facts.push(Fact::Activities(activities.collect()));
        trace
    }

    /// Texts are listed anew, since one that has two uses may be private in only one of them.
    fn tables(&mut self, original: &Tables) -> Tables {
        type Method = fn(&mut Redactor, &str) -> String;
        const METHODS: [Method; 4] = [Censor::file, Censor::name, Censor::text, Censor::operator];
        let [file, name, text, operator] = [0, 1, 2, 3];
        let mut tables = Tables { texts: vec![String::new()], ..original.clone() };
        let mut known = FxHashMap::default();
        let mut redact = |id: TextId, method: usize| {
            *known.entry((id, method)).or_insert_with(|| {
                if id == TextId::NONE {
                    return id;
                }
                tables.texts.push(METHODS[method](self, original.text(id)));
                TextId(tables.texts.len() as u32 - 1)
            })
        };
        for frame in &mut tables.frames {
            let method = if is_library(original.text(frame.file)) { text } else { name };
            (frame.file, frame.function) =
                (redact(frame.file, file), redact(frame.function, method));
        }
        tables.sites.iter_mut().for_each(|site| site.op = redact(site.op, operator));
        tables
    }

    /// Returns whether to keep it.
    fn fact(&mut self, fact: &mut Fact) -> bool {
        match fact {
            Fact::Environment(environment) => {
                (environment.arguments, environment.private) = Default::default();
                environment.redact(self)
            }
            Fact::Module(record) => record.redact(self),
            Fact::Source(record) => record.redact(self),
            Fact::Gpu(record) => record.redact(self),
            Fact::Driver(record) => record.redact(self),
            Fact::Search(record) => record.redact(self),
            Fact::Graph(record) => record.redact(self),
            Fact::Tensor(record) => record.redact(self),
            Fact::Optimizer(record) => record.redact(self),
            Fact::Membership(record) => record.redact(self),
            Fact::Mark(record) => record.redact(self),
            Fact::End(record) => record.redact(self),
            Fact::Call(record) => record.redact(self),
            Fact::Reads(record) => record.redact(self),
            Fact::Pool(record) => record.redact(self),
            Fact::Coverage(record) => record.redact(self),
            Fact::Broadcast(record) => record.redact(self),
            Fact::FailedRequest(record) => record.redact(self),
            Fact::Unoptimized(record) => record.redact(self),
            Fact::Checkpointing(record) => record.redact(self),
            Fact::Host(record) => record.redact(self),
            Fact::HostSearch(record) => record.redact(self),
            Fact::Cell(record) => record.redact(self),
            Fact::Omitted(record) => record.redact(self),
            Fact::AllocatorSettings(record) => record.redact(self),
            Fact::Allowance(record) => record.redact(self),
            Fact::Remark(record) => record.redact(self),
            Fact::Resident { position: _, bytes: _ }
            | Fact::BatchSize(_)
            | Fact::UnseenWeights(_) => {}
            Fact::Tables(_)
            | Fact::SiteOp { .. }
            | Fact::Checksum(_)
            | Fact::Digest(_)
            | Fact::Activities(_) => {
                return false;
            }
        }
        true
    }
}

impl Censor for Redactor {
    fn text(&mut self, text: &str) -> String {
        let mut text = self.paths.replace_all(text, "$1$2<path>").into_owned();
        if let Some(private) = &self.private {
            // Twice, since two names that share a separator overlap as matches.
            for _ in 0..2 {
                text = private.replace_all(&text, "${1}redacted$2").into_owned();
            }
        }
        text
    }

    fn name(&mut self, text: &str) -> String {
        if !self.options.replace_names {
            return self.text(text);
        }
        let renamed = self.words.replace_all(text, |word: &Captures| {
            let fresh = format!("name{}", self.names.len() + 1);
            match PLAIN_WORDS.contains(&&word[0]) {
                true => word[0].to_owned(),
                false => self.names.entry(word[0].to_owned()).or_insert(fresh).clone(),
            }
        });
        renamed.into_owned()
    }

    fn operator(&mut self, text: &str) -> String {
        if is_builtin_node(text) { self.text(text) } else { self.name(text) }
    }

    /// A library's file keeps its path inside the package, and the user's only its name.
    fn file(&mut self, path: &str) -> String {
        if path.is_empty() {
            return String::new();
        }
        if let Some(known) = self.files.get(path) {
            return known.clone();
        }
        let slashed = path.replace('\\', "/");
        let base = slashed.rsplit('/').next().unwrap_or_default();
        let inside =
            ["site-packages/", "dist-packages/"].iter().find_map(|root| slashed.rsplit_once(root));
        let mut short = match (inside, slashed.rsplit_once("/torch/")) {
            (Some((_, inside)), _) => format!("site-packages/{}", self.text(inside)),
            _ if !is_library(path) => self.name(base),
            (_, Some((_, inside))) => format!("site-packages/torch/{}", self.text(inside)),
            _ if path.starts_with('<') => self.text(path),
            _ => format!("lib/python3/{}", self.text(base)),
        };
        if !self.short_names.insert(short.clone()) && !is_library(path) {
            short = format!("{}/{short}", self.files.len());
        }
        self.files.insert(path.to_owned(), short.clone());
        short
    }

    fn code(&mut self, source: &str) -> String {
        let dropped = self.options.drop_source || self.options.replace_names;
        if dropped { String::new() } else { self.text(source) }
    }
}
