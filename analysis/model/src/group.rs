//! A set of blocks, as findings and tables show it.

use whyoom_trace::{Shape, records};

use crate::{breakdown::Role, holders::Holder, sites::Place};

records! {
    /// Several blocks. `bytes` and `blocks` count all of them. The other fields describe the
    /// largest block of the site that has the most bytes among them.
    pub struct Group {
        pub bytes: u64,
        pub blocks: u64,
        pub role: Role,
        pub place: Place,
        pub shape: Shape,
        pub holder: Option<Holder>,
    }
}
