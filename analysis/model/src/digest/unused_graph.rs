//! Autograd graphs that no backward call runs, as in validation without `no_grad`.

use whyoom_trace::{Result, records};

use crate::{
    catalog::Frame,
    group::Group,
    lifetimes::DeviceLife,
    live_set::{Alive, LiveSet},
    stages::Stages,
    steps::StepKind,
};

records! {
    /// Graphs that no backward call runs, at the moment when they hold the most.
    pub struct UnusedGraph {
        pub group: Group,
        pub step: u64,
        /// All that was allocated on the device at that moment.
        pub allocated: u64,
        /// The largest block in the graphs. Even under `no_grad`, a forward pass needs a few such
        /// blocks at a time.
        pub largest_block: u64,
        /// The highest peak of the steps that call backward.
        pub training_peak: u64,
        /// The line that calls the model, if training runs it too.
        pub shared_line: Option<Frame>,
        /// If the line is shared: the innermost of its callers that training does not run. That is
        /// where `no_grad` can go.
        pub own_line: Option<Frame>,
    }
}

/// Measures the graphs at the device's peak, and at the highest peak of a step that does not train,
/// and takes the larger.
pub(super) fn find(
    stages: &Stages,
    life: &DeviceLife,
    peak: &LiveSet,
) -> Result<Option<UnusedGraph>> {
    if !stages.roles.sites.iter().any(|site| site.unused_graph) {
        return Ok(None);
    }
    let evaluation = life
        .steps
        .highest_evaluation
        .map(|step| LiveSet::at(stages, life.device, step.peak_at))
        .transpose()?;
    let steps = life.steps.buckets.iter().chain(&life.steps.samples[1].steps);
    let training = steps
        .filter(|step| step.kind == StepKind::Training && step.backwards > 0 && step.count == 1);
    let training_peak = training.map(|step| step.peak).max().unwrap_or(0);
    let is_unused = |alive: &Alive| {
        stages.roles.sites[alive.block.site.index()].unused_graph && !alive.role.is_state()
    };
    let trained = stages.trained_lines();
    let measure = |live: &LiveSet| {
        let (_, all) = live.groups(is_unused, 1, |_| ()).pop()?;
        let named = live.by_holder(is_unused).into_iter().filter_map(|group| group.holder);
        let is_trained = |frame: &&Frame| trained.contains(&(frame.file.to_string(), frame.line));
        let shared_line = all.place.outside_model().filter(is_trained).cloned();
        let mut callers =
            all.place.frames.iter().skip(all.place.in_model).filter(|_| shared_line.is_some());
        Some(UnusedGraph {
            own_line: callers.find(|frame| !is_trained(frame)).cloned(),
            shared_line,
            group: Group { holder: named.min_by_key(|holder| holder.writes.is_empty()), ..all },
            step: stages.steps.index_at(live.position).unwrap_or(0),
            allocated: live.allocated(),
            largest_block: live
                .blocks
                .iter()
                .filter(|alive| is_unused(alive))
                .map(|alive| alive.block.size)
                .max()?,
            training_peak,
        })
    };
    Ok(evaluation.iter().chain([peak]).filter_map(measure).max_by_key(|unused| unused.group.bytes))
}
