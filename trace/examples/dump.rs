//! Prints a trace's facts and events: `cargo run --example dump -- FILE`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("usage: dump FILE")?;
    let trace = whyoom_trace::open(std::fs::read(path)?)?;
    trace.facts.iter().for_each(|fact| println!("{fact:?}"));
    for (index, span) in trace.spans().enumerate() {
        trace.span(index)?.events(span.end, |position, event| {
            println!("{position} {event:?}");
            Ok(())
        })?;
    }
    Ok(())
}
