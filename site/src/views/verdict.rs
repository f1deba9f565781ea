//! The first screen: the answer, the one thing to do, and the run at a glance.

use leptos::prelude::*;
use whyoom_report::{
    Finding, Verdict,
    views::{to_do::ToDo, verdict},
};

use crate::{
    app::{App, Shown},
    widgets::{self, button, labelled, note, prose},
};

pub fn view(app: App, shown: &Shown) -> AnyView {
    let (report, digest) = (&shown.run.report, &shown.run.digest);
    let class = match report.verdict {
        Verdict::Problem => "problem",
        Verdict::Healthy => "healthy",
        Verdict::Unknown => "unknown",
    };
    let paragraph = |text: &str| (!text.is_empty()).then(|| view! { <p>{prose(text)}</p> });
    let why = |problem: &Finding| {
        view! { {paragraph(&problem.summary_with_outlook())}{labelled(problem.whereabouts())} }
    };
    let shown_run = shown.at.run;
    view! {
        <section class=format!("card verdict {class}") id="verdict">
            <div>
                {move || among_others(app, shown_run)}
                <div class="tag">{verdict::tag(digest, report)}</div>
                <h2>{report.headline.clone()}</h2>
                {report.main_problem().map(why)}
                {shown.run.to_do.as_ref().map(to_do)}
                {paragraph(&report.happened)}
                {paragraph(&report.explanation)}
                {caveats(&report.caveats)}
            </div>
            <aside aria-label="At a glance">{labelled(verdict::glance(digest, shown.device(), shown.capacity()))}</aside>
        </section>
    }
    .into_any()
}

fn to_do(ToDo { words, patch, command, more }: &ToDo) -> AnyView {
    let before_command = command.as_ref().map_or("", |it| &it.words);
    let (first, second) =
        if words.is_empty() { (before_command, "") } else { (&**words, before_command) };
    view! {
        <div id="to-do">
            <p><strong>"What to do: "</strong><span>{prose(first)}</span></p>
            {patch.as_deref().map(widgets::patch)}
            {(!second.is_empty()).then(|| note(second))}
            {command.as_ref().map(|it| widgets::command("Copy the command", "primary", &it.text))}
            {more.clone().map(|line| labelled([line]))}
        </div>
    }
    .into_any()
}

/// The first is always shown. A rehearsal has several more, which would push the timeline away.
fn caveats(all: &[String]) -> AnyView {
    let Some((first, rest)) = all.split_first() else { return ().into_any() };
    let notes = rest.iter().map(|caveat| note(caveat)).collect_view();
    let folded = match rest.len() {
        0 | 1 => notes.into_any(),
        count => view! { <details><summary>{format!("{count} more notes about this recording")}</summary>{notes}</details> }.into_any(),
    };
    view! { {note(first)}{folded} }.into_any()
}

/// Which of several traces this is, and a way to the one with a problem, if this one has none.
fn among_others(app: App, shown: usize) -> Option<AnyView> {
    let (job, runs) = (app.job.read(), app.runs.read());
    let name = job.names.get(shown).filter(|_| job.names.len() > 1)?;
    let is_troubled =
        |index: usize| runs.get(index).is_some_and(|run| run.report.fails_gate(&run.digest));
    let worst = Some(job.worst).filter(|&worst| is_troubled(worst) && !is_troubled(shown));
    let way_there = worst.map(|worst| {
        let label = format!("The problem is in {}: show it", job.names[worst].replace('`', ""));
        button(label, "link", move || app.choose_run(worst))
    });
    let which = format!("Of {} traces, this is {name}. ", job.names.len());
    Some(view! { <p id="which">{prose(&which)}{way_there}</p> }.into_any())
}
