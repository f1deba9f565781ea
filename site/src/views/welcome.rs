//! The page with no trace: where to drop one, how to record one, samples, and a pasted error.

use leptos::prelude::*;
use whyoom_report::explain::Explanation;

use crate::{
    app::App,
    browser,
    spot::{Source, Spot},
    widgets::{document, file_button, note, portions, prose},
};

const SAMPLES: [(&str, &str, &str); 6] = [
    (
        "finetune",
        "A language model that nearly fits",
        "A fine-tune on 16 GB, with a plan that fits.",
    ),
    (
        "segmentation",
        "Fine for epochs, then twice the memory",
        "A segmentation model with two masked losses.",
    ),
    ("unet3d", "Batch size 1 does not fit", "A 3D U-Net that dies in its second step."),
    ("tagger", "Dies near step 500", "An LSTM tagger that sums a helper's result."),
    ("vae", "Fewer images, more epochs", "A VAE that logs its losses, and validates."),
    ("gan", "Full at any batch size", "A GAN with a gradient penalty."),
];

pub fn view(app: App) -> AnyView {
    let pasted = RwSignal::new(String::new());
    let sample = |&(name, title, about): &(&'static str, &'static str, &'static str)| {
        let open = move |_| {
            app.load_source(Spot { source: Source::Sample(name.into()), ..Spot::default() })
        };
        view! { <button on:click=open><strong>{title}</strong><span class="muted">{about}</span></button> }
    };
    let samples: Vec<_> =
        SAMPLES.iter().filter(|one| browser::sample(one.0).is_some()).map(sample).collect();
    view! {
        <section class="card welcome">
            <h2>"Why is that memory still there?"</h2>
            <p>"Drop a whyoom trace, a PyTorch memory snapshot or a profiler trace anywhere on this page."</p>
            <p>{file_button(app, "Choose a file", "primary", false)}</p>
            {note("It is read in your browser. Nothing is uploaded.")}
        </section>
        <div class="columns">
            <section class="card">
                <h3>"Record a trace"</h3>
                <p>"With whyoom installed beside torch, run your script through it. It needs no changes."</p>
                <pre>"whyoom run train.py --your-arguments"</pre>
                <p>{prose("With no GPU at hand, `whyoom rehearse --gpu T4 train.py` runs it on a virtual one.")}</p>
                <p>{prose("In a notebook, `import whyoom`, and start the training cell with `%%whyoom`.")}</p>
            </section>
            <section class="card">
                <h3><label for="pasted">"Or paste an error, or a forum post"</label></h3>
                <textarea id="pasted" rows="3" placeholder="CUDA out of memory. Tried to allocate…" bind:value=pasted></textarea>
                <button on:click=move |_| app.load_text(pasted.get())>"Read it"</button>
            </section>
        </div>
        {(!samples.is_empty()).then(|| view! {
            <section class="card">
                <h3>"Or try a sample"</h3>
                <div class="samples">{samples}</div>
                {note("These were recorded with PyTorch's real allocator on a virtual GPU.")}
            </section>
        })}
    }
    .into_any()
}

pub fn explanation(explanation: Explanation) -> AnyView {
    let advice = document(&explanation.advice());
    let Explanation { headline, summary, portions: parts, notes, .. } = explanation;
    view! {
        <section class="card" id="explanation">
            <h2>{headline}</h2>
            <p>{prose(&summary)}</p>
            {advice}
            {(!parts.is_empty()).then(|| portions(parts))}
            {notes.iter().map(|text| view! { <p class="muted">{prose(text)}</p> }).collect_view()}
        </section>
    }
    .into_any()
}
