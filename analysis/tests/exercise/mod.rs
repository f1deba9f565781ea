//! Asks a file everything that the command and the page can. The fuzz targets use it too.

use std::rc::Rc;

use whyoom_analysis::{
    Analysis,
    projection::{Projector, Question},
    report::{
        self, Format,
        diff::{Diff, Side},
        whatif,
    },
    share::{self, Shareable},
    timeline::Grouping,
};
use whyoom_trace::{Redaction, Result};

pub fn everything(file: &[u8]) -> Result<()> {
    let analysis = Rc::new(Analysis::new(whyoom_trace::open(file.to_vec())?, &mut |_| {})?);
    let digest = &analysis.digest;
    for format in [Format::Text, Format::Markdown, Format::Json] {
        let text = report::render(&[("run", digest)], Some(1 << 30), format);
        assert!(!text.contains('\x1b'));
    }
    for device in digest.devices.iter().take(2).map(|one| one.device) {
        for grouping in [Grouping::Category, Grouping::Module, Grouping::Site] {
            analysis.timeline(device, 0..digest.end, grouping, 50)?;
        }
        analysis.inspect(device, digest.end / 2)?;
        analysis.allocations(device, digest.end / 2..digest.end)?;
    }
    let side = |step| Side { analysis: &analysis, step };
    Diff::new(&side(Some(1)), &side(None))?.render(Format::Text);
    if let Ok(projector) = Projector::new(&[(analysis.clone(), Some(4))], None) {
        let (batch_size, capacity) = (Some(9), Some(1 << 28));
        let question = Question { batch_size, capacity, gpu: None, levers: projector.levers() };
        let (advice, savings) = (projector.advise(&question), projector.rank(&Question::default()));
        if let Ok(projection) = projector.project(&question) {
            whatif::render(&projection, &advice, &savings, Format::Text);
        }
    }
    let redaction = Redaction { drop_source: false, replace_names: file.len().is_multiple_of(2) };
    share::capsule(&Shareable::new(analysis.trace(), redaction)?, 5000).map(drop)
}
