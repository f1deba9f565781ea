//! Okabe and Ito's colours, which colour-blind readers can tell apart, and a violet.

use whyoom_analysis::{categories::Category, timeline::Grouping};
use whyoom_trace::Phase;

pub const BLUE: &str = "#0072b2";
pub const VERMILION: &str = "#d55e00";
pub const GREEN: &str = "#009e73";
pub const ORANGE: &str = "#e69f00";
const SKY: &str = "#56b4e9";
pub const YELLOW: &str = "#f0e442";
const PINK: &str = "#cc79a7";
const VIOLET: &str = "#7b5cc4";
const GREY: &str = "#999999";

/// In the order of [`Category::ALL`].
const CATEGORIES: [&str; 9] = [BLUE, SKY, GREY, VERMILION, GREEN, YELLOW, ORANGE, PINK, VIOLET];
const OTHER_SERIES: [&str; 7] = [BLUE, ORANGE, GREEN, PINK, SKY, VERMILION, YELLOW];

pub fn of_series(grouping: Grouping, index: usize, count: usize) -> &'static str {
    match grouping {
        Grouping::Category => CATEGORIES[index % CATEGORIES.len()],
        _ if index + 1 == count => GREY,
        _ => OTHER_SERIES[index % OTHER_SERIES.len()],
    }
}

pub fn of_portion(name: &str) -> &'static str {
    match (Category::ALL.iter().position(|category| category.name() == name), name) {
        (Some(index), _) => CATEGORIES[index],
        (_, "allocated") => BLUE,
        (_, "cached") => "#b9c4cf",
        (_, "free") => GREEN,
        _ => "#59616e",
    }
}

pub fn of_phase(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => ORANGE,
        Phase::Backward => GREEN,
        Phase::Optimizer => SKY,
        Phase::DataLoader => YELLOW,
        Phase::Earlier => GREY,
    }
}

/// Black or white, whichever reads on a colour.
pub fn ink_on(colour: &str) -> &'static str {
    if [BLUE, VIOLET].contains(&colour) { "#fff" } else { "#000" }
}
