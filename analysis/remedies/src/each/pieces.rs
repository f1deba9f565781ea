use super::prelude::*;

pub const SPLIT: Remedy = Remedy {
    id: "split",
    label: "calls in pieces",
    summary: "Make a call that needs no gradients on a few samples, frames or tokens at a time",
    cures: |kind, _| kind == Kind::AllAtOnce,
    words: |_, _| {
        "Put this line in a function, with the lines after it up to where the result is small, and call that on a few at a time: `torch.cat([f(part) for part in x.chunk(8)])`.".into()
    },
    run_time: Some(RunTime {
        value: "N",
        parse: |text| whole_number(text, 2, 1 << 20),
        does: "A call without gradients is made in N pieces of its samples, frames or tokens",
        edit: None,
    }),
    ..Remedy::DEFAULT
};

pub const SLICING: Remedy = Remedy {
    id: "slicing",
    label: "one image at a time",
    summary: "Have an autoencoder of diffusers take one image at a time",
    cures: |kind, _| kind == Kind::AllAtOnce,
    words: |_, _| {
        "Call `vae.enable_slicing()`, or for a pipeline, `pipe.vae.enable_slicing()`.".into()
    },
    run_time: Some(switch("Calls `enable_slicing()` on each autoencoder of diffusers")),
    ..Remedy::DEFAULT
};

pub const TILING: Remedy = Remedy {
    id: "tiling",
    label: "an image in tiles",
    summary: "Have an autoencoder of diffusers take an image in overlapping tiles",
    results: Results::Changed,
    words: |_, _| {
        "Call `vae.enable_tiling()`, or for a pipeline, `pipe.vae.enable_tiling()`.".into()
    },
    run_time: Some(switch("Calls `enable_tiling()` on each autoencoder of diffusers")),
    ..Remedy::DEFAULT
};
