//! Whether an edited program gives the results that it gave before.
//!
//! Some kernels add in no fixed order, so the unedited program runs twice. How far those two runs
//! differ shows how far any two may.

use std::{collections::BTreeMap, sync::LazyLock};

use regex_lite::Regex;
use serde::Deserialize;
use whyoom_report::words;

use crate::terminal::Result;

/// Numbers count as equal if they differ by less than this fraction of the largest one compared. It
/// is about ten times float32's precision.
const ROUNDING: f64 = 1e-6;
/// An edited run may differ by this many times what the two unedited runs differ by, since one pair
/// of runs gives only a rough measure of the noise.
const NOISE_FACTOR: f64 = 10.0;
/// If the unedited runs differ by more than this fraction, the allowance would hide a real change.
const MOST_NOISE: f64 = 0.002;
/// A number after one of these words, or before one of these units, is a time or an amount of
/// memory, which an edit may change.
const LABELS: [&str; 19] = [
    "time",
    "elapsed",
    "took",
    "eta",
    "dt",
    "speed",
    "throughput",
    "mfu",
    "fps",
    "mem",
    "memory",
    "peak",
    "allocated",
    "reserved",
    "rss",
    "vram",
    "pid",
    "used",
    "usage",
];
const UNITS: [&str; 13] = [
    "s", "ms", "sec", "secs", "seconds", "minutes", "kb", "mb", "gb", "kib", "mib", "gib", "bytes",
];

/// Parts of the output that an edit may change: `grad_fn`, which a detached tensor does not print,
/// and times of day, addresses and rates.
static IGNORED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"grad_fn=<\w+>|\d+:\d\d(:\d\d)?([.,]\d+)?|0x[0-9a-f]+|[\d.]+ ?\w+/s(ec)?\b|[\d.]+ ?s/\w+",
    )
});
/// A number, with its decimals and its exponent as groups 2 and 4; or a word.
static TOKEN: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"-?\d+(\.(\d+))?([eE]([-+]?\d+))?|[A-Za-z]+"));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a fixed pattern")
}

/// One line of what `whyoom._launch.results` lists. Numbers are text, since JSON has no NaN.
#[derive(Deserialize)]
enum Observation {
    Loss(String),
    /// A tensor's name, and a sample of its values.
    Weights(String, Vec<String>),
    /// A sample of a tensor that the program saved, or gave to NumPy.
    Exported(Vec<String>),
    Logged(String),
}

pub struct Results {
    losses: Vec<f64>,
    weights: BTreeMap<String, Vec<f64>>,
    exported: Vec<Vec<f64>>,
    lines: Vec<Line>,
    /// False if it ran out of memory, so that only its first results exist.
    is_whole: bool,
}

/// A line of output, split into its words and its numbers.
struct Line {
    text: String,
    words: Vec<String>,
    /// Each number, with the value of its last printed digit: 0.01 for `3.14`.
    numbers: Vec<(f64, f64)>,
}

impl Results {
    pub fn new(observations: &str, output: &str, is_whole: bool) -> Self {
        let number = |text: &String| text.parse().unwrap_or(f64::NAN);
        let (mut losses, mut weights, mut exported) = (Vec::new(), BTreeMap::new(), Vec::new());
        let mut logged = Vec::new();
        for observation in observations.lines().filter_map(|line| serde_json::from_str(line).ok()) {
            match observation {
                Observation::Logged(message) => logged.push(message),
                Observation::Loss(loss) => losses.push(number(&loss)),
                Observation::Exported(values) => exported.push(values.iter().map(number).collect()),
                Observation::Weights(name, values) => {
                    drop(weights.insert(name, values.iter().map(number).collect()))
                }
            }
        }
        // A progress bar redraws itself as often as time allows.
        let lines = output.lines().filter(|line| !line.contains('\r'));
        // Logged messages follow all the printed lines. If the run ended early, they would not be
        // at the same positions as in a whole run, so they are left out.
        let lines = lines
            .chain(logged.iter().map(String::as_str).filter(|_| is_whole))
            .map(Line::new)
            .collect();
        Results { losses, weights, exported, lines, is_whole }
    }
}

