//! The host's memory, beyond tensors.

use crate::{Path, Position, SourceLine, records};

records! {
    /// What the operating system says about the host's memory at one moment.
    #[derive(Copy)]
    pub struct HostReading {
        pub position: Position,
        /// This process's resident memory, as `top` shows it.
        pub resident: u64,
        /// The memory of this process and its children, without mapped files. A shared page counts
        /// once.
        pub used: u64,
        /// The children's part of `used`.
        pub by_workers: u64,
        /// The cgroup's limit, or else the machine's memory.
        pub limit: Option<u64>,
        /// What all processes together use of `/dev/shm`.
        pub shared: u64,
        pub shared_limit: Option<u64>,
    }

    /// What a search found in Python's containers and arrays, apart from the tensors that the trace
    /// has as blocks.
    pub struct HostSearch {
        /// `None` in a DataLoader's worker, which knows only `millis`, the time since the recording
        /// began.
        pub position: Option<Position>,
        pub millis: u64,
        /// The id of a DataLoader's first worker, and how many workers that loader has.
        pub worker: Option<u32>,
        pub workers: u32,
        /// Page-locked bytes that PyTorch has from the driver.
        pub pinned: Option<u64>,
        pub holders: Vec<HostHolder>,
    }

    /// The memory that a DataLoader's first worker shares with no other process.
    #[derive(Copy)]
    pub struct WorkerMemory {
        /// These three are as in the [`HostSearch`] that the worker made at the same time.
        pub millis: u64,
        pub worker: u32,
        pub workers: u32,
        pub private: u64,
    }

    pub struct HostHolder {
        pub path: Path,
        pub writes: Vec<SourceLine>,
        /// An estimate, scaled up from a sample of the container's items.
        pub bytes: u64,
        pub length: Option<u64>,
        pub max_length: Option<u64>,
    }
}
