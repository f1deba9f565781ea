//! What fills a device at its OOM or peak, who holds it, and how much of it is needed.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::{Dead, DeviceDigest, Digest, Evidence, Group, Moment, Role};
use whyoom_trace::Capability;

use crate::{
    document::Document,
    modules,
    words::{self, code, list, percent, size},
};

pub const CACHED_MEANS: &str = "Reserved by PyTorch for reuse, and not in use.";
pub const OUTSIDE_MEANS: &str = "The CUDA context, other libraries and other processes.";
/// A table has no row for less than the whole divided by this.
const SMALLEST_ROW_DIVISOR: u64 = 50;
const MOST_ROWS: usize = 4;
const REST: &str = "others, or unknown";
/// Dead memory up to a hundredth of the peak is not mentioned.
const NEGLIGIBLE_DEAD_DIVISOR: u64 = 100;
/// The breakdown by role lists all but what is under a thousandth of the total.
const SMALLEST_PORTION_DIVISOR: u64 = 1000;

/// One part of a device's memory at some moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Portion {
    pub name: String,
    pub meaning: String,
    pub bytes: u64,
}

impl From<(Role, u64)> for Portion {
    fn from((role, bytes): (Role, u64)) -> Self {
        Portion { name: words::role(role).into(), meaning: words::role_meaning(role).into(), bytes }
    }
}

/// A moment's allocated memory by role, then the cache and what is outside PyTorch.
pub fn portions(device: &DeviceDigest, moment: &Moment) -> Vec<Portion> {
    let others = [
        ("cached", CACHED_MEANS, moment.reserved.saturating_sub(moment.allocated)),
        ("outside PyTorch", OUTSIDE_MEANS, device.outside_at(moment.position)),
    ];
    let others = others.map(|(name, meaning, bytes)| Portion {
        name: name.into(),
        meaning: meaning.into(),
        bytes,
    });
    moment.breakdown.parts().map(Portion::from).into_iter().chain(others).collect()
}

/// The needed peak beside the real one, or why it is unknown. `None` if the two are the same.
pub fn needed_peak(digest: &Digest, device: &DeviceDigest) -> Option<String> {
    let Some(needed) = &device.needed else {
        let why = if !digest.environment.has(Capability::Reads) {
            "this trace does not show when tensors are read"
        } else if digest.has_hidden_kernels {
            "compiled kernels or CUDA graphs ran, whose reads cannot be seen"
        } else {
            "no whole step's reads were watched"
        };
        return Some(format!("The needed peak is unknown: {why}."));
    };
    let about = if needed.evidence == Evidence::Measured { "" } else { "about " };
    (needed.dead_bytes > device.peak_allocated / NEGLIGIBLE_DEAD_DIVISOR).then(|| {
        format!(
            "At the peak of {}, {about}{} ({}) was dead: still held, and never read again. Had each tensor been freed at its last read, the peak would be {about}{}. That is the needed peak.",
            size(device.peak_allocated),
            size(needed.dead_bytes),
            percent(needed.dead_bytes, device.peak_allocated),
            size(needed.bytes)
        )
    })
}

/// What was dead at the peak, by holder.
pub fn dead_table(device: &DeviceDigest) -> Document {
    let all = device.needed.iter().flat_map(|needed| &needed.dead);
    let row = |dead: &Dead| {
        let name = |step: Option<u64>| step.map_or("the set-up".into(), words::step);
        let since = match (dead.earliest, dead.since) {
            (first, last) if first != last => format!("{} to {}", name(first), name(last)),
            (_, last) if last == device.peak.step => "earlier in this step".into(),
            (_, last) => name(last),
        };
        [
            holder_name(&dead.group),
            words::role(dead.group.role).into(),
            size(dead.group.bytes),
            since,
        ]
    };
    let large = all.filter(|dead| dead.group.bytes > device.peak_allocated / SMALLEST_ROW_DIVISOR);
    let listed: Vec<&Dead> = large.take(MOST_ROWS).collect();
    let whole = device.needed.as_ref().map_or(0, |needed| needed.dead_bytes);
    let rest = remainder(whole, listed.iter().map(|dead| &dead.group));
    let rest = rest.map(|bytes| [REST.into(), String::new(), bytes, String::new()]);
    let mut out = Document::default();
    out.table(
        ["Dead, and held by", "What", "Size", "Unread since"],
        listed.into_iter().map(row).chain(rest),
    );
    out
}

