//! What the user is looking at. It lives in the URL's fragment, so that a helper can point at it.

use std::ops::Range;

use web_sys::UrlSearchParams;
use whyoom_analyzer_wasm::queries::Stacking;
use whyoom_remedies::Choice;
use whyoom_trace::{Position, capsule};

#[derive(Clone, Default, PartialEq)]
pub struct Spot {
    pub source: Source,
    /// The index of the run. It is given only where there are several.
    pub run: Option<usize>,
    pub tab: String,
    // Everything from here on belongs to that run.
    pub device: usize,
    /// The whole run, if `None`.
    pub range: Option<Range<Position>>,
    /// The peak or the OOM, if `None`.
    pub instant: Option<Position>,
    pub stack_by: StackBy,
    pub by_time: bool,
    /// The key of the chosen row of the Modules view.
    pub module: Option<String>,
    /// What the live blocks are searched for.
    pub search: String,
    pub batch: Option<u64>,
    pub recorded_batch: Option<u64>,
    /// In tokens, or an image's longer side.
    pub length: Option<u64>,
    pub gpu: Option<String>,
    pub capacity: Option<String>,
    pub choices: Vec<Choice>,
}

/// Where the traces came from.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub enum Source {
    /// Those that the page was saved with, if any.
    #[default]
    Page,
    /// None, although the page has some.
    Closed,
    /// Files that were chosen, or text that was pasted. The number is a checksum of them.
    Chosen(u32),
    Url(String),
    Sample(String),
    Capsule(String),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum StackBy {
    #[default]
    Category,
    Module,
    Line,
}

pub const STACKINGS: [(&str, StackBy); 3] =
    [("category", StackBy::Category), ("module", StackBy::Module), ("line", StackBy::Line)];

/// The fields of an address that follow its source, in the order in which they are written.
const FIELDS: [&str; 16] = [
    "run", "device", "view", "from", "to", "at", "by", "axis", "module", "find", "batch",
    "recorded", "length", "gpu", "capacity", "with",
];

/// The views' names in an address. The first is the default.
pub const VIEWS: [&str; 9] = [
    "findings",
    "leaks",
    "modules",
    "moment",
    "autograd",
    "allocator",
    "whatif",
    "compare",
    "share",
];

/// Whether the page could have written this field. A URL's query may have one of the same name.
fn is_ours(name: &str, value: &str) -> bool {
    match name {
        "view" => VIEWS.contains(&value),
        "by" => STACKINGS.iter().any(|it| it.0 == value),
        "axis" => value == "time",
        "module" | "find" | "gpu" | "capacity" | "with" => true,
        _ => FIELDS.contains(&name) && value.parse::<u64>().is_ok(),
    }
}

/// Splits off a URL that was pasted after `trace=` with its query as it is. A signed URL has `&`
/// and `%` in its query, so it reaches up to the fields of ours at the end, and is not decoded.
fn unescaped_url(fragment: &str) -> Option<(&str, &str)> {
    let (before, rest) = fragment.split_once("trace=")?;
    let is_field = before.is_empty() || before.ends_with('&');
    let mut url = Some(rest)
        .filter(|it| is_field && it.split('&').next().is_some_and(|it| it.contains('?')))?;
    while let Some((start, last)) = url.rsplit_once('&')
        && last.split_once('=').is_some_and(|(name, value)| is_ours(name, value))
    {
        url = start;
    }
    Some((url, &rest[url.len()..]))
}

impl Spot {
    pub fn of(source: Source) -> Spot {
        Spot { source, ..Spot::default() }
    }

