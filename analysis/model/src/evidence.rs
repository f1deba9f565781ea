//! How well a claim is known.

use whyoom_trace::open_enum;

open_enum! {
    /// In order from the strongest evidence to the weakest.
    pub enum Evidence {
        Measured,
        Inferred,
        Unknown,
    }
}
