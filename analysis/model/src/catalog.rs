//! A trace's names and facts, indexed for look-up.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_semantics::is_library;
use whyoom_trace::{
    Capability, Code, End, Ending, Environment, Fact, File, ModuleId, Name, NamedTensor, SiteId,
    SourceLine, StackId, Tables, TensorKind, Trace, records,
};

records! {
    /// A line of the program, with its function and its source text.
    #[derive(Eq, Hash, PartialOrd, Ord)]
    pub struct Frame {
        pub file: File,
        pub line: u32,
        pub function: Name,
        pub source: Code,
    }
}

impl Frame {
    /// Such as `train.py:12`.
    pub fn label(&self) -> String {
        format!("{}:{}", self.file.rsplit(['/', '\\']).next().unwrap_or_default(), self.line)
    }

    pub fn is_same_line(&self, other: &Frame) -> bool {
        (&self.file, self.line) == (&other.file, other.line)
    }
}

impl From<&SourceLine> for Frame {
    fn from(at: &SourceLine) -> Self {
        Frame {
            file: at.file.clone(),
            line: at.line,
            source: at.source.clone(),
            ..Frame::default()
        }
    }
}

/// The facts of one kind: `facts!(catalog, Search)`.
#[macro_export]
macro_rules! facts {
    ($catalog:expr, $kind:ident) => {
        $catalog.trace.facts.iter().filter_map(|fact| match fact {
            whyoom_trace::Fact::$kind(found) => Some(found),
            _ => None,
        })
    };
}

pub struct Catalog {
    pub trace: Trace,
    pub environment: Environment,
    pub end: Option<End>,
    /// The trace is being followed, and its program is still writing it.
    pub is_running: bool,
    /// By text id: whether that text is the path of a library's file.
    library: Vec<bool>,
    /// The names of the functions in the user's own files.
    users_functions: FxHashSet<String>,
    sources: FxHashMap<(String, u32), Code>,
    modules: FxHashMap<ModuleId, String>,
    /// The model's layers: numbered modules that have modules inside them, such as `net.blocks.0`.
    layers: FxHashSet<String>,
}