    pub fn parse(fragment: &str) -> Spot {
        if let Some((url, after)) = unescaped_url(fragment) {
            let before = fragment.split("trace=").next().unwrap_or_default();
            return Spot {
                source: Source::Url(url.into()),
                ..Spot::parse(&format!("{before}{after}"))
            };
        }
        let Ok(fields) = UrlSearchParams::new_with_str(fragment) else { return Spot::default() };
        let number = |name: &str| fields.get(name)?.parse::<u64>().ok();
        let index = |name: &str| number(name).map(|it| it.try_into().unwrap_or(usize::MAX));
        let capsule =
            fragment.split('&').next().filter(|first| first.starts_with(capsule::OPENING));
        let source = (capsule.map(|text| Source::Capsule(text.trim_end_matches('=').into())))
            .or(fields.get("trace").map(Source::Url))
            .or(fields.get("sample").map(Source::Sample))
            .or(fields
                .get("file")
                .map(|it| u32::from_str_radix(&it, 16).map_or(Source::Closed, Source::Chosen)));
        let batch = |name| number(name).filter(|size| (1..1 << 32).contains(size));
        let stacking = STACKINGS.iter().find(|it| fields.get("by").as_deref() == Some(it.0));
        Spot {
            source: source.unwrap_or_default(),
            run: index("run"),
            device: index("device").unwrap_or(0),
            tab: fields.get("view").unwrap_or_default(),
            range: number("from")
                .zip(number("to"))
                .filter(|(from, to)| from < to)
                .map(|(from, to)| from..to),
            instant: number("at"),
            stack_by: stacking.map(|it| it.1).unwrap_or_default(),
            by_time: fields.get("axis").as_deref() == Some("time"),
            module: fields.get("module").filter(|key| !key.is_empty()),
            search: fields.get("find").unwrap_or_default(),
            batch: batch("batch"),
            recorded_batch: batch("recorded"),
            length: batch("length"),
            gpu: fields.get("gpu"),
            capacity: fields.get("capacity"),
            choices: fields
                .get_all("with")
                .iter()
                .filter_map(|it| Choice::from_link(&it.as_string()?))
                .collect(),
        }
    }

    /// With several runs, this shows the one that matters most. An address that has a view and no
    /// run is about the first.
    pub fn prefer_run(&mut self, worst: usize) {
        let has_view = *self != Spot::of(self.source.clone());
        self.run.get_or_insert(if has_view { 0 } else { worst });
    }

    /// The module whose parts the timeline shows. A module's own bytes are one of its parts.
    pub fn stacked_module(&self) -> Option<String> {
        let key = self.module.as_ref().filter(|_| self.stack_by == StackBy::Module)?;
        Some(key.trim_end_matches('.').to_owned()).filter(|path| !path.is_empty())
    }

    pub fn stacking(&self) -> Stacking {
        match self.stack_by {
            StackBy::Category => Stacking::Role,
            StackBy::Module => Stacking::Module(self.stacked_module()),
            StackBy::Line => Stacking::Line,
        }
    }

    pub fn to_fragment(&self) -> String {
        let text = |number: Option<u64>| number.map(|number| number.to_string());
        let unless_empty = |text: &String| Some(text.clone()).filter(|it| !it.is_empty());
        let (capsule, source) = match self.source.clone() {
            Source::Page => (None, None),
            Source::Closed => (None, Some(("file", "none".into()))),
            Source::Capsule(text) => (Some(text), None),
            Source::Chosen(checksum) => (None, Some(("file", format!("{checksum:08x}")))),
            Source::Url(url) => (None, Some(("trace", url))),
            Source::Sample(name) => (None, Some(("sample", name))),
        };
        let values = [
            text(self.run.map(|index| index as u64)),
            text(Some(self.device as u64).filter(|&index| index > 0)),
            unless_empty(&self.tab),
            text(self.range.as_ref().map(|range| range.start)),
            text(self.range.as_ref().map(|range| range.end)),
            text(self.instant),
            STACKINGS[1..].iter().find(|it| it.1 == self.stack_by).map(|it| it.0.into()),
            self.by_time.then(|| "time".into()),
            self.module.clone(),
            unless_empty(&self.search),
            text(self.batch),
            text(self.recorded_batch),
            text(self.length),
            self.gpu.clone(),
            self.capacity.clone(),
        ];
        let fields =
            FIELDS.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let choices = self.choices.iter().map(|choice| ("with", choice.to_string()));
        let pairs = source.into_iter().chain(fields).chain(choices);
        let pairs =
            pairs.map(|(name, value)| format!("{name}={}", js_sys::encode_uri_component(&value)));
        capsule.into_iter().chain(pairs).collect::<Vec<_>>().join("&")
    }
}
