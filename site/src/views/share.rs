//! Redacted copies for a helper: a post, a link, a page, a trace or a picture.

use leptos::{html, prelude::*, task::spawn_local};
use whyoom_analyzer_wasm::queries::{Draw, Export, Exported, Form};
use whyoom_report::words;
use whyoom_trace::{Bytes, text::printable};

use super::timeline::legend;
use crate::{
    app::{App, Shown},
    browser,
    chart::picture,
    client,
    spot::{Source, Spot},
    widgets::{answered, checkbox, note, prose, text},
};

pub fn view(app: App, shown: Shown) -> AnyView {
    let (run, redaction) = (shown.at.run, app.redaction);
    let (max_size, status) = (RwSignal::new(String::new()), RwSignal::new(String::new()));
    let uncopied = RwSignal::new(None::<String>);
    let markdown = || Form::Markdown(browser::public_address());
    let post = client::watch(move || {
        let max_size = max_size.get().parse::<Bytes>().ok().map(|size| size.0);
        Some(Export { form: markdown(), redaction: redaction.get(), max_size })
    });
    let link = client::watch(move || {
        browser::public_address().map(|_| Export {
            form: Form::Link(run),
            redaction: redaction.get(),
            max_size: None,
        })
    });
    let export = move |form: Form, then: Box<dyn FnOnce(Vec<u8>)>| {
        status.set("Preparing it…".into());
        let limit = Some(max_size.get())
            .filter(|text| !text.trim().is_empty())
            .map(|text| text.parse::<Bytes>())
            .transpose();
        match limit.map(|limit| Export {
            form,
            redaction: redaction.get(),
            max_size: limit.map(|size| size.0),
        }) {
            Ok(query) => client::ask(query, None, move |reply| {
                drop(
                    reply
                        .map(|it| then(it.shared.bytes))
                        .map_err(|problem| status.try_set(problem)),
                )
            }),
            Err(problem) => status.set(problem),
        }
    };
    let save = move |form, name: &'static str| {
        let saved = move |bytes: Vec<u8>| {
            browser::save(name, &bytes);
            status.try_set(format!("Saved {name} ({}).", Bytes(bytes.len() as u64)));
        };
        export(form, Box::new(saved));
    };
    let copy = move |form, [prefix, suffix]: [String; 2]| {
        let copied = move |bytes: Vec<u8>| {
            spawn_local(async move {
                let text = prefix + &String::from_utf8_lossy(&bytes) + &suffix;
                let worked = browser::copy(&text).await;
                uncopied.try_set((!worked).then_some(text));
                status.try_set(
                    if worked {
                        "Copied."
                    } else {
                        "This browser does not let the page copy. The text below is selected: copy it yourself."
                    }
                    .into(),
                );
            });
        };
        export(form, Box::new(copied));
    };
    // The part of a link that restores the current view. A link holds one trace, so its run is
    // not named. A search and a module's key are the user's own words, which nothing has redacted.
    let view_settings = move || {
        let spot = Spot {
            source: Source::Page,
            run: None,
            tab: app.last_tab.get_value(),
            search: String::new(),
            module: None,
            ..app.spot.get()
        };
        Some(spot.to_fragment())
            .filter(|text| !text.is_empty())
            .map_or(String::new(), |text| format!("&{text}"))
    };
    let preview = |post: std::sync::Arc<Exported>| {
        let texts: Vec<String> = post.texts.iter().map(|text| printable(text)).collect();
        view! {
            <textarea id="post" readonly rows="14" aria-label="The forum post"
                prop:value=String::from_utf8_lossy(&post.shared.bytes).into_owned()></textarea>
            <h3>"Every name and line inside the trace"</h3>
            <textarea id="texts" readonly rows="8" aria-label="All the text in the trace" prop:value=texts.join("\n")></textarea>
        }
        .into_any()
    };
    let abilities = |what: &str, answer: client::Answer<Export>| {
        Some(note(&format!("{what}. {}", answer?.ok()?.shared.abilities)))
    };
    view! {
        <div class="row">
            {checkbox(text("Leave out source lines"), Signal::derive(move || redaction.get().drop_source),
                move |on| redaction.update(|one| one.drop_source = on))}
            {checkbox(text("Replace my names"), Signal::derive(move || redaction.get().replace_names),
                move |on| redaction.update(|one| one.replace_names = on))}
            <label>"At most"<input class="short" placeholder="any size" bind:value=max_size /></label>
        </div>
        {move || note(&words::redaction(redaction.get()))}
        {move || contents(app, run).map(|text| view! { <p id="contents">{prose(&text)}</p> })}
        <div id="abilities">{move || abilities("The post", post.get())}{move || abilities("The link", link.get())}</div>
        <div class="row">
            <button class="primary" on:click=move |_| copy(markdown(), Default::default())>"Copy forum post"</button>
            {browser::public_address().map(|address| view! {
                <button on:click=move |_| copy(Form::Link(run), [format!("{address}#"), view_settings()])>"Copy link"</button>
            })}
            <button on:click=move |_| save(markdown(), "post.md")>"Save .md"</button>
            <button on:click=move |_| save(Form::Html(browser::blank_page()), "trace.html")>"Save .html"</button>
            <button on:click=move |_| save(Form::Trace(run), "trace.whyoom")>"Save .whyoom"</button>
            <button on:click=move |_| save_picture(app, &shown)>"Save .png"</button>
        </div>
        <p role="status">{status}</p>
        {move || uncopied.get().map(selected)}
        <h3>"What will be shared"</h3>
        {note("The block at the post's end is the trace itself. A helper pastes the whole post \
            into this page. The picture shows what is on screen, with your names.")}
        <div aria-busy=post.aria_busy()>{move || answered(post.get(), preview)}</div>
    }
    .into_any()
}

/// With several traces open: which of them each form holds.
fn contents(app: App, run: usize) -> Option<String> {
    let job = app.job.read();
    let (count, shown, worst) = (job.names.len(), job.names.get(run)?, &job.names[job.worst]);
    (count > 1).then(|| format!(
        "The post compares all {count} traces, and has the report and the trace of {worst}. \
         The .html file holds all of them. The link, the .whyoom file and the picture hold only {shown}."
    ))
}

/// Text that could not be copied, in a field that has it selected.
fn selected(text: String) -> AnyView {
    let field = NodeRef::<html::Textarea>::new();
    field.on_load(|field| {
        request_animation_frame(move || {
            let _ = field.focus();
            field.select();
        })
    });
    view! { <textarea id="uncopied" node_ref=field readonly rows="4" aria-label="The text to copy" prop:value=text></textarea> }.into_any()
}

fn save_picture(app: App, shown: &Shown) {
    let (run, spot) = (shown.run.clone(), app.spot.get_untracked());
    let (stacking, range) = (spot.stacking(), spot.range.unwrap_or(0..run.digest.end));
    client::ask(
        Draw { at: shown.at, range, stacking, columns: 200, end: shown.run.digest.end, round: 0 },
        None,
        move |drawing| {
            let paragraphs: Vec<String> =
                match run.report.findings.first().filter(|_| run.report.explanation.is_empty()) {
                    Some(first) => [first.summary.clone()]
                        .into_iter()
                        .chain(
                            first
                                .particulars()
                                .into_iter()
                                .map(|(label, text)| format!("{label}: {text}")),
                        )
                        .collect(),
                    None => vec![run.report.explanation.clone()],
                };
            let legend = drawing.map(|drawing| legend(&drawing)).unwrap_or_default();
            picture::png(&run.report.headline, &paragraphs, &legend)
                .iter()
                .for_each(|url| browser::save_url("trace.png", url));
        },
    );
}
