//! The tables that events point into. Entries are only ever appended.

use std::fmt;

use enumset::EnumSetType;
use serde::{Deserialize, Serialize};

use crate::{
    Device, Error, FrameId, ModuleId, Result, ShapeId, SiteId, StackId, TextId, limits, open_enum,
};

open_enum! {
    /// The innermost of these scopes that a block was allocated in.
    #[derive(EnumSetType)]
    #[enumset(no_super_impls)]
    pub enum Phase {
        /// The program's own code: set-up, forward passes, metrics.
        Forward,
        Backward,
        Optimizer,
        DataLoader,
        /// Allocated before the recording began.
        Earlier,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: TextId,
    pub function: TextId,
    pub line: u32,
    /// A number that rises as the function runs, and falls where it loops: the bytecode offset, or
    /// else the line.
    pub order: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    pub caller: StackId,
    pub frame: FrameId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub stack: StackId,
    pub device: Device,
    pub stream: u64,
    pub phase: Phase,
    pub grad_enabled: bool,
    /// The innermost module being called.
    pub module: ModuleId,
    /// The operator, or in backward the node. A later [`crate::Fact::SiteOp`] may supply it.
    pub op: TextId,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub requested: u64,
    /// `None` for scratch memory that is no tensor, and where the source has no shapes.
    pub dims: Option<Vec<u64>>,
    pub dtype: Dtype,
}

/// A `c10::ScalarType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dtype(pub u8);

const DTYPE_NAMES: [&str; 16] = [
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "bool",
    "qint8",
    "quint8",
    "qint32",
    "bfloat16",
];

impl Dtype {
    pub const UNKNOWN: Self = Self(255);
    pub const UINT8: Self = Self(0);
    pub const FLOAT16: Self = Self(5);
    pub const BFLOAT16: Self = Self(15);
    pub const FLOAT32: Self = Self(6);
    pub const FLOAT64: Self = Self(7);

    pub fn named(name: &str) -> Self {
        DTYPE_NAMES
            .iter()
            .position(|&known| known == name)
            .map_or(Self::UNKNOWN, |at| Self(at as u8))
    }

    /// The size of one element.
    pub fn bytes(self) -> Option<u64> {
        [1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2].get(self.0 as usize).copied()
    }

    pub fn is_floating(self) -> bool {
        matches!(self, Self::FLOAT16 | Self::BFLOAT16 | Self::FLOAT32 | Self::FLOAT64)
    }

    /// Whether it is float16 or bfloat16.
    pub fn is_half(self) -> bool {
        self.is_floating() && self.bytes() == Some(2)
    }

    pub fn name(self) -> Option<&'static str> {
        DTYPE_NAMES.get(self.0 as usize).copied()
    }
}

impl Default for Dtype {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl Shape {
    /// The number of elements, or 0 if the dimensions are not known.
    pub fn elements(&self) -> u64 {
        let product = |dims: &Vec<u64>| dims.iter().fold(1u64, |all, &dim| all.saturating_mul(dim));
        self.dims.as_ref().map_or(0, product)
    }

    /// A coarse shape for a full table: it has one dimension, and only the five highest bits of the
    /// size.
    pub(crate) fn rounded_down(self) -> Self {
        let dropped = self.requested.max(1).ilog2().saturating_sub(4);
        let requested = self.requested >> dropped << dropped;
        let dims = self.dims.map(|_| vec![requested / self.dtype.bytes().unwrap_or(1)]);
        Shape { requested, dims, dtype: self.dtype }
    }
}

/// As PyTorch's users write it: `float32[8, 3, 224, 224]`. Empty for a block with no shape.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.dims {
            Some(dims) => write!(f, "{}{dims:?}", self.dtype.name().unwrap_or_default()),
            None => Ok(()),
        }
    }
}

/// Table entries: all of a trace's, or those that one section adds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    pub texts: Vec<String>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    pub sites: Vec<Site>,
    pub shapes: Vec<Shape>,
}

