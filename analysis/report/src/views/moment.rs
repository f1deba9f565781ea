//! The Moment view: what is alive at one instant, and how much of it is dead.

use std::cmp::Reverse;

use crate::{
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

pub fn dead(inspection: &Inspection) -> String {
    match inspection.dead_bytes {
        Some(0) => "None of it is known to be dead.".into(),
        Some(bytes) => format!("{} of it is dead: alive, and never read again.", size(bytes)),
        None => "Reads were not watched here, so it is not known what is dead.".into(),
    }
}

/// The `most` largest sums of blocks by role and line. Each is a size and a name.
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
    lines.into_iter().take(most).map(|(bytes, name)| (size(bytes), name)).collect()
}
