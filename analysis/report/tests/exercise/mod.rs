//! Asks a file everything that the command and the page can. The fuzz targets use it too.

use std::rc::Rc;

use whyoom_model::{
    follow::Follower,
    outline::Outline,
    run::Run,
    timeline::{self, Grouping},
};
use whyoom_projection::Baseline;
use whyoom_remedies::{Advisor, Question};
use whyoom_report::{
    Format, Report,
    diff::{Diff, Gate, Side},
    inspect,
    live::{Changes, Status, warning},
    share::{self, Shareable},
    views, whatif,
};
use whyoom_trace::{Redaction, Result};

/// Follows the file as it grows, shrinks and grows again.
fn follow(file: &[u8]) -> Result<()> {
    let (mut follower, mut outline, mut changes) =
        (Follower::default(), Outline::default(), Changes::default());
    for length in [file.len() / 2, file.len(), file.len() - file.len() / 4, file.len()] {
        while !follower.take(file[..length].get(follower.wanted_from()..).unwrap_or_default())? {}
        let Some(run) = follower.run(true, &mut |_| {})? else { continue };
        let status = Status::new(&run, Some(1 << 30))?;
        let lines =
            changes.since_last(&status).into_iter().chain(warning(&run.digest, Some(1 << 30)));
        assert!(!lines.collect::<String>().contains('\x1b'));
        status
            .device
            .map(|device| outline.update(&run.stages, device, Grouping::Module(0)))
            .transpose()?;
    }
    Ok(())
}

pub fn everything(file: &[u8]) -> Result<()> {
    let _ = follow(file);
    let run = Rc::new(Run::new(whyoom_trace::open(file.to_vec())?, &mut |_| {})?);
    let digest = &run.digest;
    for format in [Format::Text, Format::Markdown, Format::Json] {
        let text = whyoom_report::render(&[("run", digest)], Some(1 << 30), format, None, |_| {
            whyoom_report::find_plan(&run, Some(1 << 30))
        });
        assert!(!text.contains('\x1b'));
    }
    views::to_do::find(&run, &Report::new(digest, None), Some("run.whyoom"));
    for device in digest.devices.iter().take(2) {
        let last_module = Grouping::Module(run.stages.modules.tree.nodes.len() - 1);
        for grouping in [Grouping::Role, Grouping::Module(0), last_module, Grouping::Site] {
            timeline::draw(&run.stages, device.device, 0..digest.end, grouping, 50)?;
        }
        inspect::at(&run.stages, device, digest.end / 2, None)?;
        inspect::allocations(
            &run.stages,
            device.device,
            digest.end.saturating_sub(500)..digest.end,
        )?;
        views::modules::at(&run.stages, device, digest.end / 2)?;
        views::autograd::largest(digest, device);
        views::autograd::by_node(digest, device);
    }
    let side = |step| Side { run: &run, step };
    let gate = Gate::new(digest, digest, 5.0).ok();
    Diff { gate, ..Diff::new(&side(Some(1)), &side(None))? }.render(Format::Text);
    if let Ok(advisor) = Baseline::new(&[(run.clone(), Some(4))], None).map(Advisor::new) {
        let mut question =
            Question { batch_size: Some(9), capacity: Some(1 << 28), ..Question::default() };
        advisor.map(&question);
        let offers = advisor.advise(&question).unwrap_or_default().offers;
        question.choices = offers.into_iter().map(|offer| offer.change.choice).collect();
        if let (Ok(projection), Ok(advice)) =
            (advisor.project(&question), advisor.advise(&question))
        {
            whatif::render(
                &projection,
                &advice,
                advisor.contexts(&question).as_ref(),
                None,
                Format::Text,
            );
        }
    }
    let redaction = Redaction { drop_source: false, replace_names: file.len().is_multiple_of(2) };
    share::trace(&Shareable::new(run.trace(), redaction)?, Some(5000)).map(drop)
}