impl Line {
    fn new(text: &str) -> Self {
        let plain = IGNORED.replace_all(text, " ");
        let tokens: Vec<_> = TOKEN.captures_iter(&plain).collect();
        let is_among = |words: &[&str], index: usize| {
            tokens.get(index).is_some_and(|it| words.contains(&&*it[0].to_lowercase()))
        };
        let mut line = Line { text: text.into(), words: Vec::new(), numbers: Vec::new() };
        for (index, token) in tokens.iter().enumerate() {
            match token[0].parse::<f64>() {
                Ok(_)
                    if is_among(&UNITS, index + 1) || is_among(&LABELS, index.wrapping_sub(1)) => {}
                Ok(number) => {
                    let decimals = token.get(2).map_or(0, |it| it.len() as i32);
                    let exponent =
                        token.get(4).and_then(|it| it.as_str().parse().ok()).unwrap_or(0_i32);
                    line.numbers.push((number, 10_f64.powi(exponent.saturating_sub(decimals))));
                }
                Err(_) => line.words.push(token[0].into()),
            }
        }
        line
    }

    fn has_form_of(&self, other: &Line) -> bool {
        self.words == other.words && self.numbers.len() == other.numbers.len()
    }
}

/// The largest difference between two lists, as a fraction of the largest number in them.
fn distance(one: &[f64], other: &[f64]) -> f64 {
    let scale = one
        .iter()
        .chain(other)
        .filter(|it| it.is_finite())
        .fold(0.0, |most, it| it.abs().max(most));
    let difference = |(a, b): (&f64, &f64)| match (a - b).abs() / scale {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        part if part.is_nan() => f64::INFINITY,
        part => part,
    };
    one.iter().zip(other).map(difference).fold(0.0, f64::max)
}

/// The two runs of the unedited program.
pub struct Unedited {
    first: Results,
    second: Results,
}

impl Unedited {
    pub fn new(first: Results, second: Results) -> Self {
        Unedited { first, second }
    }

    /// If the results are the same, says what was compared. Otherwise the error says what differs.
    pub fn compare(&self, edited: &Results) -> Result<String> {
        let loss_noise = distance(&self.first.losses, &self.second.losses);
        if loss_noise > MOST_NOISE {
            return Err("Two seeded runs without the edit already give other losses, so nothing can be compared. Fewer --steps may help.".into());
        }
        let losses = self.compare_losses(edited, loss_noise)?;
        // Weights that were never trained are the same whatever the edit does.
        let weights = self.compare_weights(edited)? * usize::from(losses > 0);
        let exported = self.compare_exported(edited, loss_noise)?;
        let numbers = self.compare_output(edited, loss_noise)?;
        let parts = [
            (losses, "loss value"),
            (weights, "weight tensor"),
            (exported, "saved tensor"),
            (numbers, "printed number"),
        ];
        let parts = parts.iter().filter(|(count, _)| *count > 0);
        let parts: Vec<String> =
            parts.map(|(count, noun)| words::count(*count as u64, noun)).collect();
        if parts.is_empty() {
            return Err("It runs, but gave no real loss, saved tensor or printed result to compare. On a virtual GPU, most values are made up.".into());
        }
        let within = if loss_noise > 0.0 { ", within what two runs differ by anyway" } else { "" };
        Ok(format!("The same as before{within}: {}.", words::list(parts)))
    }

