//! The host's memory, beyond tensors.

use crate::{Path, Position, SourceLine, records};

records! {
    #[derive(Copy)]
    pub struct HostReading {
        pub position: Position,
        /// This process's, as `top` shows it.
        pub resident: u64,
        /// This process's and its children's, without mapped files. A shared page counts once.
        pub used: u64,
        /// The children's part of that.
        pub by_workers: u64,
        /// The cgroup's, or else the machine's.
        pub limit: Option<u64>,
        /// Of `/dev/shm`, by all processes.
        pub shared: u64,
        pub shared_limit: Option<u64>,
    }

    /// What a search found in Python's containers and arrays, beside recorded blocks.
    pub struct HostSearch {
        /// A worker knows only the time since the recording began.
        pub position: Option<Position>,
        pub millis: u64,
        /// The id of a DataLoader's first worker, and how many workers that loader has.
        pub worker: Option<u32>,
        pub workers: u32,
        /// Page-locked bytes that PyTorch has from the driver.
        pub pinned: Option<u64>,
        pub holders: Vec<HostHolder>,
    }

    pub struct HostHolder {
        pub path: Path,
        pub writes: Vec<SourceLine>,
        /// Scaled up from a sample of its items.
        pub bytes: u64,
        pub length: Option<u64>,
        pub max_length: Option<u64>,
    }
}
