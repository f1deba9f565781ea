//! What is written is what is read. A damaged file gives an error, or its first part marked as
//! incomplete.

use proptest::{prelude::*, test_runner::RngSeed};
use whyoom_trace::*;

/// Each action allocates at an address, or with no size, frees it.
fn write(actions: &[(u8, Option<u32>)], mut writer: Writer) -> (Vec<u8>, Vec<Event>) {
    let (mut journal, mut events, device) = (Journal::default(), Vec::new(), Device::Cuda(0));
    journal.start_watching();
    for batch in actions.chunks(7) {
        for &(address, size) in batch {
            let Some(requested) = size.map(u64::from) else {
                journal.free(device, address.into());
                continue;
            };
            let frame = journal.frame("train.py", "step", address.into(), 0);
            let stack = journal.stack(&[frame]);
            let site = journal.site(Site { stack, device, ..Site::default() });
            let shape = journal.shape(Shape { requested, ..Shape::default() });
            let size = requested.next_multiple_of(512);
            journal.alloc(device, address.into(), NewBlock { site, shape, size, nodes: 1 });
        }
        let batch = journal.take_batch();
        writer.write(&batch).unwrap();
        events.extend(batch.events);
    }
    writer.write_facts(&[Fact::End(Ending::Finished.into())]).unwrap();
    (writer.take(), events)
}

/// The events, and whether the file claims to be whole.
fn read(file: &[u8]) -> Result<(Vec<Event>, bool)> {
    let (trace, mut events) = (open(file.to_vec())?, Vec::new());
    for (index, span) in trace.spans().enumerate() {
        trace.span(index)?.events(span.end, |_, event| {
            events.push(event);
            Ok(())
        })?;
    }
    Ok((events, trace.intact && trace.facts.iter().any(|fact| matches!(fact, Fact::End(_)))))
}

fn writers() -> Vec<Writer> {
    vec![
        Writer::deflate(6),
        #[cfg(feature = "zstd")]
        Writer::zstd().unwrap(),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn events_survive_writing_and_rewriting(actions in prop::collection::vec((0..20u8, any::<Option<u32>>()), 0..200)) {
        for writer in writers() {
            let (file, events) = write(&actions, writer);
            prop_assert_eq!(read(&file)?, (events.clone(), true));
            prop_assert_eq!(read(&open(file)?.to_bytes())?, (events, true));
        }
    }
}

#[test]
fn every_cut_and_every_flipped_bit_is_noticed() {
    let actions: Vec<_> = (0..30u8).map(|n| (n % 5, (n % 3 > 0).then_some(u32::from(n)))).collect();
    for writer in writers() {
        let (file, events) = write(&actions, writer);
        let cuts = (0..file.len()).map(|length| file[..length].to_vec());
        let flips = (0..8 * file.len()).map(|bit| {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        });
        let opened: Vec<_> = cuts.chain(flips).filter_map(|damaged| read(&damaged).ok()).collect();
        assert!(opened.iter().all(|(some, whole)| !whole && events.starts_with(some)));
        assert!(opened.iter().any(|(some, _)| *some == events));
    }
}

#[test]
fn tables_too_large_for_one_section_are_written_in_several() {
    let mut journal = Journal::default();
    let names: Vec<String> = (0..300).map(|index| format!("{index:060000}")).collect();
    journal.fact(Fact::Tables(Tables { texts: names.clone(), ..Tables::default() }));
    let trace = journal.finish(Writer::deflate(0), Ending::Finished).unwrap();
    assert!(trace.tables.texts[1..] == names);
}

#[test]
fn a_variant_from_a_later_release_reads_as_the_first() {
    assert_eq!(postcard::from_bytes(&[99]), Ok(TensorKind::Other));
    assert_eq!(serde_json::from_str::<Ending>("\"Evicted\"").unwrap(), Ending::Stopped);
}

#[test]
fn a_block_is_idle_from_its_last_read_and_an_exported_one_never() {
    let (mut journal, cpu) = (Journal::default(), Device::Cpu);
    let block = NewBlock { site: SiteId::NONE, shape: ShapeId::NONE, size: 8, nodes: 0 };
    journal.start_watching();
    for address in 0..5 {
        journal.alloc(cpu, address, block);
        if address == 2 {
            journal.read(cpu, 0);
            journal.export(cpu, 1);
        }
    }
    (0..2).for_each(|address| journal.free(cpu, address));
    let frees = [(0, 2), (1, 0)].map(|(id, idle)| Event::Free { block: BlockId(id), idle });
    assert_eq!(journal.take_batch().events[5..], frees);
}
