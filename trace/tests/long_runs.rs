//! However long a recording runs, its file opens.

use whyoom_trace::*;

struct Recorder {
    journal: Journal,
    tape: Tape,
    file: Vec<u8>,
}

impl Recorder {
    fn new(size: u64) -> Self {
        let tape = Tape::new(Writer::deflate(1), size);
        Recorder { journal: Journal::default(), tape, file: Vec::new() }
    }

    fn apply(&mut self, edit: Edit) {
        self.file.truncate(edit.truncate.map_or(usize::MAX, |length| length as usize));
        self.file.extend(edit.append);
    }

    fn write(&mut self, batch: Batch) {
        let edit = self.tape.write(batch).unwrap();
        self.apply(edit);
    }

    fn open(mut self) -> Trace {
        let batch = self.journal.take_batch();
        self.write(batch);
        let edit = self.tape.end(Ending::Finished.into()).unwrap();
        self.apply(edit);
        Trace::parse(self.file).unwrap()
    }
}

fn omissions(trace: &Trace) -> Vec<Omission> {
    let omitted = |fact: &Fact| if let Fact::Omitted(what) = fact { Some(*what) } else { None };
    trace.facts.iter().filter_map(omitted).collect()
}

#[test]
fn a_full_file_keeps_its_start_its_peak_and_its_end() {
    const SIZE: u64 = 64 << 10;
    let mut recorder = Recorder::new(SIZE);
    for position in 0..20_000 {
        recorder.write(Batch {
            checkpoint: Some(Checkpoint { position, ..Checkpoint::default() }),
            events: vec![Event::Note(Note::ModelCall)],
            facts: Vec::from_iter((position % 1000 == 999).then_some(Fact::BatchSize(position))),
            is_notable: position == 12_345,
            ..Batch::default()
        });
        assert!(recorder.file.len() as u64 <= SIZE);
    }
    let trace = Trace::parse(recorder.file).unwrap();
    let starts: Vec<Position> = trace.spans().map(|span| span.start).collect();
    assert_eq!(starts[..300], Vec::from_iter(0..300));
    assert!(starts.contains(&12_345) && !starts.contains(&12_347));
    assert!(starts.ends_with(&[19_998, 19_999]) && trace.intact);
    assert_eq!(trace.facts.len(), 20);
    (0..starts.len()).for_each(|index| drop(trace.span(index).unwrap()));
}

#[test]
fn a_flood_of_marks_keeps_the_first_and_the_last_and_crowds_nothing_out() {
    let (mut recorder, count) = (Recorder::new(1 << 30), limits::FACT_ENTRIES as u64 + 3);
    for position in 0..count {
        recorder.journal.fact(Fact::Mark(Mark { position, label: Default::default() }));
        if position % 100_000 == 0 {
            let batch = recorder.journal.take_batch();
            recorder.write(batch);
        }
    }
    recorder.journal.fact(Fact::BatchSize(32));
    let trace = recorder.open();
    let position = |fact: &Fact| if let Fact::Mark(it) = fact { Some(it.position) } else { None };
    let marks: Vec<Position> = trace.facts.iter().filter_map(position).collect();
    assert_eq!((marks[1000], marks.last()), (1000, Some(&(count - 1))));
    assert!(trace.facts.contains(&Fact::BatchSize(32)));
    assert_eq!(omissions(&trace), [Omission::Facts]);
}

#[test]
fn a_fact_that_a_reader_would_refuse_is_left_out() {
    let mut recorder = Recorder::new(1 << 30);
    recorder.journal.fact(Fact::UnseenWeights(u64::MAX));
    assert_eq!(omissions(&recorder.open()), [Omission::Facts]);
}

#[test]
fn a_full_table_of_shapes_rounds_new_ones_down() {
    let mut recorder = Recorder::new(1 << 30);
    let shape = |rows: u64| Shape {
        requested: 4 * rows,
        dims: Some([vec![rows], vec![1; 63]].concat()),
        dtype: Dtype::FLOAT32,
    };
    let ids: Vec<ShapeId> = (1..=400_000).map(|rows| recorder.journal.shape(shape(rows))).collect();
    let trace = recorder.open();
    assert_eq!(trace.tables.shape(ids[999]), &shape(1000));
    assert_eq!(trace.tables.shape(ids[399_999]).to_string(), "float32[393216]");
    assert_eq!(omissions(&trace), [Omission::Tables]);
}
