//! Memory over time, in columns for drawing. Each column shows its highest moment, so that no
//! spike disappears at any zoom.

use std::ops::Range;

use whyoom_trace::{Name, Phase, Position, records};

records! {
    pub struct Timeline {
        /// Modules or lines. Grouped by role, the series are those of [`Role::ALL`](crate::digest::Role::ALL).
        pub series: Vec<Name>,
        pub columns: Vec<Column>,
    }

    pub struct Column {
        pub start: Position,
        pub end: Position,
        /// The column's highest moment, and the bytes of each series then.
        pub peak_at: Position,
        pub bytes: Vec<u64>,
        pub phase: Phase,
        /// The least that was allocated, and the most that was reserved.
        pub low: u64,
        pub reserved: u64,
        /// At its highest moment: the step, and what was still to be read, where that is known.
        pub step: Option<u64>,
        pub needed: Option<u64>,
    }
}

impl Column {
    pub fn total(&self) -> u64 {
        self.bytes.iter().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }
}

impl Timeline {
    /// The columns that touch `range`, merged until at most `most` are left.
    pub fn slice(&self, range: Range<Position>, most: usize) -> Timeline {
        let inside: Vec<&Column> = self
            .columns
            .iter()
            .filter(|one| one.end > range.start && one.start < range.end)
            .collect();
        let merge = |group: &[&Column]| {
            let highest = group.iter().rev().max_by_key(|one| one.total())?;
            let (low, reserved) = (
                group.iter().map(|one| one.low).min()?,
                group.iter().map(|one| one.reserved).max()?,
            );
            Some(Column {
                start: group.first()?.start,
                end: group.last()?.end,
                low,
                reserved,
                ..(*highest).clone()
            })
        };
        let columns =
            inside.chunks(inside.len().div_ceil(most.max(1)).max(1)).filter_map(merge).collect();
        Timeline { series: self.series.clone(), columns }
    }
}
