//! The host's memory is read only on Linux.

use whyoom_trace::HostReading;

#[derive(Default)]
pub struct Host;

impl Host {
    pub fn read(&mut self, _: bool, _: bool) -> Option<HostReading> {
        None
    }
}