impl Tables {
    /// Tables that hold only their implied entry 0.
    pub(crate) fn implied() -> Self {
        Tables {
            texts: vec![String::new()],
            frames: vec![Frame::default()],
            stacks: vec![Stack::default()],
            sites: vec![Site::default()],
            shapes: vec![Shape::default()],
        }
    }

    pub(crate) fn without_implied(&self) -> Self {
        Tables {
            texts: self.texts[1..].to_vec(),
            frames: self.frames[1..].to_vec(),
            stacks: self.stacks[1..].to_vec(),
            sites: self.sites[1..].to_vec(),
            shapes: self.shapes[1..].to_vec(),
        }
    }

    pub(crate) fn halves(mut self) -> [Self; 2] {
        let later = Tables {
            texts: self.texts.split_off(self.texts.len() / 2),
            frames: self.frames.split_off(self.frames.len() / 2),
            stacks: self.stacks.split_off(self.stacks.len() / 2),
            sites: self.sites.split_off(self.sites.len() / 2),
            shapes: self.shapes.split_off(self.shapes.len() / 2),
        };
        [self, later]
    }

    pub(crate) fn longest(&self) -> usize {
        let Tables { texts, frames, stacks, sites, shapes } = self;
        texts.len().max(frames.len()).max(stacks.len()).max(sites.len()).max(shapes.len())
    }

    pub(crate) fn append(&mut self, more: Tables) -> Result<()> {
        self.texts.extend(more.texts);
        self.frames.extend(more.frames);
        self.stacks.extend(more.stacks);
        self.sites.extend(more.sites);
        self.shapes.extend(more.shapes);
        if self.longest() > limits::TABLE_ENTRIES {
            return Err(limits::too_many("entries in a table", limits::TABLE_ENTRIES));
        }
        Ok(())
    }

    /// Checks every index once, so that nothing after it has to.
    pub(crate) fn validate(&self) -> Result<()> {
        if self.texts.iter().any(|text| text.len() > limits::TEXT_BYTES) {
            return Err(limits::too_large("a name", limits::TEXT_BYTES));
        }
        let text = |id: TextId| id.index() < self.texts.len();
        let mut depths = vec![0];
        for stack in &self.stacks[1..] {
            let Some(&depth) = depths.get(stack.caller.index()) else {
                return Err(Error::Damaged("a stack comes before its caller"));
            };
            if depth >= limits::STACK_DEPTH {
                return Err(limits::too_many("frames in a stack", limits::STACK_DEPTH));
            }
            depths.push(depth + 1);
        }
        let sound = self.frames.iter().all(|frame| text(frame.file) && text(frame.function))
            && self.stacks.iter().all(|stack| stack.frame.index() < self.frames.len())
            && self
                .sites
                .iter()
                .all(|site| site.stack.index() < self.stacks.len() && text(site.op))
            && self.shapes.iter().all(|shape| {
                let dims = shape.dims.as_deref().unwrap_or_default();
                shape.requested <= limits::SIZE && dims.len() <= limits::DIMENSIONS
            });
        if sound { Ok(()) } else { Err(Error::Damaged("a table entry is out of range")) }
    }

    pub fn text(&self, id: TextId) -> &str {
        &self.texts[id.index()]
    }

    #[inline]
    pub fn site(&self, id: SiteId) -> &Site {
        &self.sites[id.index()]
    }

    #[inline]
    pub fn shape(&self, id: ShapeId) -> &Shape {
        &self.shapes[id.index()]
    }

    pub fn caller(&self, id: StackId) -> StackId {
        self.stacks[id.index()].caller
    }

    /// The innermost frame of a stack.
    pub fn frame(&self, id: StackId) -> &Frame {
        &self.frames[self.stacks[id.index()].frame.index()]
    }

    /// A stack and each of its callers, innermost first.
    pub fn ancestry(&self, id: StackId) -> impl Iterator<Item = StackId> {
        std::iter::successors(Some(id), |&id| Some(self.caller(id)))
            .take_while(|&id| id != StackId::NONE)
    }
}

crate::textless!(Shape, Dtype);
