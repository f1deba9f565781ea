//! The whole timeline of a run that goes on. Each update draws only what is new.
//!
//! Old columns go out of date when a site gets another role, as when it is found to leak. They keep
//! their heights, and are drawn again a stretch at a time, from the newest back.

use whyoom_trace::{Device, Name, Position, Result};

use crate::{
    roles::SiteRole,
    stages::Stages,
    timeline::{self, Column, Grouping, Timeline},
};

const MOST_COLUMNS: u64 = 1 << 12;
/// An update draws at most twice this many old events again.
const MOST_REDRAWN: u64 = 1 << 20;

#[derive(Default)]
pub struct Outline {
    timeline: Timeline,
    /// The number of events in a column. It is a power of two, so that columns merge in pairs.
    width: u64,
    /// The numbers of events and of facts at the last update.
    drawn_for: Option<(Position, usize)>,
    roles: Vec<SiteRole>,
    /// The columns before this position are out of date.
    stale_until: Position,
}

impl Outline {
    /// Give it the same device and grouping each time, and a later state of the same run.
    pub fn update(
        &mut self,
        stages: &Stages,
        device: Device,
        grouping: Grouping,
    ) -> Result<&Timeline> {
        let end = stages.catalog.trace.end();
        if self.stale_until == 0 && self.drawn_for == Some((end, stages.catalog.trace.facts.len()))
        {
            return Ok(&self.timeline);
        }
        self.drawn_for = Some((end, stages.catalog.trace.facts.len()));
        let width = self.width.max(end.div_ceil(MOST_COLUMNS).next_power_of_two());
        if width > self.width {
            let groups = self.timeline.columns.chunk_by(|a, b| a.start / width == b.start / width);
            (self.timeline.columns, self.width) =
                (groups.filter_map(Column::merged).collect(), width);
        }
        let column_at = |position: Position| position / width * width;
        let draw = |range| timeline::draw_columns(stages, device, range, grouping, width);
        // The blocks of the step that was under way had no fate yet, and so no sure role.
        let drawn = self.timeline.columns.last().map_or(0, |last| last.end.min(end));
        let unsure = stages.steps.at(drawn).map_or(0, |step| step.time.position);
        let from = column_at(unsure.max(drawn.saturating_sub(MOST_REDRAWN)));
        let new = draw(from..end)?;
        if new.series != self.timeline.series || !stages.roles.sites.starts_with(&self.roles) {
            self.rename_series(&new.series);
            self.stale_until = from;
        }
        self.roles.clone_from(&stages.roles.sites);
        self.timeline.replace(from..Position::MAX, new);
        if self.stale_until > 0 {
            let stale = column_at(self.stale_until.saturating_sub(MOST_REDRAWN))
                ..self.stale_until.next_multiple_of(width).min(from);
            self.stale_until = stale.start;
            if !stale.is_empty() {
                self.timeline.replace(stale.clone(), draw(stale)?);
            }
        }
        Ok(&self.timeline)
    }

    /// Moves each column's bytes to the series of the same name, or else to the last, which is the rest.
    fn rename_series(&mut self, names: &[Name]) {
        let old = std::mem::replace(&mut self.timeline.series, names.to_vec());
        if old == names {
            return;
        }
        for column in &mut self.timeline.columns {
            let mut bytes = vec![0; names.len() + 1];
            for (index, &count) in column.bytes.iter().enumerate() {
                let same = names.iter().position(|name| Some(name) == old.get(index));
                bytes[same.unwrap_or(names.len())] += count;
            }
            column.bytes = bytes;
        }
    }
}
