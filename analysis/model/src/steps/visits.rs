//! Reduces a trace to the statements that its main thread runs, and counts them and their jumps.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::Activity;
use whyoom_trace::{Capability, ModuleId, Note, Occurrence, Phase, SiteId, StackId, Tables, Time};

use super::jump::Jump;
use crate::{catalog::Catalog, sites::Sites};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Deed {
    Other,
    Call,
    Fetch,
    StartsLoader,
    Builds,
    Backward,
    Grad,
    Optimizes,
    /// The program says that a step starts.
    Mark,
    RunsOut,
}

impl Deed {
    const COUNT: usize = Deed::RunsOut as usize + 1;
}

#[derive(Clone, Copy)]
pub struct Visit {
    pub time: Time,
    pub statement: u32,
    pub deed: Deed,
    /// The module that a call reaches first, which tells one layer from the next.
    pub module: ModuleId,
    pub grad_enabled: bool,
    /// The jump that led here, as an index in [`Counts::jumps`].
    pub jump: Option<u32>,
}

#[derive(Clone, Default)]
pub struct StatementCounts {
    deeds: [u64; Deed::COUNT],
    /// Visits straight after itself, with nothing to tell a loop from one operator's two blocks.
    pub repeats: u64,
    pub calls_with_grad: u64,
    /// Calls of another module than the last, and how many modules there are.
    pub module_changes: u64,
    pub modules: u64,
    last_module: Option<ModuleId>,
    /// The last statement before it and the jump between them, which is nearly always the next.
    usual: Option<(u32, Option<u32>)>,
}

impl StatementCounts {
    pub fn of(&self, deed: Deed) -> u64 {
        self.deeds[deed as usize]
    }
}

#[derive(Default)]
pub struct Counts {
    pub statements: Vec<StatementCounts>,
    pub jumps: Vec<(Jump, u64)>,
    totals: [u64; Deed::COUNT],
}

impl Counts {
    pub fn has(&self, deed: Deed) -> bool {
        self.totals[deed as usize] > 0
    }
}

pub struct Visits<'a> {
    pub waiting: Vec<Visit>,
    pub counts: Counts,
    tables: &'a Tables,
    sites: &'a Sites,
    /// By site: what an allocation there shows, if anything.
    deeds: Vec<Option<(u32, Deed)>>,
    last: Option<(u32, Deed)>,
    last_site: SiteId,
    /// The first site of the model call in progress.
    call_site: SiteId,
    calls_are_noted: bool,
    /// When the call was noted that the next allocation belongs to.
    noted_call: Option<Time>,
    jumps_between: FxHashMap<(u32, u32), Option<u32>>,
    jump_indexes: FxHashMap<Jump, u32>,
    called: FxHashSet<(u32, ModuleId)>,
}

impl<'a> Visits<'a> {
    pub fn new(catalog: &'a Catalog, sites: &'a Sites) -> Self {
        let deeds = catalog.site_ids().map(|id| {
            let (meaning, context) = (&sites[id], &sites[id].context);
            let deed = match meaning.phase {
                Phase::Earlier => return None,
                // The call is noted, and autograd's thread may allocate a moment later.
                Phase::Backward if catalog.has(Capability::Autograd) => return None,
                Phase::Backward => Deed::Backward,
                Phase::Optimizer => Deed::Optimizes,
                Phase::DataLoader => Deed::Fetch,
                _ if context.is_under(Activity::StartsLoader) => Deed::StartsLoader,
                _ if context.in_model() => Deed::Call,
                _ if context.is_under(Activity::BuildsModel) => Deed::Builds,
                // It goes round once for each parameter, and is no loop of the program's.
                _ if context.is_under(Activity::MovesModel) => return None,
                _ => Deed::Other,
            };
            Some((meaning.statement?, deed))
        });
        let statements = vec![StatementCounts::default(); sites.statements.len()];
        Visits {
            waiting: Vec::new(),
            counts: Counts { statements, ..Counts::default() },
            tables: catalog.tables(),
            sites,
            deeds: deeds.collect(),
            last: None,
            last_site: SiteId::NONE,
            call_site: SiteId::NONE,
            calls_are_noted: false,
            noted_call: None,
            jumps_between: FxHashMap::default(),
            jump_indexes: FxHashMap::default(),
            called: FxHashSet::default(),
        }
    }

