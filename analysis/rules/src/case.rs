//! One device of one run, and the capacity that it is judged against.

use whyoom_model::digest::{DeviceDigest, Digest, Role};

/// A run that needs at most this share of its room has ample room: twice its peak would still fit.
const AMPLE_SHARE: f64 = 0.5;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub digest: &'a Digest,
    pub device: &'a DeviceDigest,
    pub capacity: Option<u64>,
}

impl<'a> Case<'a> {
    /// A `capacity` that the user gave replaces each GPU's own. It applies to the CPU only in a run
    /// without GPUs.
    pub fn new(digest: &'a Digest, device: &'a DeviceDigest, capacity: Option<u64>) -> Self {
        let applies = !device.device.is_host() || digest.devices.len() == 1;
        let capacity =
            capacity.or(digest.environment.capacity).filter(|_| applies).or(device.capacity);
        Case { digest, device, capacity }
    }

    /// The memory outside PyTorch at the OOM or the peak. Another process that had ended by then
    /// does not count.
    pub fn outside(&self) -> u64 {
        self.device.outside_at(self.device.worst().position)
    }

    /// The limit that the program set itself, if it is lower than the device's room. It is ignored
    /// when the run is judged against another capacity.
    pub fn allowance(&self) -> Option<u64> {
        let room = self.device.capacity?.saturating_sub(self.outside());
        self.device.allowance.filter(|&bytes| self.capacity == self.device.capacity && bytes < room)
    }

    /// What PyTorch may use: the program's own limit, or else the capacity less the memory outside
    /// PyTorch.
    pub fn room(&self) -> Option<u64> {
        self.allowance().or(Some(self.capacity?.saturating_sub(self.outside())))
    }

    /// The most that the program asked to have at once. After an OOM, it may have wanted more.
    pub fn demand(&self) -> u64 {
        let cache = self.device.cache.as_ref().map_or(0, |cache| cache.to_come);
        let at_oom =
            self.device.oom.as_ref().map_or(0, |oom| oom.moment.allocated + oom.requested + cache);
        at_oom.max(self.device.firm_peak())
    }

    /// For a run that died before its first optimizer step: what that step needs with no activations.
    pub fn floor(&self) -> Option<u64> {
        let oom = self.device.oom.as_ref()?;
        let to_come = oom.to_come.as_ref()?;
        let state = [Role::Parameters, Role::Gradients, Role::OptimizerState];
        let present: u64 = state.iter().map(|&role| oom.moment.breakdown[role]).sum();
        Some(present + to_come.gradients + to_come.optimizer_state.unwrap_or(0))
    }

    /// Whether the run ran out of memory, or would on a device of this capacity.
    pub fn falls_short(&self) -> bool {
        self.device.oom.is_some() || self.room().is_some_and(|room| self.demand() > room)
    }

    /// False where the capacity is unknown.
    pub fn has_ample_room(&self) -> bool {
        !self.falls_short()
            && self.room().is_some_and(|room| self.demand() as f64 <= AMPLE_SHARE * room as f64)
    }
}
