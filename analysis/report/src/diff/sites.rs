//! The call sites whose bytes differ. A model's repeated layers share one row.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde::Serialize;
use whyoom_model::digest::{Group, Place};
use whyoom_trace::without_free_text;

use super::Difference;
use crate::words::{self, code, count};

const MOST_SITES: usize = 12;

#[derive(Serialize)]
pub struct Site {
    #[serde(flatten)]
    bytes: Difference,
    /// If the row stands for several layers: how many, before and after.
    #[serde(skip_serializing_if = "Option::is_none")]
    layers: Option<[usize; 2]>,
}

pub struct Sites {
    pub largest: Vec<Site>,
    /// The sum of the others that differ.
    pub rest: Option<Difference>,
}

/// One line and operator, in all the layers that run it.
#[derive(Default)]
struct Folded<'a> {
    /// On each side: one of its places, its bytes, and its modules.
    places: [Option<&'a Place>; 2],
    bytes: [u64; 2],
    modules: [BTreeSet<&'a str>; 2],
}

/// `net.blocks.*.conv` for `net.blocks.3.conv`.
fn without_indexes(module: &str) -> String {
    let parts = module.split('.').map(|part| if part.parse::<u32>().is_ok() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

impl Folded<'_> {
    /// With `folds`, it has no layer's number.
    fn label(&self, folds: bool) -> String {
        let Some(place) = self.places[1].or(self.places[0]) else { return String::new() };
        let module = if folds {
            without_indexes(&place.module).as_str().into()
        } else {
            place.module.clone()
        };
        words::place(&Place { module, ..place.clone() })
    }

    fn site(&self) -> Site {
        let is_folded = self.modules[0].union(&self.modules[1]).nth(1).is_some();
        let [before, after] = self.bytes;
        let layers = is_folded.then(|| self.modules.each_ref().map(BTreeSet::len));
        Site { bytes: Difference { name: self.label(is_folded), before, after }, layers }
    }
}

impl Sites {
    pub fn new(sides: [&[Group]; 2]) -> Self {
        let has_source = |groups: &&[Group]| {
            groups
                .iter()
                .filter_map(|it| it.place.innermost())
                .any(|frame| !frame.source.is_empty())
        };
        let by_source = sides.iter().all(has_source);
        let mut all: BTreeMap<_, Folded> = BTreeMap::new();
        for (side, groups) in sides.into_iter().enumerate() {
            for Group { place, bytes, .. } in groups {
                // A change may move lines, so they are matched by their text, as a shared trace has
                // it. A library's line has none, and goes by its function.
                let line = place.innermost().map(|frame| match &*frame.source {
                    _ if place.has_no_own_line => frame.function.to_string(),
                    source if by_source && !source.is_empty() => without_free_text(source),
                    _ => frame.label(),
                });
                let folded =
                    all.entry((line, without_indexes(&place.module), &place.op)).or_default();
                folded.places[side].get_or_insert(place);
                folded.bytes[side] += bytes;
                folded.modules[side].insert(&place.module);
            }
        }
        let differing = join_edited_lines(all.into_values())
            .into_iter()
            .filter(|it| it.bytes[0] != it.bytes[1]);
        let mut largest: Vec<Site> = differing.map(|it| it.site()).collect();
        largest.sort_by_key(|it| Reverse(it.bytes.before.abs_diff(it.bytes.after)));
        let rest = largest.split_off(MOST_SITES.min(largest.len()));
        let rest = (!rest.is_empty()).then(|| Difference {
            name: count(rest.len() as u64, "other call site"),
            before: rest.iter().map(|it| it.bytes.before).sum(),
            after: rest.iter().map(|it| it.bytes.after).sum(),
        });
        Sites { largest, rest }
    }

    pub fn rows(&self) -> impl Iterator<Item = [String; 4]> {
        let row = |Site { bytes, layers }: &Site| {
            let times = match *layers {
                None => String::new(),
                Some([0, count] | [count, 0]) => format!(" × {count}"),
                Some([before, after]) if before == after => format!(" × {after}"),
                Some([before, after]) => format!(" × {before}, then {after}"),
            };
            bytes.row(code(&bytes.name) + &times)
        };
        self.largest.iter().map(row).chain(self.rest.iter().map(|rest| rest.row(rest.name.clone())))
    }
}

/// Joins a site that is only in the first run with one of the same label that is only in the
/// second. They are one line, whose text was edited.
fn join_edited_lines<'a>(all: impl Iterator<Item = Folded<'a>>) -> Vec<Folded<'a>> {
    let (new, mut all): (Vec<_>, Vec<_>) = all.partition(|one| one.places[0].is_none());
    let gone = all.iter().enumerate().filter(|(_, one)| one.places[1].is_none());
    let mut gone: BTreeMap<_, _> = gone.map(|(index, one)| (one.label(true), index)).collect();
    for one in new {
        match gone.remove(&one.label(true)).map(|index| &mut all[index]) {
            Some(old) => {
                let [_, modules] = one.modules;
                (old.places[1], old.bytes[1], old.modules[1]) =
                    (one.places[1], one.bytes[1], modules)
            }
            None => all.push(one),
        }
    }
    all
}