impl Catalog {
    pub fn new(mut trace: Trace) -> Self {
        name_cells(&mut trace);
        let (mut environment, mut end) = (Environment::default(), None);
        let (mut sources, mut modules) = (FxHashMap::default(), FxHashMap::default());
        for fact in &trace.facts {
            match fact {
                Fact::Environment(found) => environment = found.clone(),
                Fact::AllocatorSettings(found) => environment.allocator_settings = found.clone(),
                // A run may turn out to have failed after it wrote `Finished`. The correction is
                // appended to the file but read first, so `Finished` must not replace it.
                Fact::End(found) if found.ending == Ending::Finished && end.is_some() => {}
                Fact::End(found) => end = Some(found.clone()),
                Fact::Source(at) => {
                    sources.insert((at.file.to_string(), at.line), at.source.clone());
                }
                Fact::Module(module) => {
                    let name = if module.name.is_empty() { &module.class } else { &module.name };
                    modules.insert(module.id, name.to_string());
                }
                _ => {}
            }
        }
        let layers =
            modules.values().filter_map(|name| up_to_index(name).filter(|layer| layer != name));
        let layers = layers.map(String::from).collect();
        let library: Vec<bool> = trace.tables.texts.iter().map(|text| is_library(text)).collect();
        let users = trace.tables.frames.iter().filter(|frame| !library[frame.file.index()]);
        let users: FxHashSet<_> = users.map(|frame| frame.function).collect();
        let users_functions =
            users.into_iter().map(|name| trace.tables.text(name).into()).collect();
        Catalog {
            trace,
            environment,
            end,
            is_running: false,
            library,
            users_functions,
            sources,
            modules,
            layers,
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.trace.tables
    }

    pub fn has(&self, capability: Capability) -> bool {
        self.environment.has(capability)
    }

    pub fn ended(&self, ending: Ending) -> bool {
        self.end.as_ref().is_some_and(|end| end.ending == ending)
    }

    /// Whether the trace is from `whyoom.now()`: one moment, with no history.
    pub fn is_moment(&self) -> bool {
        facts!(self, Search).any(|search| search.occasion == whyoom_trace::Occasion::Now)
    }

    pub fn site_ids(&self) -> impl Iterator<Item = SiteId> + Clone + use<> {
        (0..self.tables().sites.len() as u32).map(SiteId)
    }

    pub fn parameters(&self) -> impl Iterator<Item = &NamedTensor> {
        facts!(self, Tensor).filter(|tensor| tensor.kind.is_parameter())
    }

    /// The dimensions of sampled inputs of models. Version 1 has them as tensors, without calls.
    pub fn input_dims(&self) -> impl Iterator<Item = &Vec<u64>> {
        let named = facts!(self, Tensor).filter(|tensor| tensor.kind == TensorKind::Input);
        let called = facts!(self, Call).flat_map(|call| &call.inputs).map(|input| &input.dims);
        named.map(|tensor| &tensor.dims).chain(called).filter(|dims| !dims.is_empty())
    }

    pub fn op(&self, site: SiteId) -> &str {
        self.tables().text(self.tables().site(site).op)
    }

    /// The name that the program gives the site's module, or else its class. Empty outside any
    /// module.
    pub fn module(&self, site: SiteId) -> &str {
        self.modules.get(&self.tables().site(site).module).map_or("", String::as_str)
    }

    /// Each module that has allocated, with its name as [`Catalog::module`] gives it.
    pub fn module_names(&self) -> impl Iterator<Item = (ModuleId, &str)> {
        let all = self.modules.iter().map(|(&id, name)| (id, name.as_str()));
        all.filter(|(_, name)| !name.is_empty())
    }

    /// The model's top-level part: `net.blocks.0.conv` is in `net.blocks.0`, but a single layer
    /// such as `net.features.3` is in `net.features`.
    pub fn outer_module(&self, site: SiteId) -> &str {
        let name = self.module(site);
        let two_parts = name.match_indices('.').nth(1).map_or(name, |(at, _)| &name[..at]);
        up_to_index(name).filter(|layer| self.layers.contains(*layer)).unwrap_or(two_parts)
    }

    /// Whether the site is in a numbered module that has modules inside it, such as `net.blocks.0`.
    pub fn is_in_layer(&self, site: SiteId) -> bool {
        up_to_index(self.module(site)).is_some_and(|layer| self.layers.contains(layer))
    }

    pub fn function(&self, stack: StackId) -> &str {
        self.tables().text(self.tables().frame(stack).function)
    }

    pub fn is_library(&self, stack: StackId) -> bool {
        self.library[self.tables().frame(stack).file.index()]
    }

    pub fn is_users_function(&self, name: &str) -> bool {
        self.users_functions.contains(name)
    }

    pub fn frame(&self, stack: StackId) -> Frame {
        let frame = self.tables().frame(stack);
        let file = self.tables().text(frame.file);
        let source = self.sources.get(&(file.into(), frame.line)).cloned().unwrap_or_default();
        Frame { file: file.into(), line: frame.line, function: self.function(stack).into(), source }
    }

    /// Every frame of a site, innermost first.
    pub fn stack(&self, site: SiteId) -> Vec<Frame> {
        let stack = self.tables().sites.get(site.index()).map_or(StackId::NONE, |site| site.stack);
        self.tables().ancestry(stack).map(|at| self.frame(at)).collect()
    }
}

/// A notebook compiles each cell as a file with a made-up name. Its user knows it as `In[3]`.
fn name_cells(trace: &mut Trace) {
    let cells = trace.facts.iter().filter_map(|fact| match fact {
        Fact::Cell(cell) => Some((cell.file.to_string(), format!("Cell In[{}]", cell.number))),
        _ => None,
    });
    let cells: FxHashMap<String, String> = cells.collect();
    let rename =
        |file: &mut String| cells.get(file).into_iter().for_each(|name| file.clone_from(name));
    trace.tables.texts.iter_mut().for_each(rename);
    for fact in &mut trace.facts {
        let lines: Vec<&mut SourceLine> = match fact {
            Fact::Source(line) => vec![line],
            Fact::Search(it) => it.holders.iter_mut().flat_map(|one| &mut one.writes).collect(),
            Fact::SyncSwitches(it) => it.lines.iter_mut().collect(),
            Fact::HostSearch(it) | Fact::HostGarbage(it) => {
                it.holders.iter_mut().flat_map(|one| &mut one.writes).collect()
            }
            Fact::Unoptimized(it) => it.writes.iter_mut().collect(),
            Fact::Checkpointing(it) => it.lines.iter_mut().collect(),
            _ => Vec::new(),
        };
        lines.into_iter().for_each(|line| rename(&mut line.file.0));
    }
}

/// A module's name up to its first numeric part: `net.blocks.0` for `net.blocks.0.conv`.
pub fn up_to_index(name: &str) -> Option<&str> {
    let mut ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]);
    let is_index = |&end: &usize| {
        name[..end].rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok())
    };
    ends.find(is_index).map(|end| &name[..end])
}
