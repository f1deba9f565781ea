//! Follows the end of a finished trace as if it were being written: `follow FILE BYTES UPDATES`.
//!
//! It prints each update's new events, replayed events and seconds. The first update has all of the
//! file but `UPDATES` pieces of `BYTES`. The last line says whether reading it afresh gives the same,
//! and how many seconds that takes.

use std::{error::Error, time::Instant};

use whyoom_model::{follow::Follower, run::Run};
use whyoom_trace::Trace;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, piece, updates] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: follow FILE BYTES UPDATES".into());
    };
    let (file, piece, updates) = (std::fs::read(path)?, piece.parse::<usize>()?, updates.parse()?);
    let (mut follower, mut end) = (Follower::default(), 0);
    for left in (0..=updates).rev() {
        let (written, start) = (file.len().saturating_sub(left * piece), Instant::now());
        follower.take(&file[follower.wanted_from()..written])?;
        let before = end;
        end = follower.run(true, &mut |_| {})?.map_or(0, |run| run.digest.end);
        println!("{} {} {}", end - before, follower.replayed(), start.elapsed().as_secs_f64());
    }
    let start = Instant::now();
    let (afresh, seconds) =
        (Run::new(Trace::parse(file)?, &mut |_| {})?, start.elapsed().as_secs_f64());
    let is_same = follower.run(false, &mut |_| {})?.is_some_and(|run| run.digest == afresh.digest);
    println!("{is_same} {seconds}");
    Ok(())
}
