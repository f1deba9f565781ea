//! What the sandbox saw of a rehearsal.

use crate::{Secret, open_enum, records};

open_enum! {
    pub enum Confinement {
        Unknown,
        /// `--no-sandbox`.
        None,
        /// Every folder was under a copy-on-write layer.
        Overlay,
        /// Writes outside a scratch copy were denied.
        ScratchCopy,
    }
}

records! {
    pub struct Sandbox {
        pub confinement: Confinement,
        /// `--network`.
        pub had_network: bool,
        /// Files whose changes were discarded.
        pub written: Listing,
        pub removed: Listing,
        pub denied: Listing,
        /// Addresses with their ports, and requests to the Hub.
        pub unreachable: Listing,
        pub refused_uploads: Listing,
        /// The program was stopped, since the disk was nearly full.
        pub filled_disk: bool,
        /// The command ended while processes that it had started were running.
        pub left_processes: bool,
    }

    /// How many things of one kind there were, and the names of the first few. In a shared trace,
    /// the names are empty.
    pub struct Listing {
        pub count: u64,
        pub first: Vec<Secret>,
    }
}

impl Sandbox {
    pub(crate) fn listings(&self) -> [&Listing; 5] {
        [&self.written, &self.removed, &self.denied, &self.unreachable, &self.refused_uploads]
    }
}
