//! Draws a stretch of a run as a [`Timeline`].

use std::ops::Range;

use whyoom_trace::{Block, BlockId, Device, Name, Phase, Position, Result, records};

pub use crate::series::Grouping;
use crate::{
    breakdown::Role,
    ledger::{self, Change, Ledger},
    modules::Module,
    owners::Owners,
    series::{Series, Sorting},
    stages::Stages,
};

records! {
    /// Memory over time, in columns for drawing. Each column shows its highest moment, so that no
    /// spike disappears at any zoom.
    pub struct Timeline {
        /// The names of the modules or lines. Empty when grouped by role, where the series are
        /// those of [`Role::ALL`].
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
        /// The step of the highest moment, and the bytes that were still to be read then, where
        /// that is known.
        pub step: Option<u64>,
        pub needed: Option<u64>,
    }
}

impl Column {
    pub fn total(&self) -> u64 {
        self.bytes.iter().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }

    /// One column for neighbouring ones, with the highest moment of them all.
    pub(crate) fn merged(group: &[Column]) -> Option<Column> {
        let highest = group.iter().rev().max_by_key(|one| one.total())?;
        Some(Column {
            start: group.first()?.start,
            end: group.last()?.end,
            low: group.iter().map(|one| one.low).min()?,
            reserved: group.iter().map(|one| one.reserved).max()?,
            ..highest.clone()
        })
    }
}

impl Timeline {
    /// Puts `new` in place of the columns that start in `range`.
    pub(crate) fn replace(&mut self, range: Range<Position>, new: Timeline) {
        let [first, end] =
            [range.start, range.end].map(|at| self.columns.partition_point(|it| it.start < at));
        self.columns.splice(first..end, new.columns);
    }

    /// The columns that touch `range`, merged until at most `most` are left.
    pub fn slice(&self, range: Range<Position>, most: usize) -> Timeline {
        let inside = &self.columns[self.columns.partition_point(|one| one.end <= range.start)..];
        let inside = &inside[..inside.partition_point(|one| one.start < range.end)];
        let groups = inside.chunks(inside.len().div_ceil(most.max(1)).max(1));
        Timeline {
            series: self.series.clone(),
            columns: groups.filter_map(Column::merged).collect(),
        }
    }
}

/// Replays `range` into at most `columns` columns.
pub fn draw(
    stages: &Stages,
    device: Device,
    range: Range<Position>,
    grouping: Grouping,
    columns: usize,
) -> Result<Timeline> {
    let width = range.end.saturating_sub(range.start).div_ceil(columns.max(1) as u64).max(1);
    draw_columns(stages, device, range, grouping, width)
}

/// Replays `range` into columns of `width` events.
pub(crate) fn draw_columns(
    stages: &Stages,
    device: Device,
    range: Range<Position>,
    grouping: Grouping,
    width: u64,
) -> Result<Timeline> {
    draw_series(stages, device, range, &Series::new(stages, device, grouping)?, width)
}

pub(crate) fn draw_series(
    stages: &Stages,
    device: Device,
    range: Range<Position>,
    series: &Series,
    width: u64,
) -> Result<Timeline> {
    let count = series.count();
    let mut drawer = Drawer {
        stages,
        device,
        sorting: &series.sorting,
        owners: Owners::new(stages),
        width,
        bytes: vec![0; count],
        young_leaks: vec![0; count],
        next_step: stages.steps.boundaries.partition_point(|it| it.time.position < range.start),
        first_young: stages.steps.first_young(range.start),
        columns: Vec::new(),
        highest: 0,
        unsaved_peak: false,
        phase: Phase::Forward,
    };
    ledger::replay(&stages.catalog.trace, range, |position, change, ledger| {
        drawer.visit(position, change, ledger)
    })?;
    drawer.save_peak();
    drawer
        .columns
        .iter_mut()
        .for_each(|column| column.step = stages.steps.index_at(column.peak_at));
    Ok(Timeline { series: series.names.clone(), columns: drawer.columns })
}