    /// This and the following methods return how many values they compared, or else what differs.
    fn compare_losses(&self, edited: &Results, noise: f64) -> Result<usize> {
        let (old, new) = (&self.first.losses, &edited.losses);
        if new.len() < old.len() || (self.first.is_whole && new.len() > old.len()) {
            return Err(format!(
                "It makes {} backward calls in place of {}.",
                new.len(),
                old.len()
            ));
        }
        let typical = old.iter().map(|it| it.abs()).filter(|it| it.is_finite()).fold(0.0, f64::max);
        let is_off = |(a, b): (&f64, &f64)| {
            distance(&[*a], &[*b]) > ROUNDING
                && distance(&[*a, typical], &[*b, typical]) > NOISE_FACTOR * noise
        };
        match old.iter().zip(new).position(is_off) {
            Some(at) => Err(format!(
                "The loss of backward call {} changes from {} to {}.",
                at + 1,
                old[at],
                new[at]
            )),
            None => Ok(old.iter().filter(|it| it.is_finite()).count()),
        }
    }

    fn compare_weights(&self, edited: &Results) -> Result<usize> {
        let from_first = |other: &Results, name: &String| match other.weights.get(name) {
            Some(values) => distance(&self.first.weights[name], values),
            None => f64::INFINITY,
        };
        if !self.first.is_whole {
            return Ok(0);
        }
        let noises = self.first.weights.keys().map(|name| (name, from_first(&self.second, name)));
        let steady: Vec<_> = noises.filter(|(_, noise)| *noise <= MOST_NOISE).collect();
        // One tensor may agree in both runs by chance, so the noisiest tensor sets the allowance
        // for all.
        let allowance = ROUNDING + NOISE_FACTOR * steady.iter().map(|it| it.1).fold(0.0, f64::max);
        match steady.iter().find(|(name, _)| from_first(edited, name) > allowance) {
            Some((name, _)) => Err(format!("The weights of {name} end up different.")),
            None => Ok(steady.len()),
        }
    }

    fn compare_exported(&self, edited: &Results, noise: f64) -> Result<usize> {
        let mut compared = 0;
        for (index, (old, again)) in
            self.first.exported.iter().zip(&self.second.exported).enumerate()
        {
            let noise = noise.max(distance(old, again));
            if noise <= MOST_NOISE {
                let new = edited.exported.get(index).filter(|it| it.len() == old.len());
                if new.is_none_or(|new| distance(old, new) > ROUNDING + NOISE_FACTOR * noise) {
                    return Err("A tensor that it saves, or gives to NumPy, is different.".into());
                }
                compared += 1;
            }
        }
        Ok(compared)
    }

