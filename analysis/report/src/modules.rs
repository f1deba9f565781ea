//! Memory by module, in words: a part's name, the columns, and the report's table.

use whyoom_model::digest::{Breakdown, DeviceDigest, ModuleUse, Role};

use crate::{
    document::{Document, Part},
    words::{code, number, size},
};

/// The report has the table only if some module has more than the whole divided by this.
const SMALLEST_DIVISOR: u64 = 50;
pub const OTHER_MODULES: &str = "other modules";

/// The roles with a column of their own. The last column, with `None`, sums all other roles.
pub const COLUMNS: [(&str, Option<Role>); 5] = [
    ("Parameters", Some(Role::Parameters)),
    ("Gradients", Some(Role::Gradients)),
    ("Optimizer", Some(Role::OptimizerState)),
    ("Activations", Some(Role::Activations)),
    ("Other", None),
];

/// The bytes in each of [`COLUMNS`].
pub fn columns(breakdown: &Breakdown) -> [u64; 5] {
    let named: u64 = COLUMNS.iter().filter_map(|&(_, role)| Some(breakdown[role?])).sum();
    COLUMNS.map(|(_, role)| role.map_or(breakdown.total() - named, |role| breakdown[role]))
}

/// Such as `` `net.blocks.*.mlp` × 24 ``.
pub fn name(path: &str, copies: u64, is_own: bool) -> String {
    if path.is_empty() {
        return if is_own { "in no module" } else { "all modules" }.into();
    }
    format!("{}{}{}", code(path), if is_own { " itself" } else { "" }, times(copies))
}

/// What follows the name of that many folded modules. Nothing, for one.
pub(crate) fn times(copies: u64) -> String {
    if copies > 1 { format!(" × {}", number(copies)) } else { String::new() }
}

/// The digest's modules, then all the others, and then what is in none. They sum to the worst moment.
pub fn with_remainder(device: &DeviceDigest) -> Vec<(String, Breakdown)> {
    let row = |it: &ModuleUse| (name(&it.path, it.copies, it.is_own), it.breakdown);
    let mut rows: Vec<_> = device.modules.iter().map(row).collect();
    let mut others = device.worst().breakdown;
    for (role, bytes) in device.modules.iter().flat_map(|it| it.breakdown.parts()) {
        others[role] = others[role].saturating_sub(bytes);
    }
    if let Some(last) = rows.len().checked_sub(1) {
        rows.insert(last, (OTHER_MODULES.into(), others));
    }
    rows.retain(|(_, breakdown)| breakdown.total() > 0);
    rows
}

/// Columns that would be empty are left out.
pub fn table(device: &DeviceDigest) -> Document {
    let (all, rows) = (device.worst(), with_remainder(device));
    let is_large = |it: &ModuleUse| it.breakdown.total() > all.allocated / SMALLEST_DIVISOR;
    if !device.modules.iter().any(|it| !it.path.is_empty() && is_large(it)) {
        return Document::default();
    }
    let totals = columns(&all.breakdown);
    let used = || (0..COLUMNS.len()).filter(|&index| totals[index] > 0);
    let header = ["Module", "Size"].into_iter().chain(used().map(|index| COLUMNS[index].0));
    let row = |(name, breakdown): (String, Breakdown)| {
        let cell = |index: usize| Some(columns(&breakdown)[index]).filter(|&bytes| bytes > 0);
        let cells = used().map(|index| cell(index).map_or(String::new(), size));
        [name, size(breakdown.total())].into_iter().chain(cells).collect()
    };
    let header = header.map(String::from).collect();
    Document(vec![Part::Table([header].into_iter().chain(rows.into_iter().map(row)).collect())])
}
