//! What to call each of several traces, so that no two have the same name.

use whyoom_model::digest::Digest;

use crate::words::{self, code};

/// With this bound, a job of any size fits in a forum post.
const MOST_RANGES: usize = 8;

pub struct Names<'a> {
    /// Each run with its file's name.
    runs: &'a [(&'a str, &'a Digest)],
    /// For a rank, the number of its job, from 0. For another run, how many earlier ones have its name.
    numbers: Vec<usize>,
    has_several_jobs: bool,
}

impl<'a> Names<'a> {
    /// Ranks are of one job if they have the same launch. A shared trace no longer tells its
    /// launch, so a rank that is there already starts another job too.
    pub fn new(runs: &'a [(&'a str, &'a Digest)]) -> Self {
        let launch =
            |digest: &'a Digest| digest.membership.as_ref().map(|it| (&it.job, it.world_size));
        let (mut jobs, mut numbers) = (Vec::<(_, Vec<u32>)>::new(), Vec::new());
        for (index, &(file, digest)) in runs.iter().enumerate() {
            let Some(rank) = digest.rank else {
                let is_namesake = |it: &&(&str, &Digest)| it.0 == file && it.1.rank.is_none();
                numbers.push(runs[..index].iter().filter(is_namesake).count());
                continue;
            };
            let own = jobs
                .iter()
                .position(|(its, ranks)| *its == launch(digest) && !ranks.contains(&rank));
            let number = own.unwrap_or(jobs.len());
            jobs.extend(own.is_none().then(|| (launch(digest), Vec::new())));
            jobs[number].1.push(rank);
            numbers.push(number);
        }
        Names { runs, numbers, has_several_jobs: jobs.len() > 1 }
    }

    /// A key that sorts ranks by job and rank, and other runs after them.
    pub fn place(&self, index: usize) -> impl Ord + use<> {
        let rank = self.runs[index].1.rank;
        (rank.is_none(), rank.map(|rank| (self.numbers[index], rank)), index)
    }

    /// Such as "ranks 0–6, 8–1023", or "rank 2 of job 1". `group` is sorted by [`Names::place`].
    pub fn of(&self, group: &[usize]) -> String {
        let (ranked, others): (Vec<usize>, Vec<usize>) =
            group.iter().partition(|&&index| self.runs[index].1.rank.is_some());
        let mut parts = Vec::new();
        for job in ranked.chunk_by(|&a, &b| self.numbers[a] == self.numbers[b]) {
            let ranks: Vec<u32> = job.iter().filter_map(|&index| self.runs[index].1.rank).collect();
            let first = parts.len();
            parts.extend(ranks.chunk_by(|&a, &b| a.checked_add(1) == Some(b)).map(|range| {
                match range {
                    [first, .., last] => format!("{first}–{last}"),
                    _ => range[0].to_string(),
                }
            }));
            parts[first].insert_str(0, if ranks.len() > 1 { "ranks " } else { "rank " });
            if let Some(last) = parts.last_mut().filter(|_| self.has_several_jobs) {
                *last += &format!(" of job {}", self.numbers[job[0]] + 1);
            }
        }
        parts.extend(others.into_iter().map(|index| match self.numbers[index] {
            0 => code(self.runs[index].0),
            earlier => format!("{} ({})", code(self.runs[index].0), earlier + 1),
        }));
        if parts.len() > MOST_RANGES {
            parts.truncate(MOST_RANGES);
            parts.push(format!("… ({} in all)", words::number(group.len() as u64)));
        }
        parts.join(", ")
    }
}
