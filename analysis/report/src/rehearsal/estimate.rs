//! What `whyoom estimate` adds to a rehearsal's report: other sizes, and other cards.

use serde::Deserialize;
use serde_json::{Value, json};
use whyoom_projection::gpus::{GPUS, Gpu};

use crate::{
    document::{Document, Format, Part},
    words::{list, number, size},
};

/// A card would do if this share of the peak is left free, in percent. It is `fit`'s margin.
const MARGIN: u64 = 5;
const MOST_CARDS: usize = 8;

/// As `whyoom/_estimate/measure.py` prints it.
#[derive(Deserialize)]
pub struct Measurements {
    task: String,
    /// A sentence on how the model was run.
    how: String,
    /// What a length counts: tokens or pixels.
    unit: String,
    /// The size that the report is about comes first.
    sizes: Vec<Measured>,
}

#[derive(Clone, Copy, Deserialize)]
struct Measured {
    batch_size: u64,
    length: u64,
    allocated: u64,
    reserved: u64,
}

impl Measured {
    /// `None` if only the allocator's cache is too much, which a real run might free in time.
    fn fits(self, room: u64) -> Option<bool> {
        let with_margin = self.reserved + self.allocated / 100 * MARGIN;
        (with_margin <= room).then_some(true).or((self.allocated > room).then_some(false))
    }
}

pub struct Estimate {
    pub measurements: Measurements,
    /// The card that was rehearsed, with the capacity that it had.
    pub gpu: Gpu,
}

impl Estimate {
    fn room(&self) -> u64 {
        self.gpu.capacity.saturating_sub(self.gpu.context)
    }

    /// The smallest first. Cards before capability 8 lack bfloat16 and flash attention, and may need
    /// more than a later one was seen to.
    fn cards(&self) -> Vec<Gpu> {
        let runs_alike = |gpu: &Gpu| gpu.capability >= self.gpu.capability.min((8, 0));
        let has_room = |gpu: &Gpu| {
            let asked = self.measurements.sizes.first();
            asked.and_then(|it| it.fits(gpu.capacity - gpu.context)) == Some(true)
        };
        let mut cards: Vec<Gpu> = GPUS.into_iter().filter(runs_alike).filter(has_room).collect();
        cards.sort_by_key(|gpu| gpu.capacity);
        cards
    }

    fn table(&self) -> Part {
        let Measurements { unit, sizes, .. } = &self.measurements;
        let distinct = |part: fn(&Measured) -> u64| {
            sizes.iter().map(part).collect::<std::collections::BTreeSet<u64>>()
        };
        let (batches, lengths) = (distinct(|it| it.batch_size), distinct(|it| it.length));
        let cell = |batch: u64, length: u64| {
            let found = sizes.iter().find(|it| (it.batch_size, it.length) == (batch, length))?;
            Some(match found.fits(self.room()) {
                Some(true) => size(found.allocated),
                Some(false) => format!("{} ✗", size(found.allocated)),
                None => format!("{} ?", size(found.allocated)),
            })
        };
        let header = lengths.iter().map(|&length| format!("{} {unit}", number(length)));
        let row = |&batch: &u64| {
            let cells = lengths.iter().map(|&length| cell(batch, length).unwrap_or_default());
            [number(batch)].into_iter().chain(cells).collect()
        };
        let header = ["Batch".to_owned()].into_iter().chain(header).collect();
        Part::Table([header].into_iter().chain(batches.iter().map(row)).collect())
    }

    fn document(&self) -> Document {
        let mut out = Document::default();
        out.heading("What was rehearsed, and other sizes");
        out.text(&self.measurements.how);
        out.0.push(self.table());
        out.text(format!(
            "Each figure is the peak of a rehearsal at that size. ✗ does not fit the {}, and ? is too close to tell.",
            self.gpu.name
        ));
        out.heading("Cards that would do");
        let cards = self.cards();
        let named =
            cards.iter().take(MOST_CARDS).map(|it| format!("{} ({})", it.name, size(it.capacity)));
        let more =
            (cards.len() > MOST_CARDS).then(|| format!("{} larger ones", cards.len() - MOST_CARDS));
        out.text(match cards.is_empty() {
            true => "No single card that whyoom knows has room for the size that you asked about.".into(),
            false => format!(
                "Going by this rehearsal, these have room for the size that you asked about: {}. Another card may choose other kernels, so name it with `--gpu` to be sure.",
                list(named.chain(more))
            ),
        });
        out
    }

    fn json(&self) -> Value {
        let Measurements { task, how, unit, sizes } = &self.measurements;
        let cell = |it: &Measured| {
            json!({
                "batch_size": it.batch_size, "length": it.length, "peak_allocated": it.allocated,
                "peak_reserved": it.reserved, "fits": it.fits(self.room()),
            })
        };
        json!({
            "task": task, "how": how, "unit": unit, "table": sizes.iter().map(cell).collect::<Value>(),
            "gpus": self.cards().iter().map(|gpu| gpu.name).collect::<Vec<_>>(),
        })
    }

    /// Adds to the `report` of the rehearsal, which is in the same format.
    pub fn after(&self, report: &str, format: Format) -> String {
        let whole_json = || {
            let mut all: Value = serde_json::from_str(report).expect("the report is JSON");
            all["estimate"] = self.json();
            all
        };
        let added = format.render(|| self.document(), whole_json);
        if format == Format::Json { added } else { format!("{report}\n{added}") }
    }
}
