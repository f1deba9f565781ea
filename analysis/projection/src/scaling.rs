//! How a block grows with the batch size: not at all, in proportion, or as its square or cube.

/// A reduction's scratch stops growing at about 1 MiB for each multiprocessor of a large GPU.
pub const MOST_REDUCTION_SCRATCH: f64 = (132 << 20) as f64;

/// A loss over all triplets of samples grows as the cube.
pub const HIGHEST_POWER: u8 = 3;

/// Powers of the batch size: the least and the most that the trace allows, and the likeliest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scaling {
    pub least: u8,
    pub best: u8,
    pub most: u8,
    /// It is a reduction's scratch memory, which has a ceiling.
    pub is_scratch: bool,
    /// The share of it that likely stays as it is: the filter, in a convolution's workspace.
    pub fixed_share: f64,
}

/// An end of a projection's range, or its estimate.
#[derive(Clone, Copy, PartialEq)]
pub enum Bound {
    Low,
    Best,
    High,
}

impl Scaling {
    pub const CONSTANT: Scaling = Scaling::sure(0);
    pub const LINEAR: Scaling = Scaling::sure(1);

    pub const fn sure(power: u8) -> Scaling {
        Scaling::between(power, power, power)
    }

    pub const fn between(least: u8, best: u8, most: u8) -> Scaling {
        Scaling { least, best, most, is_scratch: false, fixed_share: 0.0 }
    }

    /// With room for that power too.
    pub(crate) fn up_to(self, power: u8) -> Scaling {
        Scaling { most: self.most.max(power), ..self }
    }

    pub(crate) fn at_most_linear(self) -> Scaling {
        Scaling { least: self.least.min(1), best: self.best.min(1), most: self.most.min(1), ..self }
    }

    /// The factor on a size, for a factor on the batch size.
    pub(crate) fn factor(&self, batch_ratio: f64, bound: Bound) -> f64 {
        let power = match (bound, batch_ratio >= 1.0) {
            (Bound::Best, _) => self.best,
            (Bound::High, true) | (Bound::Low, false) => self.most,
            _ => self.least,
        };
        let growth: f64 = (0..power).map(|_| batch_ratio).product();
        let fixed = if bound == Bound::Best { self.fixed_share } else { 0.0 };
        fixed + (1.0 - fixed) * growth
    }
}
