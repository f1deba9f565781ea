//! The facts that only a rehearsal has, beside its remarks.

use crate::{Device, SourceLine, records};

records! {
    /// A loop over a DataLoader that the rehearsal cut short.
    pub struct ShortLoop {
        pub line: Option<SourceLine>,
        pub trains: bool,
        /// How many batches the program got.
        pub batches_run: u64,
        /// Those, and the ones that were only loaded to see their sizes.
        pub batches_seen: u64,
        /// How many a whole pass has, if the loader says.
        pub batches: Option<u64>,
        /// The loader's batch size and the dataset's length, if it has them.
        pub batch_size: Option<u64>,
        pub rows: Option<u64>,
        /// Every batch of the pass was seen.
        pub saw_all: bool,
        /// The batches were looked at in a random order, and not from the first on.
        pub is_sampled: bool,
        pub sizes_vary: bool,
        /// The largest tensor of the largest batch.
        pub largest: Vec<u64>,
        /// The bytes of tensors that each batch left behind, on any device.
        pub kept_per_batch: u64,
    }

    /// This trace is of a second rehearsal, on a card with no limit. The first died here.
    pub struct RanOut {
        pub device: Device,
        pub requested: u64,
        /// From 0. `None` outside any step.
        pub step: Option<u64>,
        pub epoch: u64,
        pub line: Option<SourceLine>,
    }

    /// A peak of allocated bytes that this trace's own events do not show.
    #[derive(Copy)]
    pub struct OtherPeak {
        pub device: Device,
        pub bytes: u64,
    }
}
