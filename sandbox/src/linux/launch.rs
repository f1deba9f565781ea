//! What the keeper and the program's process both know about a run.

use nix::sys::signal::SigSet;

use crate::{Route, Rules, folder::Folder};

pub struct Launch<'a> {
    pub route: Route,
    pub rules: &'a Rules,
    pub folder: &'a Folder,
    /// The caller's, from before it blocked the signals that it passes on.
    pub signal_mask: SigSet,
}
