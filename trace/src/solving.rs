//! The facts of `--with` and of `whyoom solve`.

use crate::{Name, Text, open_enum, records};

records! {
    /// A remedy that `--with` applied to this run.
    pub struct Applied {
        /// Its id.
        pub remedy: Text,
        /// How many calls, tensors or settings it changed.
        pub times: u64,
        /// The commonest reasons for which it left one as it was.
        pub declined: Vec<Text>,
    }

    /// One rehearsal of the search that found this run.
    pub struct Attempt {
        /// Each as `--with` takes it, or `fix` for the safe edits.
        pub remedies: Vec<Text>,
        /// The program's own flags that were changed, each with its new value.
        pub flags: Vec<Name>,
        /// Empty unless it ran on another card than the one that was asked about.
        pub gpu: Text,
        pub outcome: AttemptOutcome,
        /// The most that it allocated on one GPU. `None` if it did not get to its end.
        pub peak: Option<u64>,
        /// This trace is of that rehearsal.
        pub is_this_run: bool,
    }
}

open_enum! {
    pub enum AttemptOutcome {
        Unknown,
        Fits,
        /// It fits, but without the margin that a real card may need.
        OnlyJustFits,
        TooLarge,
        /// Its tensors would fit, but not beside the gaps that the allocator leaves.
        Fragmented,
        /// Its tensors would fit, and only a card with a limit can show whether cuDNN then does without
        /// its workspaces.
        NeedsLimit,
        /// It was ended early, and would go on growing.
        Leaks,
        /// For another reason than memory.
        Failed,
        /// It would need more of the host's memory than the machine has.
        HostTooSmall,
        /// A flag made it do less, or shrank the model.
        DoesLess,
        /// It changes the results, which was not foreseen.
        ChangesResults,
        /// What a flag did to the program's work could not be checked.
        Unchecked,
        /// It failed after a loop had been cut short, and is to be rehearsed with every step.
        CutShort,
        OutOfTime,
    }
}