    #[inline(always)]
    pub fn add(&mut self, time: Time, occurrence: Occurrence) {
        let site = match occurrence {
            Occurrence::Alloc(site) => site,
            Occurrence::Note(note) => return self.note(time, note),
        };
        let Some((statement, deed)) = self.deeds[site.index()] else { return };
        let (before, noted) =
            (std::mem::replace(&mut self.last_site, site), self.noted_call.take());
        let is_new_call =
            deed == Deed::Call && (noted.is_some() || self.is_called_again(site, before));
        // Autograd's thread shows no statement.
        let goes_on = |last: (u32, Deed)| last.1 == deed && (last.0 == statement || statement == 0);
        if is_new_call || (deed == Deed::Other && site == before) || !self.last.is_some_and(goes_on)
        {
            self.visit(noted.unwrap_or(time), site, statement, deed, false);
        }
    }

    /// Where calls are not noted, one starts each time that its first module allocates again.
    #[inline]
    fn is_called_again(&self, site: SiteId, before: SiteId) -> bool {
        !self.calls_are_noted
            && site == self.call_site
            && site != before
            && self.tables.site(site).module != ModuleId::NONE
    }

    fn note(&mut self, time: Time, note: &Note) {
        let (site, deed) = match *note {
            Note::BackwardStart { site, options, .. } if options.accumulates => {
                (site, Deed::Backward)
            }
            Note::BackwardStart { site, .. } => (site, Deed::Grad),
            Note::OptimizerStart { site } => (site, Deed::Optimizes),
            Note::Fetch { site } => (site, Deed::Fetch),
            Note::OutOfMemory { site, .. } => (site, Deed::RunsOut),
            Note::Step => (SiteId::NONE, Deed::Mark),
            Note::ModelCall => return (self.calls_are_noted, self.noted_call) = (true, Some(time)),
            _ => return,
        };
        if let Some(statement) = self.sites[site].statement {
            self.last_site = SiteId::NONE;
            self.visit(time, site, statement, deed, true);
        }
    }

    #[inline]
    fn visit(&mut self, time: Time, site: SiteId, statement: u32, deed: Deed, is_noted: bool) {
        let last = self.last.map(|last| (last.0, last.1 == deed));
        let (statement, jump) = match last {
            Some((before, _)) if statement == 0 => (before, None),
            Some((before, true)) if before == statement && deed == Deed::Other => {
                self.counts.statements[statement as usize].repeats += 1;
                (statement, None)
            }
            // `optimizer.step(closure)` is one statement with several deeds, and its own loop.
            Some((before, is_same_deed)) if before == statement => {
                let loops = if self.sites[site].context.is_under(Activity::Optimizes) {
                    is_noted && deed == Deed::Optimizes
                } else {
                    is_same_deed
                };
                (statement, if loops { self.jump(statement, statement) } else { None })
            }
            Some((before, _)) => (statement, self.jump(before, statement)),
            None => (statement, None),
        };
        let site_now = self.tables.site(site);
        let counts = &mut self.counts.statements[statement as usize];
        counts.deeds[deed as usize] += 1;
        self.counts.totals[deed as usize] += 1;
        if deed == Deed::Call {
            self.call_site = site;
            counts.calls_with_grad += u64::from(site_now.grad_enabled);
            if counts.last_module.replace(site_now.module) != Some(site_now.module) {
                counts.module_changes += 1;
                counts.modules += u64::from(self.called.insert((statement, site_now.module)));
            }
        }
        self.last = Some((statement, deed));
        let (module, grad_enabled) = (site_now.module, site_now.grad_enabled);
        self.waiting.push(Visit { time, statement, deed, module, grad_enabled, jump });
    }

    /// Counts the jump between two statements, if there is one.
    #[inline]
    fn jump(&mut self, before: u32, statement: u32) -> Option<u32> {
        let jump = match self.counts.statements[statement as usize].usual {
            Some((usual, jump)) if usual == before => jump,
            _ => self.look_up(before, statement),
        };
        self.counts.jumps[jump? as usize].1 += 1;
        jump
    }

    #[cold]
    fn look_up(&mut self, before: u32, statement: u32) -> Option<u32> {
        let [from, to] = [before, statement].map(|index| self.sites.statements[index as usize]);
        let jump = *self.jumps_between.entry((before, statement)).or_insert_with(|| {
            let to_itself = (from == to && to != StackId::NONE).then_some(Jump { to, from });
            let jump = to_itself.or_else(|| Jump::between(self.tables, from, to))?;
            Some(*self.jump_indexes.entry(jump).or_insert_with(|| {
                self.counts.jumps.push((jump, 0));
                self.counts.jumps.len() as u32 - 1
            }))
        });
        self.counts.statements[statement as usize].usual = Some((before, jump));
        jump
    }
}
