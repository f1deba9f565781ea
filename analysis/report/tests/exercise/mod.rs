//! Asks a file everything that the command and the page can. The fuzz targets use it too.

use std::rc::Rc;

use whyoom_model::{
    run::Run,
    timeline::{self, Grouping},
};
use whyoom_projection::Baseline;
use whyoom_remedies::{Advisor, Question};
use whyoom_report::{
    Format,
    diff::{Diff, Side},
    inspect,
    share::{self, Shareable},
    whatif,
};
use whyoom_trace::{Redaction, Result};

pub fn everything(file: &[u8]) -> Result<()> {
    let run = Rc::new(Run::new(whyoom_trace::open(file.to_vec())?, &mut |_| {})?);
    let digest = &run.digest;
    for format in [Format::Text, Format::Markdown, Format::Json] {
        let text = whyoom_report::render(&[("run", digest)], Some(1 << 30), format, None, |_| {
            whyoom_report::find_plan(&run, Some(1 << 30))
        });
        assert!(!text.contains('\x1b'));
    }
    for device in digest.devices.iter().take(2).map(|one| one.device) {
        for grouping in [Grouping::Role, Grouping::Module, Grouping::Site] {
            timeline::draw(&run.stages, device, 0..digest.end, grouping, 50)?;
        }
        inspect::at(&run.stages, device, digest.end / 2)?;
        inspect::allocations(&run.stages, device, digest.end / 2..digest.end)?;
    }
    let side = |step| Side { run: &run, step };
    Diff::new(&side(Some(1)), &side(None))?.render(Format::Text);
    if let Ok(advisor) = Baseline::new(&[(run.clone(), Some(4))], None).map(Advisor::new) {
        let mut question =
            Question { batch_size: Some(9), capacity: Some(1 << 28), ..Question::default() };
        let offers = advisor.advise(&question).unwrap_or_default().offers;
        question.choices = offers.into_iter().map(|offer| offer.change.choice).collect();
        if let (Ok(projection), Ok(advice)) =
            (advisor.project(&question), advisor.advise(&question))
        {
            whatif::render(&projection, &advice, None, Format::Text);
        }
    }
    let redaction = Redaction { drop_source: false, replace_names: file.len().is_multiple_of(2) };
    share::trace(&Shareable::new(run.trace(), redaction)?, Some(5000)).map(drop)
}
