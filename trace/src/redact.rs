//! Takes what is private out of a trace's tables and facts. Events hold only numbers.

use std::collections::BTreeMap;

use regex_lite::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Environment, Fact, SourceLine, TextId, Trace, is_library};

/// Names of users and hosts, absolute paths and command-line arguments always go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redaction {
    pub drop_source: bool,
    /// Also replaces the user's file, function, module and variable names. Drops source lines.
    pub replace_names: bool,
}

impl Redaction {
    /// What a trace redacted in this way still holds, for the user to read before sharing.
    pub fn describe(self) -> String {
        let names = match self {
            Redaction { replace_names: true, .. } => "made-up names in place of yours",
            Redaction { drop_source: true, .. } => "your file, function, module and variable names",
            _ => {
                "your file, function, module and variable names, and the source lines that they point at"
            }
        };
        format!(
            "Shared: sizes, shapes, timings, versions, the GPU's name, {names}. \
             Not shared: user and host names, folders, command-line arguments, tensor values."
        )
    }
}

pub fn redact(trace: &Trace, options: Redaction) -> Trace {
    let mut trace = trace.clone();
    let mut redactor = Redactor::new(&trace, options);
    let original = trace.tables.texts.clone();
    trace.tables.texts.iter_mut().for_each(|text| *text = redactor.text(text));
    for frame in &trace.tables.frames {
        let (file, function) = (&original[frame.file.index()], &original[frame.function.index()]);
        trace.tables.texts[frame.file.index()] = redactor.file(file);
        if !is_library(file) && frame.function != TextId::NONE {
            trace.tables.texts[frame.function.index()] = redactor.name(function);
        }
    }
    for site in
        trace.tables.sites.iter().filter(|site| !original[site.op.index()].starts_with("aten::"))
    {
        trace.tables.texts[site.op.index()] = redactor.node(&original[site.op.index()]);
    }
    trace.facts.iter_mut().for_each(|fact| redactor.fact(fact));
    trace
}

struct Redactor {
    options: Redaction,
    private: Option<Regex>,
    paths: Regex,
    words: Regex,
    files: BTreeMap<String, String>,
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
    fn new(trace: &Trace, options: Redaction) -> Self {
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
                private.extend(environment.private.iter().map(String::as_str));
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
            names: BTreeMap::new(),
        }
    }

    fn text(&self, text: &str) -> String {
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

    /// PyTorch's own nodes end in a digit; the others are named after the user's classes.
    fn node(&mut self, text: &str) -> String {
        let builtin = text.ends_with(|c: char| c.is_ascii_digit()) || text.starts_with("torch::");
        if builtin || text.starts_with("aten::") { self.text(text) } else { self.name(text) }
    }

    /// A library's file keeps its path inside the package, and the user's only its name.
    fn file(&mut self, path: &str) -> String {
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
        if !is_library(path) && self.files.values().any(|taken| *taken == short) {
            short = format!("{}/{short}", self.files.len());
        }
        self.files.insert(path.to_owned(), short.clone());
        short
    }

    fn source(&self, source: &str) -> String {
        let dropped = self.options.drop_source || self.options.replace_names;
        if dropped { String::new() } else { self.text(source) }
    }

    fn line(&mut self, line: &mut SourceLine) {
        line.file = self.file(&line.file);
        line.source = self.source(&line.source);
    }

    fn environment(&mut self, environment: &mut Environment) {
        environment.private.clear();
        environment.command =
            environment.command.iter().take(1).map(|script| self.file(script)).collect();
        environment.platform = self.text(&environment.platform);
    }

    fn fact(&mut self, fact: &mut Fact) {
        match fact {
            Fact::Environment(environment) => self.environment(environment),
            Fact::Module { class, name, .. } => {
                (*class, *name) = (self.name(class), self.name(name))
            }
            Fact::Source(line) => self.line(line),
            Fact::Search(search) => {
                for holder in &mut search.holders {
                    holder.path = self.name(&holder.path);
                    holder.writes.iter_mut().for_each(|line| self.line(line));
                }
            }
            Fact::Graph(graph) => graph.groups.iter_mut().for_each(|g| g.node = self.node(&g.node)),
            Fact::Tensor(crate::NamedTensor { name, .. })
            | Fact::Optimizer(name)
            | Fact::Mark { label: name, .. }
            | Fact::End(crate::Ending::Exception(name)) => *name = self.name(name),
            Fact::Digest(json) => {
                let mut digest = serde_json::from_str(json).unwrap_or_default();
                self.digest("", &mut digest);
                *json = Value::to_string(&digest);
            }
            Fact::Tables(_)
            | Fact::SiteOp { .. }
            | Fact::Gpu { .. }
            | Fact::Driver(_)
            | Fact::Resident { .. }
            | Fact::BatchSize(_)
            | Fact::Rank(_)
            | Fact::End(_) => {}
        }
    }

    /// A digest's strings are told apart by the keys that they stand under.
    fn digest(&mut self, key: &str, value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(key, value)| self.digest(key, value))
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.digest(key, item)),
            Value::String(text) => match key {
                "file" | "command" => *text = self.file(text),
                "source" => *text = self.source(text),
                "op" => *text = self.node(text),
                "function" | "path" | "module" | "label" | "optimizers" | "Exception" => {
                    *text = self.name(text)
                }
                _ => {}
            },
            _ => {}
        }
    }
}
