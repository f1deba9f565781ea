//! One file for each kind of finding, but for does-not-fit, which the accounting pass reports.

pub mod carry_over;
pub mod fragmentation;
pub mod grad_in_eval;
pub mod graph_retained;
mod growth;
pub mod outside_pytorch;
pub mod reference_cycle;
pub mod spike;
pub mod tensors_accumulated;
pub mod wasteful;
pub mod workspace;
