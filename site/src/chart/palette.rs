//! Okabe and Ito's colours, which colour-blind readers can tell apart, and a few darker ones.

use whyoom_model::{digest::Role, timeline::Grouping};
use whyoom_report::words;
use whyoom_trace::Phase;

pub const BLUE: &str = "#0072b2";
pub const VERMILION: &str = "#d55e00";
pub const GREEN: &str = "#009e73";
pub const ORANGE: &str = "#e69f00";
const SKY: &str = "#56b4e9";
pub const YELLOW: &str = "#f0e442";
pub const PINK: &str = "#cc79a7";
pub const VIOLET: &str = "#7b5cc4";
const TEAL: &str = "#1b5e5a";
const BROWN: &str = "#8c5a2b";
const SAND: &str = "#d9d2c0";
pub const GREY: &str = "#999999";

/// In the order of [`Role::ALL`].
const ROLES: [&str; Role::ALL.len()] =
    [BLUE, SKY, GREY, VERMILION, GREEN, YELLOW, ORANGE, PINK, VIOLET, TEAL, BROWN, SAND];
const OTHER_SERIES: [&str; 7] = [BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, YELLOW];

pub fn of_series(grouping: Grouping, index: usize, count: usize) -> &'static str {
    match grouping {
        Grouping::Role => ROLES[index % ROLES.len()],
        _ if index + 1 == count => GREY,
        _ => OTHER_SERIES[index % OTHER_SERIES.len()],
    }
}

pub fn of_role(role: Role) -> &'static str {
    ROLES[role.index()]
}

pub fn of_portion(name: &str) -> &'static str {
    match (Role::ALL.iter().position(|&role| words::role(role) == name), name) {
        (Some(index), _) => ROLES[index],
        (_, "allocated") => BLUE,
        (_, "cached") => "#b9c4cf",
        (_, "free") => GREEN,
        _ => "#59616e",
    }
}

/// No phase has a role's colour, since the timeline shows both.
pub fn of_phase(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "#9db4ff",
        Phase::Backward => "#a3124a",
        Phase::Optimizer => "#86c600",
        Phase::DataLoader => "#4d5560",
        Phase::Earlier => "transparent",
    }
}

/// Black or white, whichever is easier to read on a colour.
pub fn ink_on(colour: &str) -> &'static str {
    if [BLUE, VIOLET, TEAL, BROWN].contains(&colour) { "#fff" } else { "#000" }
}
