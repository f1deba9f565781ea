//! What the user is looking at. It lives in the URL's fragment, so that a helper can point at it.

use std::ops::Range;

use web_sys::UrlSearchParams;
use whyoom_analyzer_wasm::queries::Selection;
use whyoom_model::timeline::Grouping;
use whyoom_remedies::Choice;
use whyoom_trace::{Position, capsule};

#[derive(Clone, Default, PartialEq)]
pub struct Spot {
    pub source: Source,
    pub at: Selection,
    pub tab: String,
    /// The whole run, if `None`.
    pub range: Option<Range<Position>>,
    /// The peak or the OOM, if `None`.
    pub instant: Option<Position>,
    pub grouping: Grouping,
    pub by_time: bool,
    pub batch: Option<u64>,
    pub recorded_batch: Option<u64>,
    /// In tokens, or an image's longer side.
    pub length: Option<u64>,
    pub gpu: Option<String>,
    pub capacity: Option<String>,
    pub choices: Vec<Choice>,
}

/// Where the trace came from, if a link can say so.
#[derive(Clone, Default, PartialEq)]
pub enum Source {
    #[default]
    Local,
    Url(String),
    Sample(String),
    Capsule(String),
}

pub const GROUPINGS: [(&str, Grouping); 3] =
    [("category", Grouping::Role), ("module", Grouping::Module), ("line", Grouping::Site)];

impl Spot {
    pub fn parse(fragment: &str) -> Spot {
        let Ok(fields) = UrlSearchParams::new_with_str(fragment) else { return Spot::default() };
        let number = |name: &str| fields.get(name)?.parse::<u64>().ok();
        let capsule =
            fragment.split('&').next().filter(|first| first.starts_with(capsule::OPENING));
        let source = (capsule.map(|text| Source::Capsule(text.trim_end_matches('=').into())))
            .or(fields.get("trace").map(Source::Url))
            .or(fields.get("sample").map(Source::Sample));
        let batch = |name| number(name).filter(|size| (1..1 << 32).contains(size));
        Spot {
            source: source.unwrap_or_default(),
            at: Selection {
                run: number("run").unwrap_or(0) as usize,
                device: number("device").unwrap_or(0) as usize,
            },
            tab: fields.get("view").unwrap_or_default(),
            range: number("from")
                .zip(number("to"))
                .filter(|(from, to)| from < to)
                .map(|(from, to)| from..to),
            instant: number("at"),
            grouping: GROUPINGS
                .iter()
                .find(|one| fields.get("by").as_deref() == Some(one.0))
                .map_or_else(Grouping::default, |one| one.1),
            by_time: fields.get("axis").as_deref() == Some("time"),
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

    /// Shows that run, unless the address asks for some view.
    pub fn prefer_run(&mut self, run: usize) {
        if self.to_fragment()
            == (Spot { source: self.source.clone(), ..Spot::default() }).to_fragment()
        {
            self.at.run = run;
        }
    }

    pub fn to_fragment(&self) -> String {
        let text = |number: Option<u64>| number.map(|number| number.to_string());
        let index = |index: usize| text(Some(index as u64).filter(|&index| index > 0));
        let (capsule, url, sample) = match self.source.clone() {
            Source::Local => (None, None, None),
            Source::Capsule(text) => (Some(text), None, None),
            Source::Url(url) => (None, Some(url), None),
            Source::Sample(name) => (None, None, Some(name)),
        };
        let fields = [
            ("trace", url),
            ("sample", sample),
            ("run", index(self.at.run)),
            ("device", index(self.at.device)),
            ("view", Some(self.tab.clone()).filter(|tab| !tab.is_empty())),
            ("from", text(self.range.as_ref().map(|range| range.start))),
            ("to", text(self.range.as_ref().map(|range| range.end))),
            ("at", text(self.instant)),
            (
                "by",
                GROUPINGS[1..].iter().find(|one| one.1 == self.grouping).map(|one| one.0.into()),
            ),
            ("axis", self.by_time.then(|| "time".into())),
            ("batch", text(self.batch)),
            ("recorded", text(self.recorded_batch)),
            ("length", text(self.length)),
            ("gpu", self.gpu.clone()),
            ("capacity", self.capacity.clone()),
        ];
        let choices = self.choices.iter().map(|choice| ("with", Some(choice.to_string())));
        let pairs = fields.into_iter().chain(choices).filter_map(|(name, value)| {
            Some(format!("{name}={}", js_sys::encode_uri_component(&value?)))
        });
        capsule.into_iter().chain(pairs).collect::<Vec<_>>().join("&")
    }
}
