//! The first stage: what the program is doing at each call site, by the semantics table.

use enumset::EnumSet;
use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::{Activity, Framework, Frameworks, Operator, is_torch};
use whyoom_trace::{
    Capability, Name, OperatorName, Phase, SiteId, StackId, Tables, TextId, records,
};

use crate::catalog::{Catalog, Frame};

/// A place keeps this many of the user's frames inside a model, and as many outside it.
const FRAMES_EACH_SIDE: usize = 2;

records! {
    /// A call site, in the user's terms.
    pub struct Place {
        /// The user's frames, innermost first. A library's frame only if there are none.
        pub frames: Vec<Frame>,
        /// How many of the first `frames` are inside a model's forward pass.
        pub in_model: usize,
        pub module: Name,
        pub op: OperatorName,
        pub phase: Phase,
        /// The frameworks that have a frame in its stack.
        pub frameworks: Frameworks,
        /// A library other than PyTorch lies between the user's line and the allocation. So that
        /// library made the call, and the user's line did not.
        pub is_librarys: bool,
        /// Its stack has no frame of the user's, as on a thread that a library has started.
        pub has_no_own_line: bool,
        /// A metric computes its value for the whole epoch here, and not for one batch.
        pub computes_metric: bool,
    }
}

impl Place {
    pub fn innermost(&self) -> Option<&Frame> {
        self.frames.first()
    }

    /// The line that calls the model, or if there is no model, the innermost line.
    pub fn outside_model(&self) -> Option<&Frame> {
        self.frames.get(self.in_model).or(self.frames.last())
    }
}

/// What a whole stack shows the program to be doing.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Context {
    /// The frame that calls the outermost model, optimizer, loader or constructor. Loops inside
    /// that call are not the program's own, and so are never steps.
    statement: Option<StackId>,
    /// The stack's outermost frame.
    root: StackId,
    /// The outermost frame of the model being called.
    model: Option<StackId>,
    in_optimizer: bool,
    /// In the closure that an optimizer's `step` calls.
    in_closure: bool,
    /// The activity of every frame.
    activities: EnumSet<Activity>,
    frameworks: Frameworks,
}

impl Context {
    /// Whether any frame of the stack has this activity.
    #[inline]
    pub fn is_under(&self, activity: Activity) -> bool {
        self.activities.contains(activity)
    }

    #[inline]
    pub fn in_model(&self) -> bool {
        self.model.is_some()
    }

