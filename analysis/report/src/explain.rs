//! The answer to a pasted out-of-memory error: what happened, why, and what to do first.

use serde::{Deserialize, Serialize};
use serde_json::json;
use whyoom_rules::message::{Cause, judge};
use whyoom_semantics::{Program, Stage};
use whyoom_trace::{
    Result,
    import::message::{self, Figures, Message, Source},
};

use crate::{
    document::{Document, Format},
    memory::Portion,
    wording::message::{causes, memory, next, remedies},
    words::size,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub cause: Cause,
    pub program: Option<Program>,
    pub stage: Option<Stage>,
    pub headline: String,
    pub summary: String,
    /// The likeliest first.
    pub remedies: Vec<String>,
    /// The command that would show more.
    pub next: Option<String>,
    pub portions: Vec<Portion>,
    pub picture: Picture,
    pub notes: Vec<String>,
    pub figures: Figures,
    pub ranks: Vec<u32>,
    /// Where the program ran, as far as the error shows, and its script's name or a stand-in.
    pub is_notebook: bool,
    pub is_windows: bool,
    pub script: String,
}

/// How to draw the request and the limit beside a bar of the portions. Places are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    /// Where the memory ends that the program could have, and a sentence on that.
    pub limit: Option<(u64, String)>,
    /// The request is drawn from where the memory in use ends, so that what did not fit sticks out.
    pub request_start: u64,
}

impl Picture {
    fn new(cause: Cause, message: &Message, portions: &[Portion]) -> Self {
        let figures = &message.figures;
        if let Some(allowed) = figures.allowed.filter(|_| cause == Cause::Limit) {
            let limit = Some((allowed, format!("The program limits itself to {}", size(allowed))));
            return Picture {
                limit,
                request_start: figures.reserved.or(figures.allocated).unwrap_or(0),
            };
        }
        let has = if message.source == Source::Mps { "The limit is" } else { "The card has" };
        let limit = figures.capacity.map(|bytes| (bytes, format!("{has} {}", size(bytes))));
        let all: u64 = portions.iter().map(|it| it.bytes).sum();
        Picture { limit, request_start: all.saturating_sub(figures.free.unwrap_or(0)) }
    }
}

impl Explanation {
    pub fn new(pasted: &str) -> Result<Self> {
        let message = message::parse(pasted)?;
        let cause = judge(&message);
        let (headline, summary) = causes::describe(cause, &message);
        let portions = memory::portions(&message);
        Ok(Explanation {
            cause,
            program: message.context.program,
            stage: message.context.stage,
            headline: headline.into(),
            summary,
            remedies: remedies::likeliest(cause, &message),
            next: next::command(cause, &message),
            picture: Picture::new(cause, &message, &portions),
            portions,
            notes: memory::notes(cause, &message),
            is_notebook: message.context.is_notebook,
            is_windows: message.is_windows,
            script: next::script(&message).into(),
            figures: message.figures,
            ranks: message.ranks,
        })
    }

    /// What to try, and the next command.
    pub fn advice(&self) -> Document {
        let mut out = Document::default();
        out.text("Try these in order. They are guesses from this error alone:");
        out.bullets(self.remedies.clone());
        if let Some(next) = &self.next {
            out.text(next);
        }
        out
    }

    fn document(&self) -> Document {
        let mut out = Document::default();
        out.heading(&self.headline);
        out.text(&self.summary);
        out.0.extend(self.advice().0);
        let row = |part: &Portion| [part.name.clone(), size(part.bytes), part.meaning.clone()];
        let sum = size(self.portions.iter().map(|part| part.bytes).sum());
        let total = (self.portions.len() > 1).then(|| ["in all".into(), sum, String::new()]);
        let title = self.figures.device.map_or("Memory".into(), |index| format!("GPU {index}"));
        out.table([&title, "Size", ""], self.portions.iter().map(row).chain(total));
        if !self.notes.is_empty() {
            out.text(self.notes.join(" "));
        }
        out
    }

    fn json(&self) -> serde_json::Value {
        let mut all = json!({
            "schema": 1, "cause": self.cause, "program": self.program, "stage": self.stage,
            "headline": self.headline, "summary": self.summary, "remedies": self.remedies,
            "next": self.next, "notes": self.notes, "ranks": self.ranks,
            "cached": self.figures.cached(), "outside": self.figures.outside(),
        });
        for (name, figure) in json!(self.figures).as_object().into_iter().flatten() {
            all[name] = figure.clone();
        }
        all
    }

    pub fn render(&self, format: Format) -> String {
        format.render(|| self.document(), || self.json())
    }
}
