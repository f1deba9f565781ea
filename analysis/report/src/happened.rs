//! What happened to a run, in figures that add up.

use whyoom_model::digest::{Digest, Oom};
use whyoom_rules::Case;

use crate::{
    ending, rehearsal,
    wording::host,
    words::{self, list, sentences, size},
};

/// For a run with a problem on the `case`'s device, or on the host if `is_about_host`.
pub fn with_problem(case: Case, is_about_host: bool) -> String {
    let Case { digest, device, .. } = case;
    let ending = host::ending(digest).map(String::from);
    let survived = match digest.is_running {
        true => "The program is still running, and has not run out of memory so far.",
        false => "The program did not run out of memory in this recording.",
    };
    let failure = ending::failure(digest).map(|it| it.explanation);
    if is_about_host {
        let is_sound = ending.is_none() && !digest.has_failed() && !device.ran_out();
        return sentences([ending, failure, is_sound.then(|| survived.into()), host_peak(digest)]);
    }
    let figures = match &device.oom {
        Some(oom) => ran_out(case, oom),
        None if case.falls_short() => falls_short(case),
        None if digest.is_moment => {
            format!("{} is allocated on {}.", size(device.allocated_at_end), device.device)
        }
        None if digest.has_failed() || rehearsal::verdict(case).is_some() => peak(case),
        None => format!("{survived} {}", peak(case)),
    };
    let failure = match device.ran_out_before {
        Some(_) => failure
            .filter(|it| !it.is_empty())
            .map(|_| "A second rehearsal, with unlimited memory, ended early with an error of another kind.".into()),
        None => failure,
    };
    let spill = device.spilled.filter(|_| case.capacity == device.capacity).map(|bytes| {
        format!(
            "With its cache, PyTorch reserved {}, so the driver kept about {} in the host's memory, which is far slower.",
            size(device.peak_reserved),
            size(bytes)
        )
    });
    sentences([rehearsal::verdict(case), ending, Some(figures), spill, failure])
}

fn host_peak(digest: &Digest) -> Option<String> {
    let peak = digest.host.as_ref()?.peak;
    let limit = peak.limit.map(|limit| format!(", out of {}", size(limit))).unwrap_or_default();
    Some(format!(
        "It used up to {} of the host's memory (RAM, and not the GPU's){limit}.",
        size(peak.used)
    ))
}

pub fn peak(case: Case) -> String {
    let Case { digest, device, .. } = case;
    let room = case.room().map(|room| format!(" There is room for {}.", size(room)));
    format!(
        "The peak is {} on {}, {}.{}",
        size(device.peak_allocated),
        device.device,
        words::when(digest, &device.peak),
        room.unwrap_or_default()
    )
}

/// For a run that was judged against less memory than it had.
fn falls_short(case: Case) -> String {
    let Case { digest, device, .. } = case;
    let is_whole = device.ran_out_before.is_none() || digest.whole_demand(device).is_some();
    format!(
        "The program needs {}{} on {}, {}. {}",
        if is_whole { "" } else { "at least " },
        size(case.demand()),
        device.device,
        words::when(digest, &device.peak),
        available(case, 0).unwrap_or_default()
    )
}

fn ran_out(case: Case, oom: &Oom) -> String {
    // It ran out of the memory that it had, whatever capacity it is judged against now.
    let case = Case { capacity: case.device.capacity, ..case };
    let (allocated, needed) = (oom.moment.allocated, oom.moment.allocated + oom.requested);
    let request = match oom.requested {
        0 => format!("Its tensors took {}, and a CUDA library asked for more.", size(allocated)),
        bytes => format!(
            "Its tensors took {} and it asked for {} more, which makes {}.",
            size(allocated),
            size(bytes),
            size(needed)
        ),
    };
    let cached = oom.moment.reserved.saturating_sub(allocated);
    let seems_to_fit = case.room().is_some_and(|room| needed + cached <= room) && oom.requested > 0;
    // Rounded to three digits, the two figures may look the same.
    let short = case
        .room()
        .and_then(|room| (needed + cached).checked_sub(room))
        .filter(|&bytes| bytes > 0 && oom.requested > 0);
    let went_on = ending::recovery(case.digest).filter(|_| !oom.ended_the_work());
    sentences([
        Some(format!("The program ran out of memory on {}, {}.", case.device.device, words::when(case.digest, &oom.moment))),
        Some(request),
        available(case, cached),
        short.map(|bytes| format!("That is {} too little.", size(bytes))),
        seems_to_fit.then(|| "That was still too little, since PyTorch takes memory from the driver in larger pieces.".into()),
        went_on.map(|it| it.explanation),
    ])
}

/// What the device had for tensors, beside `cached` bytes that the request could not use.
fn available(case: Case, cached: u64) -> Option<String> {
    let (whole, has, outside) = match case.allowance() {
        Some(allowed) => (allowed, "`set_per_process_memory_fraction` allows", 0),
        None if case.capacity != case.device.capacity => {
            (case.capacity?, "Your `--capacity` allows", case.outside())
        }
        None => (case.capacity?, "The device has", case.outside()),
    };
    let losses = [
        (outside, "outside PyTorch"),
        (
            cached,
            if case.device.has_cache() {
                "in gaps between tensors"
            } else {
                "reserved beyond the tensors"
            },
        ),
    ];
    let losses = losses.into_iter().filter(|&(bytes, _)| bytes > 0);
    Some(match list(losses.map(|(bytes, place)| format!("{} {place}", size(bytes)))) {
        none if none.is_empty() => format!("{has} {}.", size(whole)),
        losses => format!(
            "{has} {}, less {losses}, which leaves {}.",
            size(whole),
            size(whole.saturating_sub(outside + cached))
        ),
    })
}
