//! Reduces a trace to visits: the statements that its main thread runs, in order. It counts what
//! each statement does, and the jumps between statements.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::Activity;
use whyoom_trace::{Capability, ModuleId, Note, Occurrence, Phase, SiteId, StackId, Tables, Time};

use super::jump::Jump;
use crate::{catalog::Catalog, sites::Sites};

/// What a statement was seen to do.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Action {
    /// Any other allocation.
    Other,
    /// Calls a model.
    Call,
    /// Takes a batch from a DataLoader.
    Fetch,
    StartsLoader,
    /// Builds a model.
    Builds,
    Backward,
    /// Calls `torch.autograd.grad()`.
    Grad,
    Optimizes,
    /// The program says that a step starts.
    Mark,
    /// Runs out of memory.
    RunsOut,
}

impl Action {
    const COUNT: usize = Action::RunsOut as usize + 1;
}

/// One run of one statement.
#[derive(Clone, Copy)]
pub struct Visit {
    pub time: Time,
    /// An index in [`Sites::statements`].
    pub statement: u32,
    pub action: Action,
    /// The module that a call reaches first, which tells one layer from the next.
    pub module: ModuleId,
    pub grad_enabled: bool,
    /// The jump that led here, as an index in [`Counts::jumps`].
    pub jump: Option<u32>,
}

#[derive(Clone, Default)]
pub struct StatementCounts {
    actions: [u64; Action::COUNT],
    /// How often it directly followed itself with [`Action::Other`]. That may be a loop, or only
    /// one operator that allocates two blocks, so it does not count as a jump.
    pub repeats: u64,
    pub calls_with_grad: u64,
    /// How many of its calls were of another module than the call before.
    pub module_changes: u64,
    /// How many different modules it has called.
    pub modules: u64,
    last_module: Option<ModuleId>,
    /// A cache: the statement that last came before this one, and the jump between the two. It is
    /// nearly always the same the next time.
    last_arrival: Option<(u32, Option<u32>)>,
}

impl StatementCounts {
    pub fn of(&self, action: Action) -> u64 {
        self.actions[action as usize]
    }
}

#[derive(Clone, Default)]
pub struct Counts {
    pub statements: Vec<StatementCounts>,
    /// Each jump, and how often it was taken.
    pub jumps: Vec<(Jump, u64)>,
    totals: [u64; Action::COUNT],
}

impl Counts {
    pub fn has(&self, action: Action) -> bool {
        self.totals[action as usize] > 0
    }
}

#[derive(Clone, Default)]
pub struct Visits {
    /// The visits that have not been cut into steps yet.
    pub waiting: Vec<Visit>,
    pub counts: Counts,
    /// By site: the statement and the action that an allocation there shows, if any.
    actions: Vec<Option<(u32, Action)>>,
    last: Option<(u32, Action)>,
    last_site: SiteId,
    /// The first site of the model call in progress.
    call_site: SiteId,
    calls_are_noted: bool,
    /// The time of a noted model call whose first allocation is still to come.
    noted_call: Option<Time>,
    jumps_between: FxHashMap<(u32, u32), Option<u32>>,
    jump_indexes: FxHashMap<Jump, u32>,
    /// Each statement with each module that it has called.
    called: FxHashSet<(u32, ModuleId)>,
}

impl Visits {
    pub fn add_new_sites(&mut self, catalog: &Catalog, sites: &Sites) {
        let actions = catalog.site_ids().skip(self.actions.len()).map(|id| {
            let (meaning, context) = (&sites[id], &sites[id].context);
            let action = match meaning.phase {
                Phase::Earlier => return None,
                // The trace notes backward calls, and the notes are used instead: autograd's thread
                // may allocate a moment later.
                Phase::Backward if catalog.has(Capability::Autograd) => return None,
                Phase::Backward => Action::Backward,
                Phase::Optimizer => Action::Optimizes,
                Phase::DataLoader => Action::Fetch,
                _ if context.is_under(Activity::StartsLoader) => Action::StartsLoader,
                _ if context.in_model() => Action::Call,
                _ if context.is_under(Activity::BuildsModel) => Action::Builds,
                // Moving a model loops over its parameters, and that is no loop of the program's.
                _ if context.is_under(Activity::MovesModel) => return None,
                _ => Action::Other,
            };
            Some((meaning.statement?, action))
        });
        self.actions.extend(actions);
        self.counts.statements.resize(sites.statements.len(), StatementCounts::default());
    }

