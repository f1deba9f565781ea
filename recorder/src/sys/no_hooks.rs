//! The hooks know one calling convention and one object format. Elsewhere there are none.

use super::observer::Observer;

const ELSEWHERE: &str = "the native hooks need Linux on x86-64";

pub fn install<O: Observer>(_: &std::path::Path, _: bool, _: &[String]) -> Result<(), String> {
    Err(ELSEWHERE.into())
}
pub fn attach_to_cuda_allocator<O: Observer>() -> Result<(), String> {
    Err(ELSEWHERE.into())
}
pub fn learn_arguments<E>(_: [usize; 3], _: impl FnOnce() -> Result<(), E>) -> Result<bool, E> {
    Ok(false)
}
pub fn watch_scopes(_: bool) {}
pub fn watch_ops(_: bool) {}
pub fn running_operator() -> Option<&'static str> {
    None
}
pub fn grad_enabled() -> bool {
    false
}
pub fn nodes_made() -> u64 {
    0
}
