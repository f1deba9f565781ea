//! A trace's names and facts, indexed for look-up.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::{
    Ending, Environment, Fact, Graph, ModuleId, NamedTensor, Phase, Role, Search, Site, SiteId,
    StackId, Tables, Trace, is_library,
};

use crate::digest::{Frame, Place};

/// A place keeps this many of the user's frames inside a model, and as many outside it.
const FRAMES_EACH_SIDE: usize = 2;

pub struct Catalog {
    pub trace: Trace,
    pub environment: Environment,
    pub ending: Option<Ending>,
    /// By text id.
    library: Vec<bool>,
    /// By site.
    loading: Vec<bool>,
    sources: FxHashMap<(String, u32), String>,
    modules: FxHashMap<ModuleId, String>,
    /// Numbered modules that have modules inside them, such as `net.blocks.0`.
    blocks: FxHashSet<String>,
}

impl Catalog {
    pub fn new(trace: Trace) -> Self {
        let (mut environment, mut ending, mut sources, mut modules) =
            (Environment::default(), None, FxHashMap::default(), FxHashMap::default());
        for fact in &trace.facts {
            match fact {
                Fact::Environment(found) => environment = found.clone(),
                Fact::End(found) => ending = Some(found.clone()),
                Fact::Source(at) => {
                    drop(sources.insert((at.file.clone(), at.line), at.source.clone()))
                }
                Fact::Module { id, class, name } => {
                    modules.insert(*id, if name.is_empty() { class } else { name }.clone());
                }
                _ => {}
            }
        }
        let blocks =
            modules.values().filter_map(|name| up_to_index(name).filter(|block| block != name));
        let blocks = blocks.map(String::from).collect();
        let library = trace.tables.texts.iter().map(|text| is_library(text)).collect();
        let mut catalog = Catalog {
            trace,
            environment,
            ending,
            library,
            loading: Vec::new(),
            sources,
            modules,
            blocks,
        };
        let loads =
            |site: &Site| catalog.is_under(site.stack, &["_load", "_legacy_load", "load_file"]);
        catalog.loading = catalog.tables().sites.iter().map(loads).collect();
        catalog
    }

    pub fn tables(&self) -> &Tables {
        &self.trace.tables
    }

    pub fn facts<'a, T>(&'a self, pick: impl Fn(&'a Fact) -> Option<T>) -> impl Iterator<Item = T> {
        self.trace.facts.iter().filter_map(pick)
    }

    pub fn searches(&self) -> impl Iterator<Item = &Search> {
        self.facts(|fact| if let Fact::Search(search) = fact { Some(search) } else { None })
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.facts(|fact| if let Fact::Graph(graph) = fact { Some(graph) } else { None })
    }

    pub fn tensors(&self, role: Role) -> impl Iterator<Item = &NamedTensor> {
        self.facts(move |fact| match fact {
            Fact::Tensor(tensor) if tensor.role == role => Some(tensor),
            _ => None,
        })
    }

    pub fn loader_batch_sizes(&self) -> impl Iterator<Item = u64> {
        self.facts(|fact| if let Fact::BatchSize(size) = fact { Some(*size) } else { None })
    }

    pub fn op(&self, site: SiteId) -> &str {
        self.tables().text(self.tables().site(site).op)
    }

    /// The module's name in the program, or its class's, or nothing.
    pub fn module(&self, site: SiteId) -> &str {
        self.modules.get(&self.tables().site(site).module).map_or("", String::as_str)
    }

    /// The model's top-level part: `net.blocks.0.conv` is in `net.blocks.0`, but a single layer
    /// such as `net.features.3` is in `net.features`.
    pub fn outer_module(&self, site: SiteId) -> &str {
        let name = self.module(site);
        let two_parts = name.match_indices('.').nth(1).map_or(name, |(at, _)| &name[..at]);
        up_to_index(name).filter(|block| self.blocks.contains(*block)).unwrap_or(two_parts)
    }

    pub fn function(&self, stack: StackId) -> &str {
        self.tables().text(self.tables().frame(stack).function)
    }

    pub fn is_library(&self, stack: StackId) -> bool {
        self.library[self.tables().frame(stack).file.index()]
    }

    /// Whether a library function with one of these names is on the stack.
    pub fn is_under(&self, stack: StackId, functions: &[&str]) -> bool {
        self.tables()
            .ancestry(stack)
            .any(|at| self.is_library(at) && functions.contains(&self.function(at)))
    }

    pub fn is_in_module(&self, stack: StackId) -> bool {
        self.is_under(stack, &["_call_impl"])
    }

    /// Whether it builds a model or moves one to a device.
    pub fn builds_model(&self, stack: StackId) -> bool {
        let in_constructor = |at: StackId| {
            let file = || self.tables().text(self.tables().frame(at).file).replace('\\', "/");
            self.function(at) == "__init__" && file().contains("torch/nn/modules/")
        };
        self.is_under(stack, &["_apply"]) || self.tables().ancestry(stack).any(in_constructor)
    }

    /// Whether a site reads tensors from a checkpoint.
    pub fn is_loading(&self, site: SiteId) -> bool {
        self.loading[site.index()]
    }

    pub fn frame(&self, stack: StackId) -> Frame {
        let frame = self.tables().frame(stack);
        let file = self.tables().text(frame.file).to_owned();
        let source = self.sources.get(&(file.clone(), frame.line)).cloned().unwrap_or_default();
        Frame { file, line: frame.line, function: self.function(stack).to_owned(), source }
    }

    /// Every frame of a site, innermost first.
    pub fn stack(&self, site: SiteId) -> Vec<Frame> {
        self.tables().ancestry(self.tables().site(site).stack).map(|at| self.frame(at)).collect()
    }

    pub fn place(&self, id: SiteId) -> Place {
        let site = self.tables().site(id);
        let all: Vec<StackId> = self.tables().ancestry(site.stack).collect();
        let model_call =
            all.iter().rposition(|&at| self.is_library(at) && self.function(at) == "_call_impl");
        let (inside, outside) = all.split_at(model_call.unwrap_or(0));
        let users = |part: &[StackId], most: usize| -> Vec<Frame> {
            part.iter()
                .filter(|&&at| !self.is_library(at))
                .take(most)
                .map(|&at| self.frame(at))
                .collect()
        };
        let mut frames = users(inside, FRAMES_EACH_SIDE);
        let in_model = frames.len();
        frames.extend(users(outside, 2 * FRAMES_EACH_SIDE - in_model.max(1)));
        if frames.is_empty() {
            frames.extend(all.first().map(|&at| self.frame(at)));
        }
        let (module, op) = (self.module(id).to_owned(), self.op(id).to_owned());
        Place { frames, in_model, module, op, phase: site.phase }
    }

    pub fn phase(&self, site: SiteId) -> Phase {
        self.tables().site(site).phase
    }
}

/// `net.blocks.0` of `net.blocks.0.conv`.
fn up_to_index(name: &str) -> Option<&str> {
    let mut ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]);
    let is_index = |&end: &usize| {
        name[..end].rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok())
    };
    ends.find(is_index).map(|end| &name[..end])
}