    /// Whether the stack builds, moves or shards a model, outside any model's forward pass.
    #[inline]
    pub fn builds_model(&self) -> bool {
        let builders = Activity::BuildsModel | Activity::MovesModel | Activity::ShardsParameters;
        !self.in_model() && !self.activities.is_disjoint(builders)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct SiteMeaning {
    pub context: Context,
    /// The phase of the innermost scope: a forward pass in the closure that `optimizer.step` calls
    /// is a forward pass.
    pub phase: Phase,
    pub operator: Operator,
    /// The index of the site's statement in [`Sites::statements`]. `None` for a site on another
    /// thread than the one that runs the program's loop, except in backward.
    pub statement: Option<u32>,
}

impl SiteMeaning {
    /// Whether the site grows by replacing one block with a larger one, as `torch.cat` does.
    pub fn concatenates(&self) -> bool {
        self.operator.concatenates || self.context.is_under(Activity::CollectsPredictions)
    }
}

#[derive(Clone)]
pub struct Sites {
    meanings: Vec<SiteMeaning>,
    /// The distinct statements, starting with the empty stack. A statement is a stack without the
    /// frames inside a model, an optimizer, a loader or a constructor.
    pub statements: Vec<StackId>,
}

impl std::ops::Index<SiteId> for Sites {
    type Output = SiteMeaning;

    #[inline]
    fn index(&self, site: SiteId) -> &SiteMeaning {
        &self.meanings[site.index()]
    }
}

impl Sites {
    pub fn new(catalog: &Catalog) -> Self {
        let (tables, contexts) = (catalog.tables(), contexts(catalog));
        let main = main_thread(tables, &contexts);
        let has_phases = catalog.has(Capability::Autograd);
        let has_backward = tables.sites.iter().any(|site| site.phase == Phase::Backward);
        let has_forward = tables.sites[1..].iter().any(|site| site.phase == Phase::Forward);
        let (mut statements, mut operators) = (vec![StackId::NONE], FxHashMap::default());
        let mut indexes = FxHashMap::from_iter([(StackId::NONE, 0)]);
        let meanings = tables.sites.iter().map(|site| {
            let context = contexts[site.stack.index()];
            let is_main =
                site.stack == StackId::NONE || Some(function_of(tables, context.root)) == main;
            let phase = match site.phase {
                Phase::Optimizer if context.in_closure => Phase::Forward,
                // In a snapshot, a block with no frames is taken to be from autograd's thread. If
                // no block has frames, that says nothing.
                Phase::Backward if !has_phases && !has_forward => Phase::Forward,
                // Autograd's thread does have frames while it recomputes a checkpointed layer.
                Phase::Forward if !has_phases && has_backward && !is_main && context.in_model() => {
                    Phase::Backward
                }
                phase => phase,
            };
            let statement =
                if is_main { context.statement.unwrap_or(site.stack) } else { StackId::NONE };
            let index = *indexes.entry(statement).or_insert_with(|| {
                statements.push(statement);
                statements.len() as u32 - 1
            });
            let operator =
                *operators.entry(site.op).or_insert_with(|| Operator::named(tables.text(site.op)));
            let statement = (is_main || phase == Phase::Backward).then_some(index);
            SiteMeaning { context, phase, operator, statement }
        });
        Sites { meanings: meanings.collect(), statements }
    }

    /// Whether each of the `earlier` sites means the same here.
    pub fn extends(&self, earlier: &Sites) -> bool {
        self.meanings.starts_with(&earlier.meanings)
            && self.statements.starts_with(&earlier.statements)
    }

    pub fn any_under(&self, activity: Activity) -> bool {
        self.meanings.iter().any(|meaning| meaning.context.is_under(activity))
    }

    pub fn frameworks(&self) -> Frameworks {
        self.meanings.iter().map(|meaning| meaning.context.frameworks).sum()
    }

    pub fn place(&self, catalog: &Catalog, id: SiteId) -> Place {
        let SiteMeaning { context, phase, .. } = self[id];
        let all: Vec<StackId> =
            catalog.tables().ancestry(catalog.tables().site(id).stack).collect();
        let model = all.iter().position(|&at| Some(at) == context.model);
        let (inside, outside) = all.split_at(model.map_or(0, |at| at + 1));
        let users = |part: &[StackId], most: usize| -> Vec<Frame> {
            let users = part.iter().filter(|&&at| !catalog.is_library(at));
            users.take(most).map(|&at| catalog.frame(at)).collect()
        };
        let mut frames = users(inside, FRAMES_EACH_SIDE);
        let in_model = frames.len();
        frames.extend(users(outside, 2 * FRAMES_EACH_SIDE - in_model.max(1)));
        let has_no_own_line = frames.is_empty();
        if has_no_own_line {
            frames.extend(all.first().map(|&at| catalog.frame(at)));
        }
        let mut innermost = all.iter().take_while(|&&at| catalog.is_library(at));
        let file = |at: StackId| catalog.tables().text(catalog.tables().frame(at).file);
        Place {
            frameworks: context.frameworks,
            is_librarys: innermost.any(|&at| !is_torch(file(at))),
            computes_metric: context.is_under(Activity::ComputesMetric) && !context.in_model(),
            has_no_own_line,
            frames,
            in_model,
            module: catalog.module(id).into(),
            op: catalog.op(id).into(),
            phase,
        }
    }
}

/// A file and a function's name.
type Function = (TextId, TextId);

/// The function of a stack's innermost frame.
fn function_of(tables: &Tables, stack: StackId) -> Function {
    (tables.frame(stack).file, tables.frame(stack).function)
}

/// The thread that trains, or else calls models from the most sites, or else has the most sites. A
/// trace has no thread ids, so a thread is identified by its outermost function.
fn main_thread(tables: &Tables, contexts: &[Context]) -> Option<Function> {
    let mut weights: FxHashMap<Function, (bool, u64, u64)> = FxHashMap::default();
    for site in tables.sites.iter().filter(|site| site.stack != StackId::NONE) {
        let context = contexts[site.stack.index()];
        let (trains, in_model, all) = weights.entry(function_of(tables, context.root)).or_default();
        *trains |= context.is_under(Activity::Backward) || context.in_optimizer;
        (*in_model, *all) = (*in_model + u64::from(context.in_model()), *all + 1);
    }
    weights.into_iter().max_by_key(|&(thread, weight)| (weight, thread)).map(|(thread, _)| thread)
}

/// The context of each stack. Callers come first in the table, so each context extends its
/// caller's.
fn contexts(catalog: &Catalog) -> Vec<Context> {
    use Activity::*;
    let (tables, by_frame) = (catalog.tables(), catalog.trace.activities());
    let ids = || (1..tables.stacks.len() as u32).map(StackId);
    let activity = |id: StackId| by_frame[tables.stacks[id.index()].frame.index()];
    let call = |id: StackId| (tables.caller(id), function_of(tables, id));
    // By stack: the activities of its own frame and of all that the frame calls.
    let mut below = vec![EnumSet::empty(); tables.stacks.len()];
    for id in ids().rev() {
        let all = below[id.index()] | activity(id);
        below[id.index()] = all;
        below[tables.caller(id).index()] |= all;
    }
    let leads_to = |id: StackId, any: EnumSet<Activity>| !below[id.index()].is_disjoint(any);
    // A `forward` or an `__init__` that trains or fetches batches is the program's own loop,
    // whatever its name.
    let training_calls: FxHashSet<_> =
        ids().filter(|&id| leads_to(id, Backward | Optimizes | Fetches)).map(call).collect();
    let (mut contexts, mut frameworks) = (vec![Context::default()], FxHashMap::default());
    for id in ids() {
        let caller = tables.caller(id);
        let mut context = contexts[caller.index()];
        let activity = match activity(id) {
            CallsModel | Constructs if training_calls.contains(&call(id)) => Other,
            activity => activity,
        };
        match activity {
            CallsModel => context.model = context.model.or(Some(id)),
            Optimizes => (context.in_optimizer, context.in_closure) = (true, false),
            Step if context.in_optimizer => {
                context.in_closure |= leads_to(id, Backward | CallsModel)
            }
            _ => {}
        }
        if activity.hides_loops() {
            context.statement = context.statement.or(Some(caller));
        }
        context.root = if caller == StackId::NONE { id } else { context.root };
        context.activities |= activity;
        let (file, function) = function_of(tables, id);
        let of_frame = || Framework::of_frame(tables.text(file), tables.text(function));
        context.frameworks.extend(*frameworks.entry((file, function)).or_insert_with(of_frame));
        contexts.push(context);
    }
    contexts
}
