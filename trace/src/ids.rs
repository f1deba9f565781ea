//! Indexes into a trace's tables.

use serde::{Deserialize, Serialize};

macro_rules! table_id {
    ($(#[$doc:meta] $name:ident),*) => {$(
        #[$doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            /// Entry 0 of every table is implied, and means "none".
            pub const NONE: Self = Self(0);

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

table_id! {
    /// A file, function or operator name.
    TextId,
    /// A place in the program's source.
    FrameId,
    /// A node of the prefix tree of call stacks.
    StackId,
    /// A call site: a stack and what PyTorch was doing there.
    SiteId,
    /// The size, dtype and dimensions of an allocation.
    ShapeId,
    /// An `nn.Module` instance.
    ModuleId
}

/// The number of allocations made before this one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct BlockId(pub u64);

/// The number of events before some moment. It is the trace's clock.
pub type Position = u64;

crate::textless!(SiteId, ShapeId, ModuleId, BlockId);
