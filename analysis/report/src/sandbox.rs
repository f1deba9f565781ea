//! The words for the sandbox: what it discarded, and what it kept the program from doing.

use serde_json::{Value, json};
use whyoom_trace::{Confinement, Listing, Sandbox};

use crate::words::{code, count, list, number};

const MOST_NAMED: usize = 3;
/// A file with a longer name is probably in a cache, and naming it would tell the reader nothing.
const LONGEST_NAME: usize = 70;
/// The port of DNS.
const DNS_PORT: &str = ":53";

/// "`a`, `b` and 5 more", or in a shared trace, which has no names, "7 files".
fn named(listing: &Listing, noun: &str, longest: usize) -> Option<String> {
    let names =
        listing.first.iter().filter(|name| (1..=longest).contains(&name.len())).take(MOST_NAMED);
    let names: Vec<String> = names.map(|name| code(name)).collect();
    let more = listing.count.saturating_sub(names.len() as u64);
    match (names.is_empty(), more) {
        (true, 0) => None,
        (true, _) => Some(count(more, noun)),
        (false, _) => Some(list(
            names.into_iter().chain((more > 0).then(|| format!("{} more", number(more)))),
        )),
    }
}

pub(crate) fn changes(sandbox: &Sandbox) -> Option<String> {
    if sandbox.confinement == Confinement::None {
        return Some(
            "There was no sandbox: any weights or results that the program saved are on your \
             disk, and mean nothing."
                .into(),
        );
    }
    // The names in Hugging Face's cache would tell the reader nothing.
    let own = sandbox.written.first.iter().filter(|name| !name.contains("/huggingface/"));
    let written = Listing { first: own.cloned().collect(), ..sandbox.written };
    let written = named(&written, "file", LONGEST_NAME).map(|files| format!("wrote {files}"));
    let removed =
        named(&sandbox.removed, "file", LONGEST_NAME).map(|files| format!("removed {files}"));
    let changes: Vec<String> = written.into_iter().chain(removed).collect();
    (!changes.is_empty()).then(|| {
        format!(
            "The program {}, but only in the sandbox, which was discarded.",
            changes.join(", and ")
        )
    })
}

/// What may have made the program fail, each with the way round it.
pub fn obstacles(sandbox: &Sandbox, has_failed: bool) -> Vec<String> {
    let denied =
        named(&sandbox.denied, "path", usize::MAX).map(|paths| match sandbox.confinement {
            Confinement::ScratchCopy => format!(
                "The sandbox denied writing to {paths}. On this machine, the program runs in a \
                 copy of its folder, and can write only by relative paths. Give it one for its \
                 output."
            ),
            _ => format!("The sandbox denied writing to {paths}."),
        });
    let servers = sandbox.unreachable.first.iter().filter(|it| !it.ends_with(DNS_PORT));
    let servers: Vec<String> =
        servers.filter(|it| !it.is_empty()).take(MOST_NAMED).map(|it| code(it)).collect();
    // Many libraries try DNS to check for updates, and carry on without it. That alone is not
    // reported unless the program failed.
    let is_worth_saying = has_failed || !servers.is_empty();
    let network = (sandbox.unreachable.count > 0 && is_worth_saying).then(|| {
        let target = if servers.is_empty() { "the network".into() } else { list(servers) };
        format!(
            "The program tried to reach {target}, which the sandbox does not allow. If it needs \
             a download or a server, add `--network`."
        )
    });
    let uploads = (sandbox.refused_uploads.count > 0).then(|| {
        "The program tried to change something on the Hugging Face Hub, and was refused. To \
         rehearse it, switch its uploads off, such as `push_to_hub`."
            .into()
    });
    let disk = sandbox.filled_disk.then(|| {
        "The program was stopped, since the disk that held its writes was nearly full. Set \
         `TMPDIR` to a folder on a larger disk."
            .into()
    });
    let left = sandbox.left_processes.then(|| {
        "The command ended before processes that it had started, so they were stopped. If a \
         script starts the program with `&`, end it with `wait`."
            .into()
    });
    [disk, denied, network, uploads, left].into_iter().flatten().collect()
}

pub(crate) fn json(sandbox: &Sandbox) -> Value {
    let listing = |it: &Listing| {
        let names: Vec<_> = it.first.iter().filter(|name| !name.is_empty()).collect();
        json!({ "count": it.count, "first": names })
    };
    json!({
        "route": match sandbox.confinement {
            Confinement::Unknown => "unknown",
            Confinement::None => "none",
            Confinement::Overlay => "overlay",
            Confinement::ScratchCopy => "landlock",
        },
        "network": sandbox.had_network,
        "written": listing(&sandbox.written), "removed": listing(&sandbox.removed),
        "denied": listing(&sandbox.denied), "unreachable": listing(&sandbox.unreachable),
        "refused_uploads": listing(&sandbox.refused_uploads), "filled_disk": sandbox.filled_disk,
    })
}
