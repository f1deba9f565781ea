//! Another process, the context or a library holds the memory.

use whyoom_model::digest::ratio;

use crate::{
    case::Case,
    cause::{Cause, Outsider},
    finding::{Finding, Severity, locations},
};

/// No CUDA context takes more than this on any card, and nothing can be done about one.
const LARGEST_CONTEXT: u64 = 1280 << 20;
/// With less than this share of the device outside PyTorch, the cause is more likely the program's
/// own tensors.
const LARGE_SHARE_OF_DEVICE: f64 = 0.25;

/// Whether the memory outside PyTorch is enough to blame.
pub fn is_large(outside: u64, capacity: u64) -> bool {
    outside > LARGEST_CONTEXT && ratio(outside, capacity) >= LARGE_SHARE_OF_DEVICE
}

pub fn find(case: Case) -> Vec<Finding> {
    let (Some(reading), Some(capacity)) = (case.device.outside, case.capacity) else {
        return Vec::new();
    };
    let outside = reading.outside();
    let (outsider, saves) = match reading.other_processes {
        Some(bytes) if bytes >= outside / 2 => (Outsider::OtherProcesses(bytes), bytes),
        _ if outside <= LARGEST_CONTEXT => return Vec::new(),
        Some(_) => (Outsider::ThisProcess, outside),
        None => (Outsider::Unknown, outside),
    };
    if ratio(outside, capacity) < LARGE_SHARE_OF_DEVICE {
        return Vec::new();
    }
    let severity = if case.falls_short() && case.demand() <= capacity {
        Severity::Problem
    } else {
        Severity::Advice
    };
    vec![Finding {
        locations: locations(case.device.oom.iter().flat_map(|oom| oom.place.innermost())),
        saves: Some(saves),
        ..Finding::new(case, Cause::Outside(reading, outsider), severity, outside)
    }]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Device, DriverReading, Fact};

    use super::find;
    use crate::testing::*;

    fn beside(used: u64, other_processes: Option<u64>) -> Program {
        let mut program = healthy().on_gpu_of(1000 * MIB);
        program.fact(Fact::Driver(DriverReading {
            device: Device::Cuda(0),
            used,
            other_processes,
            ..DriverReading::default()
        }));
        program
    }

    #[test]
    fn a_neighbour_is_a_problem_only_if_it_leaves_too_little() {
        check(
            find,
            beside(990 * MIB, Some(700 * MIB)),
            expect![[r#"
            Measured Problem OutsidePytorch: 990 MiB, saves 700 MiB, holder -, lines []
        "#]],
        );
        check(
            find,
            beside(600 * MIB, Some(400 * MIB)),
            expect![[r#"
            Measured Advice OutsidePytorch: 600 MiB, saves 400 MiB, holder -, lines []
        "#]],
        );
    }

    #[test]
    fn a_context_alone_is_nobodys_fault() {
        check(find, beside(600 * MIB, Some(0)), expect![""]);
    }
}
