//! Takes what is private out of a trace's tables and facts. Events hold only numbers.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::{Captures, Regex};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use whyoom_semantics::{
    in_package, is_builtin_node, is_library, is_public_optimizer, is_public_package,
};

use crate::{
    Censor, Fact, Redact, Tables, TextId, Trace,
    free_text::{BLANK, without_free_text},
    keys::Keys,
    scrub::Scrubber,
};

/// What a shared trace leaves out beyond the default. Strings, comments, folders, command-line
/// arguments and the names of the user and host are always left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redaction {
    pub drop_source: bool,
    /// Also replaces the user's file, function, module and variable names. Drops source lines.
    pub replace_names: bool,
}

pub struct Redactor {
    options: Redaction,
    scrubber: Scrubber,
    /// Matches the path of a module in Python's standard library.
    standard_library: Regex,
    /// Every text in the redacted trace, for the user to check.
    pub said: BTreeSet<String>,
    /// Matches one identifier, in any alphabet.
    words: Regex,
    keys: Keys,
    /// What each path has been replaced with.
    files: BTreeMap<String, String>,
    short_names: FxHashSet<String>,
    /// What each identifier has been replaced with.
    names: BTreeMap<String, String>,
}

/// Names that whyoom, Python or PyTorch chose. They say nothing about the user, and are never
/// replaced.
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

/// A mark's label may contain the user's data. It is kept only if it has nothing but these words
/// and short numbers.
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
/// The most digits in a number of a label. A longer one may be an id, and no count of steps.
const LONGEST_COUNT: usize = 5;

impl Redactor {
    pub fn new(trace: &Trace, options: Redaction) -> Self {
        let pattern = |source: &str| Regex::new(source).expect("a fixed pattern");
        Redactor {
            options,
            scrubber: Scrubber::new(trace),
            standard_library: pattern(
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

    /// The redacted trace. A stored digest is dropped, since only the analysis knows its fields.
    pub fn trace(&mut self, original: &Trace) -> Trace {
        let mut trace = original.clone();
        trace.tables = self.tables(&original.tables);
        trace.facts.retain_mut(|fact| self.fact(fact));
        let activities = original.activities().into_iter().map(|activity| activity as u8);
        trace.facts.push(Fact::Activities(activities.collect()));
        trace
    }

    /// Builds a new table of texts. One text may be both a library's function and a name of the
    /// user's, and is then private in only one of those uses.
    fn tables(&mut self, original: &Tables) -> Tables {
        type Method = fn(&mut Redactor, &str) -> String;
        const METHODS: [Method; 4] = [Censor::file, Censor::name, Redactor::keep, Censor::operator];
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

    fn keep(&mut self, text: &str) -> String {
        self.said.insert(text.into());
        text.into()
    }

    /// Whether the function names in a file may stay. With `replace_names`, only those of public
    /// packages and the standard library may: a company's private code is installed as a library
    /// too.
    fn keeps_names_in(&self, path: &str) -> bool {
        let slashed = path.replace('\\', "/");
        let is_public = match in_package(&slashed) {
            Some(inside) => is_public_package(inside.split('/').next().unwrap_or_default()),
            None => self.standard_library.is_match(&slashed) && path != "<string>",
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

    /// Redacts a fact. Returns false if it is to be dropped instead.
    fn fact(&mut self, fact: &mut Fact) -> bool {
        match fact {
            Fact::Tables(_)
            | Fact::SiteOp { .. }
            | Fact::Checksum(_)
            | Fact::Key(_)
            | Fact::Digest(_)
            | Fact::Activities(_) => return false,
            Fact::Optimizer(name) if is_public_optimizer(name) => {
                self.keep(name);
                return true;
            }
            Fact::Library(library) if is_public_package(&library.name) => {
                self.keep(&library.name);
                library.version.redact(self);
                return true;
            }
            Fact::Library(_) if self.options.replace_names => return false,
            Fact::Environment(environment) => {
                (environment.arguments, environment.private) = Default::default();
            }
            _ => {}
        }
        fact.redact(self);
        true
    }
}

impl Censor for Redactor {
    fn text(&mut self, text: &str) -> String {
        self.keep(&self.scrubber.text(text))
    }

    fn name(&mut self, text: &str) -> String {
        let text = &self.keys.replace_in_name(text);
        let name =
            if self.options.replace_names { self.rename(text) } else { self.scrubber.text(text) };
        self.keep(&name)
    }

    fn label(&mut self, text: &str) -> String {
        let is_count =
            |word: &&str| word.len() <= LONGEST_COUNT && word.bytes().all(|it| it.is_ascii_digit());
        let (counts, words): (Vec<&str>, Vec<&str>) = text.split_whitespace().partition(is_count);
        let is_plain = counts.len() <= words.len()
            && words.iter().all(|word| MARK_WORDS.contains(&&*word.to_lowercase()));
        self.keep(if is_plain { text } else { BLANK })
    }

    fn key(&mut self, text: &str) -> String {
        if self.keys.is_in_source(text) { self.name(text) } else { self.keep(BLANK) }
    }

    fn operator(&mut self, text: &str) -> String {
        if is_builtin_node(text) { self.keep(text) } else { self.name(text) }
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
        let package = inside.and_then(|inside| inside.split('/').next());
        let is_public =
            package.is_some_and(is_public_package) || self.standard_library.is_match(&slashed);
        let mut part = |part: &str| {
            if is_public {
                part.to_owned()
            } else if self.options.replace_names {
                self.rename(part)
            } else {
                self.scrubber.text(part)
            }
        };
        let mut short = match inside {
            Some(inside) => format!("site-packages/{}", part(inside)),
            None if !is_library(path) => part(base),
            None if path.starts_with('<') => part(path),
            None => format!("lib/python3/{}", part(base)),
        };
        // Two of the user's files with the same name must stay apart.
        if !self.short_names.insert(short.clone()) && !is_library(path) {
            short = format!("{}/{short}", self.files.len());
        }
        self.files.insert(path.to_owned(), short.clone());
        self.keep(&short)
    }

    fn code(&mut self, source: &str) -> String {
        let dropped = self.options.drop_source || self.options.replace_names;
        if dropped {
            String::new()
        } else {
            self.keep(&self.scrubber.text(&without_free_text(source)))
        }
    }
}
