//! Lines, holders, and groups of blocks.

use whyoom_trace::{Code, File, Name, OperatorName, Path, Phase, Shape, SourceLine, records};

use super::roles::{Evidence, Role};

records! {
    #[derive(Eq, Hash, PartialOrd, Ord)]
    pub struct Frame {
        pub file: File,
        pub line: u32,
        pub function: Name,
        pub source: Code,
    }

    /// A call site, in the user's terms.
    pub struct Place {
        /// The user's frames, innermost first. A library's frame only if there are none.
        pub frames: Vec<Frame>,
        /// How many of them are inside a model's forward.
        pub in_model: usize,
        pub module: Name,
        pub op: OperatorName,
        pub phase: Phase,
        /// A bit for each [`whyoom_semantics::Framework`] in its stack.
        pub frameworks: u32,
        /// The user's line comes here through another library than PyTorch, which makes the call.
        pub is_librarys: bool,
    }

    pub struct Holder {
        pub path: Path,
        pub through_graph: bool,
        pub writes: Vec<Frame>,
        /// Inferred if it was seen with other blocks of the same site and age, and not with these.
        pub evidence: Evidence,
    }

    /// Some blocks, described by the largest part of them.
    pub struct Group {
        pub bytes: u64,
        pub blocks: u64,
        pub role: Role,
        pub place: Place,
        pub shape: Shape,
        pub holder: Option<Holder>,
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

impl Place {
    pub fn innermost(&self) -> Option<&Frame> {
        self.frames.first()
    }

    /// The line that calls the model, or if there is no model, the innermost line.
    pub fn outside_model(&self) -> Option<&Frame> {
        self.frames.get(self.in_model).or(self.frames.last())
    }
}

impl Holder {
    pub(crate) fn new(
        holder: &whyoom_trace::Holder,
        through_graph: bool,
        evidence: Evidence,
    ) -> Self {
        Holder { through_graph, evidence, ..Holder::written_at(&holder.path, &holder.writes) }
    }

    pub(crate) fn written_at(path: &Path, writes: &[SourceLine]) -> Self {
        let writes = writes.iter().take(3).map(Frame::from).collect();
        Holder { path: path.clone(), writes, ..Holder::default() }
    }

    /// Whether the user's own code sets it. Nobody can `del` a library's local.
    pub fn is_users(&self) -> bool {
        !self.writes.is_empty()
    }
}
