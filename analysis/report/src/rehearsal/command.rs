//! The command that rehearses a recorded program.

use whyoom_model::digest::Digest;
use whyoom_projection::gpus::{self, GPUS, Gpu};
use whyoom_trace::{Facility, RemarkKind};

use crate::{recorded, words::code};

/// On `other`, or else on the recorded card with this much memory.
pub fn command(digest: &Digest, other: Option<Gpu>, capacity: u64) -> String {
    format!("whyoom rehearse {} {}", card(digest, other, capacity), recorded::shown(digest))
}

/// The options that give a rehearsal that card.
pub fn card(digest: &Digest, other: Option<Gpu>, capacity: u64) -> String {
    let device = digest.devices.first();
    let recorded = device.and_then(|it| gpus::recorded_as(&it.gpu, it.capacity));
    let likely = GPUS.into_iter().filter(Gpu::is_worth_suggesting);
    let nearest = likely.min_by_key(|gpu| gpu.capacity.abs_diff(capacity));
    let gpu = other.or(recorded).or(nearest).unwrap_or(GPUS[0]);
    let is_its_size = other.is_some() || gpu.has_size(capacity);
    let context = device.and_then(|it| it.outside).map_or(0, |reading| reading.outside());
    let capacity = match is_its_size {
        true => String::new(),
        false => format!(" --capacity {}MiB --context {}MiB", capacity >> 20, context >> 20),
    };
    format!("--gpu {}{capacity}", gpu.name)
}

/// Where the user can run that command.
pub fn where_to(digest: &Digest) -> &'static str {
    if digest.offers(Facility::VirtualGpu) {
        "with no GPU"
    } else if digest.offers(Facility::Wsl) {
        "under WSL"
    } else {
        "on Linux"
    }
}

/// For a real run that a GPU's memory has ended. A leak has no whole demand.
pub fn to_learn_demand(digest: &Digest) -> Option<String> {
    let device = digest.devices.first().filter(|it| digest.is_nvidias(it))?;
    let has_died = device.oom.as_ref()?.ended_the_work();
    let leaks = device.growths.iter().any(|growth| device.leaks(growth));
    (has_died && !leaks && !digest.has_remark(RemarkKind::Began)).then_some(())?;
    Some(format!(
        "Memory ran out before the run had shown all that it needs. This finds that out, {}: {}",
        where_to(digest),
        code(&command(digest, None, device.capacity?))
    ))
}
