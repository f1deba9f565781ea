//! Peaks and verdicts by batch size and by the input's length.

use serde::{Deserialize, Serialize};
use whyoom_projection::Fit;

use crate::{
    advisor::{Advisor, Question, with},
    each::input_size::{self, IMAGE, SEQUENCE},
};

/// Far beyond any model's context. It keeps a forged length from overflowing.
const LONGEST: u64 = 1 << 24;
const MAP_ROWS: usize = 7;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grid {
    /// In tokens, or an image's longer side. Empty if the input has neither: each row then has one cell.
    pub lengths: Vec<u64>,
    /// A batch size, with its peak and its verdict at each length.
    pub rows: Vec<(u64, Vec<(u64, Fit)>)>,
}

impl Advisor {
    /// For inference: powers of four of the batch size, by powers of two of the context's length.
    pub fn contexts(&self, question: &Question) -> Option<Grid> {
        let digest = &self.baseline.run.digest;
        let [length] = digest.axes.lengths()[..] else { return None };
        (digest.training_steps == 0).then_some(())?;
        let first = length.min(LONGEST).next_power_of_two().div_ceil(2);
        self.grid(question, &[1, 4, 16, 64], (0..5).map(|doublings| first << doublings).collect())
    }

    /// Halves and doubles of the recorded batch, by lengths around the recorded one. An image's
    /// memory grows with the square of its side, so its steps are smaller.
    pub fn map(&self, question: &Question) -> Option<Grid> {
        let (batch, axes) = (self.baseline.batch?, self.baseline.run.digest.axes.lengths());
        let halves = std::iter::successors(Some(batch), |&size| (size > 1).then_some(size / 2));
        let mut batches: Vec<u64> = halves.take(MAP_ROWS - 2).collect();
        batches.reverse();
        let doubles = (1..).map(|doublings| batch.saturating_mul(1 << doublings));
        batches.extend(doubles.take(MAP_ROWS - batches.len()));
        let quarters = if axes.len() > 1 { [2, 3, 4, 6, 8] } else { [1, 2, 4, 8, 16] };
        let around = |length: u64| quarters.map(|count| (length.min(LONGEST) * count / 4).max(1));
        let mut lengths: Vec<u64> = axes.into_iter().max().into_iter().flat_map(around).collect();
        lengths.dedup();
        self.grid(question, &batches, lengths).or_else(|| self.grid(question, &batches, Vec::new()))
    }

    fn grid(&self, question: &Question, batches: &[u64], lengths: Vec<u64>) -> Option<Grid> {
        let axes = self.baseline.run.digest.axes.lengths();
        let remedy = if axes.len() > 1 { IMAGE.id } else { SEQUENCE.id };
        let mut others = question.clone();
        others
            .choices
            .retain(|it| lengths.is_empty() || !input_size::IDS.contains(&it.remedy().id));
        // The recorded length is no change, and so adds no error.
        let at_length = |length: &u64| match Some(length) == axes.iter().max() {
            true => Some(others.clone()),
            false => with(&others, remedy, &length.to_string()),
        };
        let mut questions: Vec<Question> = lengths.iter().map(at_length).collect::<Option<_>>()?;
        questions.extend(lengths.is_empty().then(|| others.clone()));
        let mut rows: Vec<_> = batches.iter().map(|&batch| (batch, Vec::new())).collect();
        for question in &questions {
            let (scenario, _) = self.scenario(question).ok()?;
            for (batch, cells) in &mut rows {
                cells.push(
                    scenario.project(Some(*batch)).ok().map(|it| (it.peak_allocated, it.fit))?,
                );
            }
        }
        Some(Grid { lengths, rows })
    }
}
