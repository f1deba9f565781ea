//! FSDP's gradients, and the lines that may keep them from being sharded.

use whyoom_semantics::Framework;
use whyoom_trace::records;

use super::worst::Worst;
use crate::{breakdown::Role, catalog::Frame, facts, group::Group};

const MOST_LINES: usize = 4;

records! {
    pub struct FsdpGradients {
        /// Those that have outlived their backward call.
        pub group: Group,
        /// The lines that can switch their reduction off.
        pub switches: Vec<Frame>,
    }
}

pub(super) fn find(Worst { stages, live, .. }: &Worst) -> Option<FsdpGradients> {
    stages.sites.frameworks().contains(Framework::Fsdp).then_some(())?;
    let (_, group) = live.groups(|alive| alive.role == Role::Gradients, 1, |_| ()).pop()?;
    let lines =
        facts!(stages.catalog, SyncSwitches).next_back().into_iter().flat_map(|it| &it.lines);
    Some(FsdpGradients { group, switches: lines.take(MOST_LINES).map(Frame::from).collect() })
}
