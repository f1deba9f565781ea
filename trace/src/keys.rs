//! Decides which dictionary keys a shared trace may keep. A key that is not written in the source
//! may have come from the user's data, as a person's name might.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    Fact, SourceLine, Trace,
    free_text::{subscripts, without_free_text},
};

/// A number of at most this many digits is kept. It is a layer's index, which the analysis needs.
const LONGEST_INDEX: usize = 3;

pub struct Keys {
    /// The keys that the source has as literals.
    subscripts: FxHashSet<String>,
    /// Keys that are not in the source, and that became names of attributes or modules. Each has
    /// the number that replaces it.
    in_names: FxHashMap<String, usize>,
}

impl Keys {
    pub fn of(trace: &Trace) -> Self {
        let (mut lines, mut keys) = (Vec::<&SourceLine>::new(), Vec::new());
        for fact in &trace.facts {
            match fact {
                Fact::Source(line) => lines.push(line),
                Fact::Search(it) => lines.extend(it.holders.iter().flat_map(|one| &one.writes)),
                Fact::HostSearch(it) | Fact::HostGarbage(it) => {
                    lines.extend(it.holders.iter().flat_map(|one| &one.writes))
                }
                Fact::Key(key) => keys.push(key.to_string()),
                _ => {}
            }
        }
        let sources: FxHashSet<&str> = lines.into_iter().map(|line| &*line.source).collect();
        let subscripts: FxHashSet<String> =
            sources.iter().flat_map(|line| subscripts(line)).map(String::from).collect();
        let code: Vec<String> = sources.into_iter().map(without_free_text).collect();
        let words =
            code.iter().flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let words: FxHashSet<&str> = words.collect();
        let is_index = |key: &str| key.len() <= LONGEST_INDEX && key.parse::<u32>().is_ok();
        keys.retain(|key| !subscripts.contains(key) && !words.contains(&**key) && !is_index(key));
        Keys { subscripts, in_names: keys.into_iter().zip(1..).collect() }
    }

    pub fn is_in_source(&self, key: &str) -> bool {
        self.subscripts.contains(key)
    }

    /// Replaces such keys in a dotted name: `model.heads.Jane.weight` becomes
    /// `model.heads.key1.weight`.
    pub fn replace_in_name(&self, name: &str) -> String {
        let replaced = |part: &str| self.in_names.get(part).map(|number| format!("key{number}"));
        let parts = name.split('.').map(|part| replaced(part).unwrap_or(part.into()));
        replaced(name).unwrap_or_else(|| parts.collect::<Vec<_>>().join("."))
    }
}
