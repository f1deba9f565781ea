//! The whole timeline of a run that has ended: rough at once, and then exact, a stretch at a time.

use whyoom_trace::{Device, Position, Result};

use crate::{
    idle,
    numbers::thin_evenly,
    series::Series,
    stages::Stages,
    timeline::{self, Column, Grouping, Timeline},
};

const COLUMNS: u64 = 1 << 14;
/// The rough form shows the highest of this many events at the starts of a few spans.
const SAMPLE_EVENTS: u64 = 1 << 14;
const MOST_SAMPLES: usize = 12;
/// Each refinement replays about this many events, so that other questions need not wait long.
const STRETCH: u64 = 1 << 22;

pub struct Sketch {
    pub timeline: Timeline,
    device: Device,
    series: Series,
    /// The number of events in a column.
    width: u64,
    /// The columns before this position are exact.
    exact_until: Position,
    end: Position,
}

impl Sketch {
    /// A run that is no longer than one stretch is exact from the start.
    pub fn new(stages: &Stages, device: Device, grouping: Grouping) -> Result<Self> {
        let (series, end) = (Series::new(stages, device, grouping)?, stages.catalog.trace.end());
        let timeline = Timeline { series: series.names.clone(), columns: Vec::new() };
        let width = end.div_ceil(COLUMNS).max(1);
        let mut sketch = Sketch { timeline, device, series, width, exact_until: 0, end };
        if end <= STRETCH { sketch.refine(stages) } else { sketch.rough_out(stages) }?;
        Ok(sketch)
    }

    /// The share of the run that is exact.
    pub fn done(&self) -> f64 {
        if self.exact_until >= self.end { 1.0 } else { self.exact_until as f64 / self.end as f64 }
    }

    /// Each sample stands for all the columns up to the next one.
    fn rough_out(&mut self, stages: &Stages) -> Result<()> {
        let spans: Vec<_> = stages.catalog.trace.spans().collect();
        let mut samples: Vec<Column> = Vec::new();
        for span in thin_evenly(&spans, MOST_SAMPLES) {
            let range = span.start..span.end.min(span.start + SAMPLE_EVENTS);
            let drawn =
                timeline::draw_series(stages, self.device, range, &self.series, SAMPLE_EVENTS);
            samples.extend(drawn?.columns);
        }
        let column = |start: Position| {
            let sample = samples.iter().rfind(|it| it.start <= start).or(samples.first())?;
            let end = self.end.min(start + self.width);
            Some(Column {
                start,
                end,
                peak_at: end,
                step: stages.steps.index_at(end),
                ..sample.clone()
            })
        };
        let starts = (0..self.end.div_ceil(self.width)).map(|index| index * self.width);
        self.timeline.columns = starts.filter_map(column).collect();
        Ok(())
    }

    /// Makes the next stretch exact. After the last, it adds what was needed.
    pub fn refine(&mut self, stages: &Stages) -> Result<()> {
        let range =
            self.exact_until..self.end.min(self.exact_until + STRETCH.next_multiple_of(self.width));
        if range.is_empty() {
            return Ok(());
        }
        let exact =
            timeline::draw_series(stages, self.device, range.clone(), &self.series, self.width)?;
        self.timeline.replace(range.clone(), exact);
        self.exact_until = range.end;
        if range.end == self.end {
            idle::add_needed(stages, self.device, &mut self.timeline)?;
        }
        Ok(())
    }
}
