//! Which variables hold which blocks.

use serde::{Deserialize, Serialize};

use crate::{BlockId, Censor, Code, File, Name, Position, Redact, SiteId, open_enum, records};

open_enum! {
    /// Why a search for holders ran.
    pub enum Occasion {
        Schedule,
        Peak,
        Backward,
        Collection,
        OutOfMemory,
        End,
        /// `whyoom.now()`: the whole trace is this one moment.
        Now,
    }

    /// What a tensor was seen to be.
    pub enum TensorKind {
        Other,
        Parameter,
        Buffer,
        Gradient,
        OptimizerState,
        /// An argument of the outermost module call.
        Input,
        FrozenParameter,
        ShardedParameter,
        QuantisedParameter,
    }

    /// One part of a [`Path`]. The examples show it with the name `x`.
    pub enum Link {
        /// `.x`
        Attribute,
        /// A global variable, a Python module or a class at the start: `x`
        Root,
        /// `['x']`
        Key,
        /// Every item of a container: `[*]`
        Items,
        /// What a method yields, or a function itself at the start: `.x()`
        Call,
        /// A variable of the function before it: `: x`
        Local,
        /// ` closure: x`
        Closure,
        /// A frame that a generator keeps, or in version 1 a traceback: ` → x()`
        Frame,
        /// The default value of an argument: `(): x`
        Default,
        /// The attribute through which garbage refers to itself: ` (cycle: x)`
        Cycle,
        /// A frame that an exception has ended, and its traceback keeps: ` → x()`
        Raised,
        /// A notebook's stored result, at the start: `Out[x]`
        Output,
        /// A function that only autograd refers to, at the start: `hook(x)`
        Hook,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Part {
    pub link: Link,
    pub name: Name,
}

impl Redact for Part {
    fn redact(&mut self, censor: &mut dyn Censor) {
        match self.link {
            Link::Key => self.name.0 = censor.key(&self.name),
            _ => self.name.redact(censor),
        }
    }
}

records! {
    /// The way from a variable to a tensor.
    #[derive(Eq, Hash, PartialOrd, Ord)]
    pub struct Path {
        pub parts: Vec<Part>,
    }

    #[derive(Eq)]
    pub struct SourceLine {
        pub file: File,
        pub line: u32,
        pub source: Code,
    }

    /// One search from the program's variables: what held which blocks at one moment.
    pub struct Search {
        pub position: Position,
        pub occasion: Occasion,
        /// False if the time budget ran out first.
        pub finished: bool,
        pub holders: Vec<Holder>,
    }

    /// One path from a variable, and the tensors at its end.
    pub struct Holder {
        pub path: Path,
        pub kind: TensorKind,
        /// No variable reaches the tensors: they are in a reference cycle, and wait for the garbage
        /// collector.
        pub unreachable: bool,
        pub tensors: u64,
        /// The bytes of those tensors' own elements. For views, that is less than the storage that
        /// they keep alive.
        pub visible_bytes: u64,
        /// The length of the container on the path, and its `maxlen` if it has one. In a
        /// search of [`Occasion::Now`], a tuple has 0 for that.
        pub length: Option<u64>,
        pub max_length: Option<u64>,
        /// The autograd nodes that its tensors keep alive. A node that several holders reach counts
        /// for the one with the oldest tensor.
        pub nodes: u64,
        /// Backward calls since the oldest of those nodes was made.
        pub backwards_since: u32,
        pub blocks: Vec<Held>,
        /// Lines that write to it, likeliest first.
        pub writes: Vec<SourceLine>,
        /// In the source code, its value flows into a backward call.
        pub feeds_backward: bool,
        /// Other variables that keep some of the same blocks. [`Occasion::Now`] looks for
        /// all of them, and other searches only for the other names of a model or an optimizer.
        pub others: Vec<Path>,
    }

    /// The blocks of one site that a holder keeps alive.
    pub struct Held {
        pub site: SiteId,
        /// The blocks are saved in the graph of the holder's tensors, and are not those tensors'
        /// own.
        pub through_graph: bool,
        pub count: u64,
        pub bytes: u64,
        /// The age of the oldest block, as the number of allocations made since.
        pub age: u64,
        /// Empty in a trace of version 1.
        pub ids: BlockIds,
    }

    /// Ids in ascending order. Each is stored as its distance from the one before, which takes
    /// fewer bytes.
    pub struct BlockIds {
        pub gaps: Vec<u64>,
    }
}

impl BlockIds {
    pub fn iter(&self) -> impl Iterator<Item = BlockId> {
        self.gaps.iter().scan(0u64, |id, &gap| {
            *id = id.saturating_add(gap);
            Some(BlockId(*id))
        })
    }
}

impl FromIterator<BlockId> for BlockIds {
    fn from_iter<I: IntoIterator<Item = BlockId>>(ids: I) -> Self {
        let mut ids: Vec<u64> = ids.into_iter().map(|id| id.0).collect();
        ids.sort_unstable();
        let mut last = 0;
        BlockIds { gaps: ids.into_iter().map(|id| id - std::mem::replace(&mut last, id)).collect() }
    }
}

impl Path {
    pub fn new<'a>(parts: impl IntoIterator<Item = (Link, &'a str)>) -> Self {
        let part = |(link, name): (Link, &str)| Part { link, name: name.into() };
        Path { parts: parts.into_iter().map(part).collect() }
    }

    /// The path up to and including its first `[*]`, or the whole path if it has none.
    pub fn container(&self) -> &[Part] {
        self.parts.split_inclusive(|part| part.link == Link::Items).next().unwrap_or_default()
    }

    pub fn has(&self, link: Link) -> bool {
        self.parts.iter().any(|part| part.link == link)
    }

    /// The name, if it is a plain local or global variable.
    pub fn variable(&self) -> Option<&str> {
        match &self.parts[..] {
            [Part { link: Link::Root, name }] | [_, Part { link: Link::Local, name }] => Some(name),
            _ => None,
        }
    }
}

impl TensorKind {
    pub fn is_parameter(self) -> bool {
        use TensorKind::*;
        matches!(self, Parameter | FrozenParameter | ShardedParameter | QuantisedParameter)
    }
}
