//! The versions and the settings that differ between two runs.

use serde::Serialize;
use whyoom_model::digest::Digest;

use crate::{document::Document, words::code};

#[derive(Serialize)]
pub struct Version {
    name: String,
    before: String,
    after: String,
}

/// Each name with its version. It is empty where the trace does not say.
fn of(digest: &Digest) -> Vec<(&str, String)> {
    let (environment, device) = (&digest.environment, digest.devices.first());
    let gpu = device.map(|it| format!("{}{}", if it.is_virtual { "virtual " } else { "" }, it.gpu));
    let own = [
        ("torch", &environment.torch),
        ("CUDA", &environment.cuda),
        ("Python", &environment.python),
    ];
    let libraries = digest.libraries.iter().map(|library| (&*library.name, &library.version));
    let versions =
        own.into_iter().chain(libraries).map(|(name, version)| (name, version.to_string()));
    versions.chain([("GPU", gpu.unwrap_or_default())]).collect()
}

/// Only what both traces know is compared.
pub fn changed(digests: [&Digest; 2]) -> Vec<Version> {
    let [before, after] = digests.map(of);
    let changed = after.into_iter().filter_map(|(name, after)| {
        let (_, before) = before.iter().find(|(its, _)| *its == name)?;
        let differs = *before != after && !before.is_empty() && !after.is_empty();
        differs.then(|| Version { name: name.into(), before: before.clone(), after })
    });
    changed.collect()
}

pub fn write(changed: &[Version], out: &mut Document) {
    let rows = changed.iter().map(|it| [&it.name, &it.before, &it.after].map(|text| code(text)));
    out.table(["Changed", "Before", "After"], rows);
}
