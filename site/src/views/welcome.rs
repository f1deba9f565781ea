//! The page with nothing open: where to paste an error or drop a trace, samples, and how to record.

use leptos::prelude::*;

use super::start::{self, Setting};
use crate::{
    app::App,
    browser,
    spot::{Source, Spot},
    widgets::{file_button, note},
};

const SAMPLES: [(&str, &str, &str); 7] = [
    ("diffusion", "Fails at the very last step", "An image pipeline that dies while it decodes."),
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
        let open = move |_| app.visit(Spot::of(Source::Sample(name.into())));
        view! { <button on:click=open><strong>{title}</strong><span class="muted">{about}</span></button> }
    };
    let samples: Vec<_> =
        SAMPLES.iter().filter(|one| browser::sample(one.0).is_some()).map(sample).collect();
    view! {
        <section class="welcome">
            <h2>"Why is that memory still there?"</h2>
            {note("Everything is read in your browser. Nothing is uploaded.")}
        </section>
        <div class="columns doors">
            <section class="card">
                <h3><label for="pasted">"Paste your error, or a forum post"</label></h3>
                <textarea id="pasted" rows="4" placeholder="CUDA out of memory. Tried to allocate…" bind:value=pasted></textarea>
                <button class="primary" on:click=move |_| app.load_text(pasted.get())>"Read it"</button>
            </section>
            <section class="card drop">
                <h3>"Or open a trace"</h3>
                <p>"Drop a whyoom trace, a PyTorch memory snapshot or a profiler trace anywhere on this page. For a job, drop all its ranks, or a zip of them."</p>
                <p>{file_button(app, "Choose a file", "", false)}</p>
            </section>
        </div>
        {(!samples.is_empty()).then(|| view! {
            <section class="card">
                <h3>"Or try a sample"</h3>
                <div class="samples">{samples}</div>
                {note("These were recorded with PyTorch's real allocator on a virtual GPU.")}
            </section>
        })}
        <section class="card">
            <h3>"Record a trace"</h3>
            {start::view(Setting::Script, "train.py".into())}
        </section>
    }
    .into_any()
}
