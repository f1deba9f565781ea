//! Following a trace gives what reading it afresh gives, and replays only what is new.

use proptest::{prelude::*, test_runner::RngSeed};
use whyoom_model::{
    builder::{Program, Tensor},
    follow::Follower,
    outline::Outline,
    run::Run,
    timeline::{self, Grouping},
};
use whyoom_trace::{Device, Edit, Ending, Tape, Trace, Writer};

const MIB: u64 = 1 << 20;

/// A recording in progress, with someone who follows it.
struct Followed {
    program: Program,
    tape: Tape,
    file: Vec<u8>,
    follower: Follower,
}

impl Followed {
    fn new(most_bytes: u64) -> Self {
        let (program, tape) = (Program::training(MIB), Tape::new(Writer::deflate(1), most_bytes));
        Followed { program, tape, file: Vec::new(), follower: Follower::default() }
    }

    fn apply(&mut self, edit: Edit) {
        self.file.truncate(edit.truncate.map_or(usize::MAX, |length| length as usize));
        self.file.extend(edit.append);
    }

    fn flush(&mut self, ends_span: bool) {
        let edit = self.tape.write(self.program.take_batch(ends_span)).unwrap();
        self.apply(edit);
    }

    /// Shows the follower all but the last `unwritten` bytes, and compares its result.
    fn look(&mut self, unwritten: usize) {
        let file = &self.file[..self.file.len().saturating_sub(unwritten)];
        let follower = &mut self.follower;
        while !follower.take(file.get(follower.wanted_from()..).unwrap_or_default()).unwrap() {}
        let Some(followed) = follower.run(false, &mut |_| {}).unwrap() else { return };
        let afresh = Run::new(Trace::parse(file.to_vec()).unwrap(), &mut |_| {}).unwrap();
        assert_eq!(followed.digest, afresh.digest);
        let [followed, afresh] = [&*followed, &afresh].map(|run| {
            let lifetimes = &run.stages.lifetimes;
            let reads = lifetimes.reads.sites.iter().map(|it| (it.read, it.unread, it.late_steps));
            let calls = lifetimes.flow.calls.iter().map(|it| (it.inputs.clone(), it.made.clone()));
            (reads.collect::<Vec<_>>(), calls.collect::<Vec<_>>())
        });
        assert_eq!(followed, afresh);
    }
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Forward(u64),
    Backward,
    Validate,
    Keep,
    ReadKept,
    DropKept,
    Compute,
    BuildModel,
    RunOut,
    Search,
    ListReads,
    WatchReads(bool),
    Flush { ends_span: bool },
    Look { unwritten: usize },
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let one = prop_oneof![
        12 => (1..9u64).prop_map(Move::Forward),
        12 => Just(Move::Backward),
        6 => Just(Move::Keep),
        10 => proptest::sample::select(vec![
            Move::Validate, Move::ReadKept, Move::DropKept, Move::Compute, Move::Search, Move::ListReads,
        ]),
        1 => proptest::sample::select(vec![Move::BuildModel, Move::RunOut]),
        2 => any::<bool>().prop_map(Move::WatchReads),
        8 => any::<bool>().prop_map(|ends_span| Move::Flush { ends_span }),
        6 => prop_oneof![Just(0), 0..300usize].prop_map(|unwritten| Move::Look { unwritten }),
    ];
    proptest::collection::vec(one, 50..250)
}

