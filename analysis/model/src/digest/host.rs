//! The host's memory, beyond tensors.

use whyoom_trace::{HostReading, records};

use super::places::Holder;

records! {
    pub struct Host {
        /// The reading with the most in use, and the one with the most in `/dev/shm`.
        pub peak: HostReading,
        pub shared_peak: HostReading,
        pub pinned: u64,
        /// What the whole process gains step after step, beyond the CPU's tensors.
        pub climb: Option<Climb>,
        /// Largest first.
        pub growths: Vec<HostGrowth>,
    }

    #[derive(Copy)]
    pub struct Climb {
        pub bytes: u64,
        pub first_step: u64,
        pub steps: u64,
    }

    /// A container or an array that was still growing when it was last seen.
    pub struct HostGrowth {
        pub holder: Holder,
        /// In all workers together, if it is in one.
        pub climb: Climb,
        pub workers: u32,
        pub length: Option<u64>,
        pub max_length: Option<u64>,
    }
}

impl Climb {
    pub fn bytes_per_step(&self) -> u64 {
        self.bytes / self.steps.max(1)
    }
}
