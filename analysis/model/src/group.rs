//! A set of blocks, as findings and tables show it.

use whyoom_trace::{Shape, records};

use crate::{breakdown::Role, holders::Holder, sites::Place};

records! {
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
