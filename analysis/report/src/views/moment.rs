//! The Moment view: what is alive at one instant, and how much of it is dead.

use std::cmp::Reverse;

use crate::{
    finding::Finding,
    inspect::{Inspection, Row},
    words::{self, size},
};

/// The tensor's own name if it has one, or else the path that holds it. Empty if neither is known.
pub fn holder(row: &Row) -> String {
    if row.name.is_empty() {
        row.group.holder.as_ref().map_or(String::new(), |holder| words::path(&holder.path))
    } else {
        row.name.clone()
    }
}

/// The indexes of the rows that a finding is about: those of its holder, or else those that were
/// made on its line, or else the largest.
pub fn rows_of(finding: &Finding, rows: &[Row]) -> Vec<usize> {
    let is_held = |row: &Row| {
        let path = row.group.holder.as_ref().map(|holder| &holder.path.parts);
        !finding.path.parts.is_empty() && path.is_some_and(|it| it.starts_with(&finding.path.parts))
    };
    let is_made_there = |row: &Row| {
        let line = finding.locations.first();
        line.is_some_and(|line| row.group.place.frames.iter().any(|it| it.is_same_line(line)))
    };
    let matching = |test: &dyn Fn(&Row) -> bool| {
        (0..rows.len()).filter(|&at| test(&rows[at])).collect::<Vec<_>>()
    };
    let found =
        [matching(&is_held), matching(&is_made_there)].into_iter().find(|it| !it.is_empty());
    found.unwrap_or(Vec::from_iter((!rows.is_empty()).then_some(0)))
}

pub fn dead(inspection: &Inspection) -> String {
    match inspection.dead_bytes {
        Some(0) => "None of it is known to be dead.".into(),
        Some(bytes) => format!("{} of it is dead: alive, and never read again.", size(bytes)),
        None => "Reads were not watched here, so it is not known what is dead.".into(),
    }
}

/// The `most` largest sums of blocks by role and line, and the rest. Each is a size and a name.
pub fn largest_lines(inspection: &Inspection, most: usize) -> Vec<(String, String)> {
    let mut lines: Vec<(u64, String)> = Vec::new();
    for row @ Row { group, .. } in &inspection.rows {
        let line = group.place.innermost().map_or(holder(row), |frame| frame.label());
        let name = format!("{} {}", words::role(group.role), words::code(&line));
        match lines.iter_mut().find(|(_, known)| *known == name) {
            Some((bytes, _)) => *bytes += group.bytes,
            None => lines.push((group.bytes, name)),
        }
    }
    lines.sort_by_key(|&(bytes, _)| Reverse(bytes));
    lines.truncate(most);
    let rest = inspection.chosen_bytes.saturating_sub(lines.iter().map(|line| line.0).sum());
    lines.extend((rest > 0).then(|| (rest, "all else".into())));
    lines.into_iter().map(|(bytes, name)| (size(bytes), name)).collect()
}