struct Drawer<'a> {
    stages: &'a Stages,
    device: Device,
    sorting: &'a Sorting,
    owners: Owners<'a>,
    /// The number of events in a column.
    width: u64,
    bytes: Vec<u64>,
    /// By role: this step's bytes from leaking sites. What is left of them when the step ends moves
    /// to [`Role::Leaked`].
    young_leaks: Vec<u64>,
    next_step: usize,
    first_young: BlockId,
    columns: Vec<Column>,
    /// The highest total in the last column.
    highest: u64,
    /// `bytes` is at the column's highest, and has not been copied to it yet. Copying waits until
    /// memory falls, so that a run of allocations costs one copy.
    unsaved_peak: bool,
    phase: Phase,
}

impl<'a> Drawer<'a> {
    #[inline]
    fn visit(&mut self, position: Position, change: Change, ledger: &Ledger) {
        let is_ours = |block: &Block| ledger.device(block) == self.device;
        let (allocates, frees) = match change {
            Change::Alloc { block, .. } => (Some(block).filter(is_ours), None),
            Change::Free { block, .. } => (None, Some(block).filter(is_ours)),
            Change::Note(_) => (None, None),
            Change::Restart => return self.restart(position, ledger),
        };
        let is_new_column = self
            .columns
            .last()
            .is_none_or(|last| position > last.start + self.width || position > last.end + 1);
        if is_new_column || frees.is_some() {
            self.save_peak();
        }
        self.follow_steps(position);
        if let Some(block) = allocates {
            self.phase = self.stages.sites[block.site].phase;
            self.add(&block);
        } else if let Some(block) = frees {
            self.count(&block, Owners::remove, |bytes, size| *bytes = bytes.saturating_sub(size));
        }
        let totals = ledger.totals(self.device);
        if is_new_column {
            self.columns.push(Column { start: position - 1, low: u64::MAX, ..Column::default() });
        }
        let Some(column) = self.columns.last_mut() else { return };
        (column.end, column.low, column.reserved) =
            (position, column.low.min(totals.allocated), column.reserved.max(totals.reserved));
        if is_new_column || totals.allocated > self.highest {
            (column.peak_at, column.phase) = (position, self.phase);
            (self.highest, self.unsaved_peak) = (totals.allocated, true);
        }
    }

    #[inline]
    fn add(&mut self, block: &Block) {
        self.count(block, Owners::add, |bytes, size| *bytes += size);
    }

    #[inline]
    fn count(
        &mut self,
        block: &Block,
        owner: impl Fn(&mut Owners<'a>, &Block) -> Option<Module>,
        change: impl Fn(&mut u64, u64),
    ) {
        let series = match self.sorting {
            Sorting::Site(by_site) => by_site[block.site.index()],
            Sorting::Node(by_node) => {
                by_node[self.stages.modules.tree.node_of(owner(&mut self.owners, block))]
            }
            Sorting::Role => {
                let role = self.stages.role(block, self.first_young);
                let may_leak = self.stages.roles.sites[block.site.index()].leaks
                    && block.id >= self.first_young;
                if may_leak && self.stages.role(block, BlockId(u64::MAX)) == Role::Leaked {
                    change(&mut self.young_leaks[role.index()], block.size);
                }
                role.index()
            }
        };
        change(&mut self.bytes[series], block.size);
    }

    #[inline]
    fn follow_steps(&mut self, position: Position) {
        while let Some(start) = self
            .stages
            .steps
            .boundaries
            .get(self.next_step)
            .filter(|start| start.time.position < position)
        {
            self.save_peak();
            (self.first_young, self.next_step) = (start.time.next_block, self.next_step + 1);
            for series in 0..self.young_leaks.len() {
                let survivors =
                    std::mem::take(&mut self.young_leaks[series]).min(self.bytes[series]);
                if survivors > 0 {
                    self.bytes[series] -= survivors;
                    self.bytes[Role::Leaked.index()] += survivors;
                }
            }
        }
    }

    fn restart(&mut self, position: Position, ledger: &Ledger) {
        self.save_peak();
        self.follow_steps(position);
        self.bytes.fill(0);
        self.young_leaks.fill(0);
        self.owners = Owners::new(self.stages);
        ledger.blocks_on(self.device).iter().for_each(|block| self.add(block));
    }

    #[inline]
    fn save_peak(&mut self) {
        if std::mem::take(&mut self.unsaved_peak)
            && let Some(column) = self.columns.last_mut()
        {
            column.bytes.clone_from(&self.bytes);
        }
    }
}
