//! Takes what is private out of a trace's tables and facts. Events hold only numbers.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::{Captures, Regex};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use whyoom_semantics::{is_builtin_node, is_library, is_public_optimizer, is_public_package};

use crate::{
    Censor, Fact, Redact, Tables, TextId, Trace,
    free_text::{BLANK, without_free_text},
    keys::Keys,
    scrub::Scrubber,
};

/// Strings, comments, folders, command-line arguments and the names of the user and host always go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redaction {
    pub drop_source: bool,
    /// Also replaces the user's file, function, module and variable names. Drops source lines.
    pub replace_names: bool,
}

pub struct Redactor {
    options: Redaction,
    scrubber: Scrubber,
    /// The path of a module of Python's own.
    standard: Regex,
    /// Every text that it has let through.
    pub said: BTreeSet<String>,
    words: Regex,
    keys: Keys,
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

/// A mark may be made from data, so it is kept only if it has no words but these, and short numbers.
const MARK_WORDS: [&str; 30] = [
    "epoch",
    "step",
    "iteration",
    "batch",
    "round",
    "trial",
    "fold",
    "phase",
    "train",
    "training",
    "val",
    "validation",
    "eval",
    "evaluation",
    "test",
    "inference",
    "warmup",
    "forward",
    "backward",
    "optimizer",
    "load",
    "save",
    "checkpoint",
    "model",
    "data",
    "start",
    "end",
    "before",
    "after",
    "done",
];
const LONGEST_COUNT: usize = 5;

impl Redactor {
    pub fn new(trace: &Trace, options: Redaction) -> Self {
        let pattern = |source: &str| Regex::new(source).expect("a fixed pattern");
        Redactor {
            options,
            scrubber: Scrubber::new(trace),
            standard: pattern(
                r"^<(frozen [\w.]+|string)>$|(^|/)(lib/python3[.\d]*t?|Lib)/[\w/]+\.py$",
            ),
            said: BTreeSet::new(),
            words: pattern(
                r"[^\x00-\x40\x5b-\x5e\x60\x7b-\x7f][^\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]*",
            ),
            keys: Keys::of(trace),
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
        const METHODS: [Method; 4] = [Censor::file, Censor::name, Redactor::say, Censor::operator];
        let [file, name, as_it_is, operator] = [0, 1, 2, 3];
        let mut tables = Tables { texts: vec![String::new()], ..original.clone() };
        let is_kept: Vec<bool> =
            original.texts.iter().map(|path| self.keeps_names_in(path)).collect();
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
            let method = if is_kept[frame.file.index()] { as_it_is } else { name };
            (frame.file, frame.function) =
                (redact(frame.file, file), redact(frame.function, method));
        }
        tables.sites.iter_mut().for_each(|site| site.op = redact(site.op, operator));
        tables
    }

    fn say(&mut self, text: &str) -> String {
        self.said.insert(text.into());
        text.into()
    }

    /// Whether a file is a library's whose names may stay. A company's own is installed too.
    fn keeps_names_in(&self, path: &str) -> bool {
        let slashed = path.replace('\\', "/");
        let is_public = match in_package(&slashed) {
            Some(inside) => is_public_package(inside.split('/').next().unwrap_or_default()),
            None => self.standard.is_match(&slashed) && path != "<string>",
        };
        is_library(path) && (is_public || !self.options.replace_names)
    }

    fn rename(&mut self, text: &str) -> String {
        let renamed = self.words.replace_all(text, |word: &Captures| {
            let fresh = format!("name{}", self.names.len() + 1);
            match PLAIN_WORDS.contains(&&word[0]) {
                true => word[0].to_owned(),
                false => self.names.entry(word[0].to_owned()).or_insert(fresh).clone(),
            }
        });
        renamed.into_owned()
    }

    /// Returns whether to keep it.
    fn fact(&mut self, fact: &mut Fact) -> bool {
        match fact {
            Fact::Tables(_)
            | Fact::SiteOp { .. }
            | Fact::Checksum(_)
            | Fact::Key(_)
            | Fact::Digest(_)
            | Fact::Activities(_) => return false,
            Fact::Optimizer(name) if is_public_optimizer(name) => {
                self.say(name);
                return true;
            }
            Fact::Environment(environment) => {
                (environment.arguments, environment.private) = Default::default();
            }
            _ => {}
        }
        fact.redact(self);
        true
    }
}

/// `torch/nn/x.py`, of a library's file.
fn in_package(path: &str) -> Option<&str> {
    let installed =
        ["site-packages/", "dist-packages/"].iter().find_map(|root| path.rsplit_once(root));
    installed
        .map(|(_, inside)| inside)
        .or_else(|| Some(&path[path.rfind("/torch/").filter(|_| is_library(path))? + 1..]))
}

impl Censor for Redactor {
    fn text(&mut self, text: &str) -> String {
        self.say(&self.scrubber.text(text))
    }

    fn name(&mut self, text: &str) -> String {
        let text = &self.keys.replace_in_name(text);
        let name =
            if self.options.replace_names { self.rename(text) } else { self.scrubber.text(text) };
        self.say(&name)
    }

    fn label(&mut self, text: &str) -> String {
        let is_count =
            |word: &&str| word.len() <= LONGEST_COUNT && word.bytes().all(|it| it.is_ascii_digit());
        let (counts, words): (Vec<&str>, Vec<&str>) = text.split_whitespace().partition(is_count);
        let is_plain = counts.len() <= words.len()
            && words.iter().all(|word| MARK_WORDS.contains(&&*word.to_lowercase()));
        self.say(if is_plain { text } else { BLANK })
    }

    fn key(&mut self, text: &str) -> String {
        if self.keys.is_spelled(text) { self.name(text) } else { self.say(BLANK) }
    }

    fn operator(&mut self, text: &str) -> String {
        if is_builtin_node(text) { self.say(text) } else { self.name(text) }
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
        let (base, inside) = (slashed.rsplit('/').next().unwrap_or_default(), in_package(&slashed));
        let mut part = |part: &str| match () {
            () if inside.is_some_and(|inside| {
                is_public_package(inside.split('/').next().unwrap_or_default())
            }) || self.standard.is_match(&slashed) =>
            {
                part.to_owned()
            }
            () if self.options.replace_names => self.rename(part),
            () => self.scrubber.text(part),
        };
        let mut short = match inside {
            Some(inside) => format!("site-packages/{}", part(inside)),
            None if !is_library(path) => part(base),
            None if path.starts_with('<') => part(path),
            None => format!("lib/python3/{}", part(base)),
        };
        if !self.short_names.insert(short.clone()) && !is_library(path) {
            short = format!("{}/{short}", self.files.len());
        }
        self.files.insert(path.to_owned(), short.clone());
        self.say(&short)
    }

    fn code(&mut self, source: &str) -> String {
        let dropped = self.options.drop_source || self.options.replace_names;
        if dropped {
            String::new()
        } else {
            self.say(&self.scrubber.text(&without_free_text(source)))
        }
    }
}
