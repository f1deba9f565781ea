//! What a trace tells of the command that it recorded, and whether `whyoom solve` can run that.

use whyoom_model::{digest::Digest, run::Run};
use whyoom_trace::{Facility, Origin};

/// Whether a script was recorded, and no notebook, `python -c` or imported file.
pub(crate) fn is_script(digest: &Digest) -> bool {
    let environment = &digest.environment;
    let is_file = !environment.script.is_empty() && !environment.script.starts_with('-');
    matches!(environment.origin, Origin::Hooks | Origin::History)
        && is_file
        && !environment.script.contains("ipykernel")
}

/// Whether the trace has its script and all its arguments. Sharing takes those out.
pub fn is_known(run: &Run) -> bool {
    // Every recording lists its user's and its host's names, and sharing empties that list too.
    let is_shared = run.is_thinned || run.stages.catalog.environment.private.is_empty();
    is_script(&run.digest) && !is_shared
}

/// Such a trace does not have its launcher's command.
pub fn is_one_of_several_ranks(digest: &Digest) -> bool {
    digest.membership.as_ref().is_some_and(|it| it.world_size > Some(1))
}

/// Whether `whyoom solve`, given the right command, has anything to do for this run.
pub(crate) fn needs_solving(digest: &Digest) -> bool {
    let mut gpus = digest.devices.iter().filter(|it| digest.is_nvidias(it));
    digest.offers(Facility::VirtualGpu)
        && digest.attempts.is_empty()
        && gpus.any(|it| it.ran_out() || it.spilled.is_some())
}

/// Whether `whyoom solve FILE` has anything to do for this run.
pub fn is_worth_solving(run: &Run) -> bool {
    is_known(run) && !is_one_of_several_ranks(&run.digest) && needs_solving(&run.digest)
}

/// Whether every shell takes it as one plain word, and no program as an option. The trace may be a
/// stranger's.
pub(crate) fn is_plain(name: &str) -> bool {
    name.starts_with(|it: char| it.is_alphanumeric() || it == '_')
        && name.chars().all(|it| it.is_alphanumeric() || "._-".contains(it))
}

/// Whether its command was more than a script, as under torchrun or `python -m` with a package.
pub(crate) fn has_launcher(digest: &Digest) -> bool {
    is_one_of_several_ranks(digest) || digest.environment.script.ends_with("__main__.py")
}

/// The recorded command as far as it can be shown. Its arguments may be secret.
pub(crate) fn shown(digest: &Digest) -> String {
    if has_launcher(digest) {
        return "YOUR-COMMAND".into();
    }
    let script = digest.environment.script.rsplit(['/', '\\']).next();
    let script = script.filter(|name| is_plain(name) && !name.contains("ipykernel"));
    let more = if digest.environment.arguments.is_empty() { "" } else { " YOUR-ARGUMENTS" };
    format!("{}{more}", script.unwrap_or("YOUR-SCRIPT"))
}