fn play(followed: &mut Followed, moves: Vec<Move>) {
    let (mut saved, mut kept): (Vec<Tensor>, Vec<Tensor>) = Default::default();
    for one in moves {
        let program = &mut followed.program;
        match one {
            Move::Forward(size) => saved.push(program.call(11, true).alloc("aten::mm", size * MIB)),
            Move::Backward => {
                program.backward(12, &std::mem::take(&mut saved), false);
                program.optimize(13);
            }
            Move::Validate => (0..3).for_each(|_| {
                let result = program.call(20, false).alloc("aten::mm", MIB);
                program.free(&[result]);
            }),
            Move::Keep => {
                kept.push(program.line(14).alloc("aten::clone", 2 * MIB));
                program.hold("history", 14, kept[kept.len() - 1], false);
            }
            Move::ReadKept => program.read(&kept),
            Move::DropKept => program.free(&std::mem::take(&mut kept)),
            Move::Compute => {
                let inputs: Vec<_> = kept.iter().map(|&tensor| (tensor, vec![8])).collect();
                let (result, _) = program.line(15).compute("aten::cat", &inputs, &[8], None);
                program.free(&[result]);
            }
            Move::BuildModel => _ = program.build_model(1, MIB),
            Move::RunOut => program.run_out(100 * MIB),
            Move::Search => program.search(),
            Move::ListReads => program.list_reads(),
            Move::WatchReads(watches) => program.watch_reads(watches),
            Move::Flush { ends_span } => followed.flush(ends_span),
            Move::Look { unwritten } => followed.look(unwritten),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The smaller file is soon full, so that spans are dropped after they have been read.
    #[test]
    fn each_look_equals_a_fresh_reading(moves in moves(), is_small: bool) {
        let mut followed = Followed::new(if is_small { 8 << 10 } else { 1 << 30 });
        play(&mut followed, moves);
        followed.program.list_reads();
        followed.flush(false);
        followed.look(0);
        let ending = followed.tape.end(Ending::Finished.into()).unwrap();
        followed.apply(ending);
        followed.look(0);
    }
}

#[test]
fn an_update_replays_only_the_newest_steps() {
    let mut followed = Followed::new(1 << 30);
    for round in 0..40u32 {
        let start = followed.program.position();
        (0..20).for_each(|_| followed.program.train(3 * MIB));
        // As the recorder does, it lists the reads of its one long window ever more rarely.
        if round.is_power_of_two() {
            followed.program.list_reads();
        }
        followed.flush(round % 8 == 0);
        followed.look(0);
        let new = followed.program.position() - start;
        assert!(round < 2 || followed.follower.replayed() == new, "in round {round}");
    }
}

#[test]
fn a_new_run_in_the_same_file_replaces_the_old() {
    let mut followed = Followed::new(1 << 30);
    (0..50).for_each(|_| followed.program.train(3 * MIB));
    followed.flush(false);
    followed.look(0);
    let mut followed = Followed { follower: followed.follower, ..Followed::new(1 << 30) };
    followed.program.build_other_model("teacher", 2, MIB);
    (0..90).for_each(|_| followed.program.train(5 * MIB));
    followed.flush(false);
    followed.look(0);
    assert_eq!(followed.follower.replacements, 1);
}

#[test]
fn a_trace_without_an_ending_is_running_only_while_it_is_written() {
    let mut followed = Followed::new(1 << 30);
    followed.program.train(MIB);
    followed.flush(false);
    followed.look(0);
    let failed = [true, false].map(|is_written| {
        followed.follower.run(is_written, &mut |_| {}).unwrap().unwrap().digest.has_failed()
    });
    assert_eq!(failed, [false, true]);
}

#[test]
fn an_outline_keeps_up_and_recolours_a_leak_once_that_is_found() {
    let (mut followed, mut outline) = (Followed::new(1 << 30), Outline::default());
    for round in 0..10 {
        for _ in 0..1 << round {
            followed.program.train(3 * MIB);
            let kept = followed.program.line(14).alloc("aten::clone", 2 * MIB);
            followed.program.hold("history", 14, kept, false);
        }
        followed.program.search();
        followed.flush(false);
        followed.look(0);
        let stages = &followed.follower.run(false, &mut |_| {}).unwrap().unwrap().stages;
        let updated = outline.update(stages, Device::Cuda(0), Grouping::Role).unwrap();
        for column in updated.columns.iter().step_by(97) {
            let alone = timeline::draw(
                stages,
                Device::Cuda(0),
                column.start..column.end,
                Grouping::Role,
                1,
            );
            assert_eq!(alone.unwrap().columns[0].bytes, column.bytes, "in round {round}");
        }
        assert!(updated.columns.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert_eq!(updated.columns.last().unwrap().end, stages.catalog.trace.end());
    }
}
