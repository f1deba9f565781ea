//! How well a claim is known.

use whyoom_trace::open_enum;

open_enum! {
    /// From the strongest to the weakest.
    pub enum Evidence {
        Measured,
        Inferred,
        Unknown,
    }
}
