//! Finds the batch size that a trace was recorded at, and any shorter last batch.

use std::{collections::BTreeMap, ops::Range};

use whyoom_trace::{Position, Result, Role};

use crate::{
    Analysis,
    digest::Step,
    ledger::{self, Change},
};

impl Analysis {
    /// The DataLoader's, if the model's input agrees; else the input's first dimension; else the
    /// commonest first dimension in a step.
    pub(crate) fn find_batch_size(&self) -> Result<Option<u64>> {
        let inputs: Vec<&[u64]> = self
            .catalog
            .tensors(Role::Input)
            .map(|input| &input.dims[..])
            .filter(|dims| !dims.is_empty())
            .collect();
        let mut loaders = self.catalog.loader_batch_sizes();
        let agrees =
            |size: &u64| inputs.is_empty() || inputs.iter().any(|dims| dims.contains(size));
        let stated = loaders.find(agrees).or(inputs.first().map(|dims| dims[0]));
        let usual = self
            .survey
            .devices
            .first()
            .and_then(|device| device.steps.main_samples().quantile(0.5));
        Ok(match (stated, usual) {
            (None, Some(step)) => self.leading_dimension(&step)?,
            _ => stated,
        }
        .filter(|&size| (1..1 << 32).contains(&size)))
    }

    fn leading_dimension(&self, step: &Step) -> Result<Option<u64>> {
        let mut votes: BTreeMap<u64, u64> = BTreeMap::new();
        ledger::replay(self.trace(), step.start..step.end, |_, change, _| {
            if let Change::Alloc { block, .. } = change
                && matches!(
                    self.catalog.phase(block.site),
                    whyoom_trace::Phase::Forward | whyoom_trace::Phase::DataLoader
                )
                && let Some([first, _, ..]) =
                    self.catalog.tables().shape(block.shape).dims.as_deref()
            {
                *votes.entry(*first).or_default() += 1;
            }
        })?;
        Ok(votes.into_iter().max_by_key(|&(_, count)| count).map(|(size, _)| size))
    }

    /// A step with a smaller batch than the usual one's, and that batch's size.
    pub(super) fn short_step(&self, batch: u64) -> Result<Option<(Range<Position>, u64)>> {
        let Some(samples) = self.survey.devices.first().map(|device| device.steps.main_samples())
        else {
            return Ok(None);
        };
        let (Some(lowest), Some(usual)) = (samples.quantile(0.0), samples.quantile(0.5)) else {
            return Ok(None);
        };
        if lowest.rise() == usual.rise() {
            return Ok(None);
        }
        let size = self.leading_dimension(&lowest)?.zip(self.leading_dimension(&usual)?).and_then(
            |(short, full)| {
                let scaled = short.checked_mul(batch)?;
                (0 < short && short < full && scaled % full == 0).then(|| scaled / full)
            },
        );
        Ok(size.map(|size| (lowest.start..lowest.end, size)))
    }
}