/// The size of what a list leaves out of `whole`. `None` if it lists nothing, or all.
pub(crate) fn remainder<'a>(
    whole: u64,
    listed: impl IntoIterator<Item = &'a Group>,
) -> Option<String> {
    let listed: u64 = listed.into_iter().map(|group| group.bytes).sum();
    (0 < listed && listed < whole).then(|| size(whole - listed))
}

fn holder_name(group: &Group) -> String {
    match &group.holder {
        Some(holder) if holder.through_graph => {
            format!("{}, through its graph", code(&words::path(&holder.path)))
        }
        Some(holder) => code(&words::path(&holder.path)),
        None => format!("unknown, from {}", code(&words::place(&group.place))),
    }
}

/// A sentence on the parameters that are frozen, sharded or quantised. `None` if hardly any are.
fn parameter_kinds(moment: &Moment) -> Option<String> {
    let kinds = moment.parameters;
    let all = [
        ("frozen", kinds.frozen),
        ("this rank's shards", kinds.sharded),
        ("quantised", kinds.quantised),
    ];
    let unusual = all
        .into_iter()
        .filter(|&(_, bytes)| bytes > moment.breakdown[Role::Parameters] / SMALLEST_ROW_DIVISOR);
    let unusual: Vec<String> =
        unusual.map(|(kind, bytes)| format!("{} is {kind}", size(bytes))).collect();
    (!unusual.is_empty()).then(|| format!(" Of the parameters, {}.", list(unusual)))
}

pub fn write(digest: &Digest, device: &DeviceDigest, out: &mut Document) {
    let (moment, what) = (device.worst(), if device.oom.is_some() { "OOM" } else { "peak" });
    out.heading(format!("Memory on {} at the {what}", device.device));
    out.text(format!(
        "{} allocated, {}.{}",
        size(moment.allocated),
        words::when(digest, moment),
        parameter_kinds(moment).unwrap_or_default()
    ));
    let portions = portions(device, moment);
    let total: u64 = portions.iter().map(|portion| portion.bytes).sum();
    let shown =
        portions.into_iter().filter(|portion| portion.bytes > total / SMALLEST_PORTION_DIVISOR);
    out.table(
        ["What", "Size", "Share"],
        shown.map(|portion| [portion.name, size(portion.bytes), percent(portion.bytes, total)]),
    );
    let holders =
        moment.holders.iter().filter(|group| group.bytes > moment.allocated / SMALLEST_ROW_DIVISOR);
    let holders = holders.take(MOST_ROWS);
    let rest = remainder(moment.allocated, holders.clone()).map(|bytes| [REST.into(), bytes]);
    out.table(
        ["Held by", "Size"],
        holders.map(|group| [holder_name(group), size(group.bytes)]).chain(rest),
    );
    if moment.holders.is_empty() {
        let row = |group: &Group| {
            [code(&words::place(&group.place)), words::role(group.role).into(), size(group.bytes)]
        };
        let sites = moment.sites.iter().take(MOST_ROWS + 1);
        let rest = remainder(moment.allocated, sites.clone());
        let rest = rest.map(|bytes| ["elsewhere".into(), String::new(), bytes]);
        out.table(["Allocated at", "What", "Size"], sites.map(row).chain(rest));
    }
    out.0.extend(modules::table(device).0);
    out.text(needed_peak(digest, device).filter(|_| device.needed.is_some()).unwrap_or_default());
    out.0.extend(dead_table(device).0);
}