    fn compare_output(&self, edited: &Results, noise: f64) -> Result<usize> {
        let (old, again, new) = (&self.first.lines, &self.second.lines, &edited.lines);
        let is_steady = old.len() == again.len();
        if is_steady && (new.len() < old.len() || (self.first.is_whole && new.len() > old.len())) {
            return Err(format!("It prints {} lines in place of {}.", new.len(), old.len()));
        }
        let mut compared = 0;
        for ((old, again), new) in
            old.iter().zip(again).zip(new).filter(|((a, b), _)| a.has_form_of(b))
        {
            let mut is_same = old.has_form_of(new);
            for ((&(a, digit), &(b, _)), &(c, _)) in
                old.numbers.iter().zip(&again.numbers).zip(&new.numbers)
            {
                // A number that differs even between the unedited runs shows nothing about the
                // edit.
                if distance(&[a], &[b]) <= MOST_NOISE {
                    let noise = noise.max(distance(&[a], &[b]));
                    // With noise, a number may round the other way, and be off by one in its last
                    // digit.
                    let last_digit = if noise > 0.0 { 1.5 * digit } else { 0.0 };
                    is_same &= distance(&[a], &[c]) <= ROUNDING + NOISE_FACTOR * noise
                        || (a - c).abs() <= last_digit;
                    // A whole number must match too, but it is usually a step's number, and so no
                    // evidence.
                    compared += usize::from(digit < 1.0);
                }
            }
            if !is_same {
                return Err(format!("It prints `{}` in place of `{}`.", new.text, old.text));
            }
        }
        Ok(compared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn results(losses: &[f64], weight: f64, output: &str) -> Results {
        let losses: String =
            losses.iter().map(|loss| format!("{{\"Loss\":\"{loss}\"}}\n")).collect();
        Results::new(&format!("{losses}{{\"Weights\":[\"w\",[\"{weight}\"]]}}"), output, true)
    }

    fn steady(losses: &[f64], output: &str) -> Unedited {
        Unedited::new(results(losses, 1.0, output), results(losses, 1.0, output))
    }

    #[test]
    fn each_kind_of_result_can_fail_an_edit() {
        let unedited = steady(&[2.0, 1.0], "accuracy 0.75");
        let reason = |losses, weight, output| unedited.compare(&results(losses, weight, output));
        assert_eq!(
            reason(&[2.0, 1.0], 1.0, "accuracy 0.75").unwrap(),
            "The same as before: 2 loss values, 1 weight tensor and 1 printed number."
        );
        assert!(reason(&[2.0, 1.001], 1.0, "accuracy 0.75").unwrap_err().contains("call 2"));
        assert!(reason(&[2.0, f64::NAN], 1.0, "accuracy 0.75").unwrap_err().contains("call 2"));
        assert!(reason(&[2.0], 1.0, "accuracy 0.75").unwrap_err().contains("1 backward calls"));
        assert!(reason(&[2.0, 1.0], 1.001, "accuracy 0.75").unwrap_err().contains("weights of w"));
        assert!(reason(&[2.0, 1.0], 1.0, "accuracy 0.76").unwrap_err().contains("0.76"));
        assert!(reason(&[2.0, 1.0], 1.0, "").unwrap_err().contains("0 lines"));
    }

    #[test]
    fn nothing_compared_is_no_pass() {
        assert!(steady(&[], "done in 3 s").compare(&results(&[], 1.0, "done in 3 s")).is_err());
        assert!(steady(&[f64::NAN], "").compare(&results(&[f64::NAN], 1.0, "")).is_err());
    }

    #[test]
    fn a_result_before_a_time_counts_and_a_mere_count_does_not() {
        assert!(
            steady(&[1.0], "val 1.26 time 1")
                .compare(&results(&[1.0], 1.0, "val 3.03 time 1"))
                .is_err()
        );
        assert!(steady(&[], "8 batches").compare(&results(&[], 1.0, "8 batches")).is_err());
    }

    #[test]
    fn a_saved_tensor_is_a_result() {
        let saving = |value| Results::new(&format!("{{\"Exported\":[\"{value}\"]}}"), "", true);
        let unedited = Unedited::new(saving(1.0), saving(1.0));
        assert!(unedited.compare(&saving(1.0)).is_ok() && unedited.compare(&saving(2.0)).is_err());
    }

    #[test]
    fn times_and_memory_may_change() {
        let unedited = steady(
            &[1.0],
            "12:00:01 loss 0.5, time 3.1, 900 MiB, 4.2it/s tensor(1., grad_fn=<AddBackward0>)",
        );
        assert!(
            unedited
                .compare(&results(
                    &[1.0],
                    1.0,
                    "12:00:09 loss 0.5, time 2.0, 100 MiB, 5.0it/s tensor(1.)"
                ))
                .is_ok()
        );
    }

    #[test]
    fn noise_is_allowed_for_until_it_would_hide_a_change() {
        let noisy = |second| Unedited::new(results(&[1.0], 1.0, ""), results(&[second], 1.0, ""));
        assert!(noisy(1.0001).compare(&results(&[1.0003], 1.0, "")).is_ok());
        assert!(noisy(1.0001).compare(&results(&[1.01], 1.0, "")).is_err());
        assert!(noisy(1.1).compare(&results(&[1.0], 1.0, "")).is_err());
    }
}
