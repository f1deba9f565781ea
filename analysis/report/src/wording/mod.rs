//! The words for each cause.

mod allocator;
mod attention;
mod avoidable;
mod carry_over;
mod does_not_fit;
mod growth;
pub mod host;
mod idle_model;
pub mod inference;
pub mod message;
mod oversized;
mod spike;
mod waste;

use whyoom_rules::{Case, Cause, Kind};

use crate::{edit, finding::Finding, now, serving, words};

/// A leak has no one peak, a run that died did not show its own, and some savings are no tensors.
fn lowers_whole_peak(found: &whyoom_rules::Finding) -> bool {
    let Case { digest, device, .. } = found.case;
    let is_of_tensors = !found.is_about_host()
        && !matches!(
            found.kind(),
            Kind::OutsidePytorch | Kind::Fragmentation | Kind::PrivatePools | Kind::Workspace
        );
    let is_whole = device.oom.is_none() && !digest.has_failed() && !digest.is_moment;
    is_of_tensors && is_whole && !found.kind().is_growth()
}

pub fn describe(found: &whyoom_rules::Finding) -> Finding {
    let figures = Finding {
        kind: found.kind(),
        severity: found.severity,
        evidence_level: found.evidence,
        device: found.device(),
        bytes: found.bytes,
        bytes_per_step: found.bytes_per_step(),
        bytes_per_hour: found
            .bytes_per_step()
            .and_then(|bytes| serving::per_hour(found.case.digest, bytes)),
        holder: found.holder.map(|holder| words::path(&holder.path)),
        edit_kind: edit::kind_for(found),
        edit: edit::recorded(found),
        is_held_through_graph: found.holder.is_some_and(|holder| holder.through_graph),
        callers: edit::callers(found),
        path: found.holder.map(|holder| holder.path.clone()).unwrap_or_default(),
        locations: found.locations.clone(),
        saves: found.saves,
        whole_peak: lowers_whole_peak(found).then(|| found.case.demand()),
        forecast: found.forecast,
        position: found.position,
        ..Finding::default()
    };
    let case = found.case;
    match found.cause {
        Cause::Growth(growth, how) => growth::describe(figures, case, growth, how),
        Cause::GradInEval(unused) => waste::grad_in_eval(figures, case, unused),
        Cause::Spike { usual, high, died } => spike::describe(figures, case, usual, high, died),
        Cause::CarryOver(what, ref groups) => carry_over::describe(figures, what, groups),
        Cause::DoesNotFit(shortfall) => does_not_fit::describe(figures, case, shortfall),
        Cause::Fragmentation(oom) => allocator::fragmentation(figures, case, oom),
        Cause::Spilled { is_only_cache } => allocator::spilled(figures, case, is_only_cache),
        Cause::PrivatePools(oom) => allocator::private_pools(figures, case, oom),
        Cause::Outside(reading, outsider) => allocator::outside(figures, case, reading, outsider),
        Cause::Workspace { largest, only_at_first } => {
            allocator::workspace(figures, case, largest, only_at_first)
        }
        Cause::EmptyCache(calls) => allocator::empty_cache(figures, calls),
        Cause::Float64(float64) => waste::float64(figures, float64),
        Cause::UnusedOutput(what, group) => avoidable::unused_output(figures, case, what, group),
        Cause::FrozenModelGrad(weights) => avoidable::frozen_model_grad(figures, weights),
        Cause::CheckpointingInactive(layers) => avoidable::checkpointing_inactive(figures, layers),
        Cause::EagerAttention(attention) => attention::describe(figures, case, attention),
        Cause::IdleModels(ref models) => idle_model::describe(figures, case, models),
        Cause::AllAtOnce(work) => oversized::all_at_once(figures, case, work),
        Cause::NeedlessPrecision(widened) => oversized::needless_precision(figures, case, widened),
        Cause::UnshardedGradients => oversized::unsharded_gradients(figures, case),
        Cause::CopiedByWorkers(list) => host::copied(figures, list),
        Cause::HostGarbage(cycle) => host::garbage(figures, cycle),
        Cause::AccidentalBroadcast(pair) => avoidable::accidental_broadcast(figures, pair),
        Cause::DatasetOnDevice(data) => avoidable::dataset_on_device(figures, data),
        Cause::HostLeak(growth, climb) => host::leak(figures, case.digest, growth, climb),
        Cause::HostFull(ending) => host::full(figures, case.digest, ending),
        Cause::Kept(kept) => now::describe(figures, kept),
        Cause::InputRequiresGrad => waste::input_requires_grad(figures),
    }
}
