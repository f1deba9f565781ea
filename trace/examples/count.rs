//! Decodes every event of a file and does nothing else. No analysis can take less time than this.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: count FILE")?;
    let trace = whyoom_trace::open(std::fs::read(path)?)?;
    let mut events = 0u64;
    for (index, span) in trace.spans().enumerate() {
        trace.span(index)?.events(span.end, |_, event| {
            std::hint::black_box(event);
            events += 1;
            Ok(())
        })?;
    }
    println!("{events}");
    Ok(())
}