    #[inline(always)]
    pub fn add(&mut self, tables: &Tables, sites: &Sites, time: Time, occurrence: Occurrence) {
        let site = match occurrence {
            Occurrence::Alloc(site) => site,
            Occurrence::Note(note) => return self.note(tables, sites, time, note),
        };
        let Some((statement, action)) = self.actions[site.index()] else { return };
        let (before, noted) =
            (std::mem::replace(&mut self.last_site, site), self.noted_call.take());
        let is_new_call = action == Action::Call
            && (noted.is_some() || self.is_called_again(tables, site, before));
        // Autograd's thread has no stack, so its statement 0 continues whichever came before.
        let goes_on =
            |last: (u32, Action)| last.1 == action && (last.0 == statement || statement == 0);
        if is_new_call
            || (action == Action::Other && site == before)
            || !self.last.is_some_and(goes_on)
        {
            self.visit(tables, sites, noted.unwrap_or(time), site, (statement, action), false);
        }
    }

    /// In a trace that does not note model calls, a new call starts each time that the last call's
    /// first site allocates again.
    #[inline]
    fn is_called_again(&self, tables: &Tables, site: SiteId, before: SiteId) -> bool {
        !self.calls_are_noted
            && site == self.call_site
            && site != before
            && tables.site(site).module != ModuleId::NONE
    }

    fn note(&mut self, tables: &Tables, sites: &Sites, time: Time, note: &Note) {
        let (site, action) = match *note {
            Note::BackwardStart { site, options, .. } if options.accumulates => {
                (site, Action::Backward)
            }
            Note::BackwardStart { site, .. } => (site, Action::Grad),
            Note::OptimizerStart { site } => (site, Action::Optimizes),
            Note::Fetch { site } => (site, Action::Fetch),
            Note::OutOfMemory { site, .. } => (site, Action::RunsOut),
            Note::Step => (SiteId::NONE, Action::Mark),
            Note::ModelCall => return (self.calls_are_noted, self.noted_call) = (true, Some(time)),
            _ => return,
        };
        if let Some(statement) = sites[site].statement {
            self.last_site = SiteId::NONE;
            self.visit(tables, sites, time, site, (statement, action), true);
        }
    }

    #[inline]
    fn visit(
        &mut self,
        tables: &Tables,
        sites: &Sites,
        time: Time,
        site: SiteId,
        (statement, action): (u32, Action),
        is_noted: bool,
    ) {
        let last = self.last.map(|last| (last.0, last.1 == action));
        let (statement, jump) = match last {
            Some((before, _)) if statement == 0 => (before, None),
            Some((before, true)) if before == statement && action == Action::Other => {
                self.counts.statements[statement as usize].repeats += 1;
                (statement, None)
            }
            // A statement that repeats its action has looped. But `optimizer.step(closure)` may
            // repeat any action within one call, so there only a new call counts.
            Some((before, is_same_action)) if before == statement => {
                let loops = if sites[site].context.is_under(Activity::Optimizes) {
                    is_noted && action == Action::Optimizes
                } else {
                    // cuDNN may be refused one workspace after another within one call.
                    is_same_action && action != Action::RunsOut
                };
                (
                    statement,
                    if loops { self.jump(tables, sites, statement, statement) } else { None },
                )
            }
            Some((before, _)) => (statement, self.jump(tables, sites, before, statement)),
            None => (statement, None),
        };
        let site_now = tables.site(site);
        let counts = &mut self.counts.statements[statement as usize];
        counts.actions[action as usize] += 1;
        self.counts.totals[action as usize] += 1;
        if action == Action::Call {
            self.call_site = site;
            counts.calls_with_grad += u64::from(site_now.grad_enabled);
            if counts.last_module.replace(site_now.module) != Some(site_now.module) {
                counts.module_changes += 1;
                counts.modules += u64::from(self.called.insert((statement, site_now.module)));
            }
        }
        self.last = Some((statement, action));
        let (module, grad_enabled) = (site_now.module, site_now.grad_enabled);
        self.waiting.push(Visit { time, statement, action, module, grad_enabled, jump });
    }

    /// Counts the jump between two statements, if there is one.
    #[inline]
    fn jump(&mut self, tables: &Tables, sites: &Sites, before: u32, statement: u32) -> Option<u32> {
        let jump = match self.counts.statements[statement as usize].last_arrival {
            Some((cached, jump)) if cached == before => jump,
            _ => self.look_up(tables, sites, before, statement),
        };
        self.counts.jumps[jump? as usize].1 += 1;
        jump
    }

    #[cold]
    fn look_up(
        &mut self,
        tables: &Tables,
        sites: &Sites,
        before: u32,
        statement: u32,
    ) -> Option<u32> {
        let [from, to] = [before, statement].map(|index| sites.statements[index as usize]);
        let jump = *self.jumps_between.entry((before, statement)).or_insert_with(|| {
            let to_itself = (from == to && to != StackId::NONE).then_some(Jump { to, from });
            let jump = to_itself.or_else(|| Jump::between(tables, from, to))?;
            Some(*self.jump_indexes.entry(jump).or_insert_with(|| {
                self.counts.jumps.push((jump, 0));
                self.counts.jumps.len() as u32 - 1
            }))
        });
        self.counts.statements[statement as usize].last_arrival = Some((before, jump));
        jump
    }
}
