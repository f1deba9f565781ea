//! The report of several ranks.

use whyoom_model::{builder::Program, digest::Digest};
use whyoom_report::{
    Format, render,
    share::{Post, Shareable},
    side_by_side,
};
use whyoom_trace::{Fact, Membership, Redaction};

const MIB: u64 = 1 << 20;

fn rank(rank: u32, world_size: u32, activations: u64) -> Program {
    let mut program = Program::training(MIB).steps(6, |program, _| program.train(activations));
    program.fact(Fact::Membership(Membership {
        rank,
        world_size: Some(world_size),
        ..Membership::default()
    }));
    program
}

fn report(ranks: impl Iterator<Item = Program>, format: Format) -> String {
    let digests: Vec<Digest> = ranks.map(|program| program.finish().digest).collect();
    render(
        &Vec::from_iter(digests.iter().map(|digest| ("job", digest))),
        None,
        format,
        None,
        |_| None,
    )
}

#[test]
fn ranks_that_behave_alike_share_a_row_and_the_odd_one_is_named() {
    let ranks = || {
        (0..12).rev().map(|number| rank(number, 12, if number == 7 { 90 * MIB } else { 30 * MIB }))
    };
    let text = report(ranks(), Format::Markdown);
    let opening: Vec<&str> = text.lines().filter(|line| !line.is_empty()).take(5).collect();
    assert_eq!(opening[0], "### Rank 7 differs from the others");
    assert!(opening[3].starts_with("| ranks 0–6, 8–11 |") && opening[4].starts_with("| rank 7 |"));
    let json: serde_json::Value = serde_json::from_str(&report(ranks(), Format::Json)).unwrap();
    assert_eq!(
        [&json["ranks"][2]["rank"], &json["ranks"][10]["rank"], &json["differing_rank"]],
        [2, 10, 7]
    );
}

#[test]
fn a_rank_that_needs_far_less_is_odd_too() {
    let ranks = (0..4).map(|number| rank(number, 4, if number == 3 { MIB } else { 30 * MIB }));
    assert!(report(ranks, Format::Text).starts_with("Rank 3 differs"));
}

#[test]
fn missing_ranks_and_mixed_launches_are_pointed_out() {
    let text = |sizes: [u32; 2]| {
        report((0..2).map(|at| rank(at, sizes[at as usize], MIB)), Format::Markdown)
    };
    assert!(text([8, 8]).contains("The job had 8 ranks, of which 2 are here."));
    assert!(text([2, 8]).contains("not all from the same launch"));
}

#[test]
fn a_thousand_ranks_of_many_kinds_fit_in_a_post() {
    let mut post = Post::default();
    for number in 0..1024 {
        let run = rank(number, 1024, MIB << (number % 20)).finish();
        post.add(Shareable::new(run.trace(), Redaction::default()).unwrap());
    }
    let text = String::from_utf8(post.markdown(None, None).unwrap().bytes).unwrap();
    assert!(text.len() <= 30_000 && text.contains("the report of rank 19."));
    assert!(whyoom_trace::open(text.into_bytes()).is_ok());
}

#[test]
fn ranks_of_two_jobs_and_files_of_one_name_are_told_apart() {
    let ranks = [0, 1, 0, 1]
        .into_iter()
        .zip([30, 30, 30, 90])
        .map(|(number, mib)| rank(number, 2, mib * MIB));
    let others = [MIB; 2].map(Program::training);
    let digests: Vec<Digest> = ranks.chain(others).map(|program| program.finish().digest).collect();
    let job = side_by_side(&Vec::from_iter(digests.iter().map(|digest| ("run", digest))));
    let expected = [
        "rank 0 of job 1",
        "rank 1 of job 1",
        "rank 0 of job 2",
        "rank 1 of job 2",
        "`run`",
        "`run` (2)",
    ];
    assert_eq!((job.names, job.worst), (expected.map(String::from).into(), 3));
    assert!(job.table.to_text().contains("ranks 0–1 of job 1, rank 0 of job 2"));
}
