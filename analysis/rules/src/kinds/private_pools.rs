//! The memory is free, but it is in the private pool of a CUDA graph or a `MemPool`, where other
//! requests cannot use it.

use whyoom_model::digest::ratio;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, PROBLEM_SHARE, Severity, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let Some(oom) = &case.device.oom else { return Vec::new() };
    let idle = oom.free_in_private_pools;
    let would_fit = idle + oom.device_free.unwrap_or(0) >= oom.requested;
    if !would_fit || ratio(idle, oom.moment.reserved) < PROBLEM_SHARE {
        return Vec::new();
    }
    vec![Finding {
        locations: locations(&oom.place.frames),
        saves: Some(idle),
        ..Finding::new(case, Cause::PrivatePools(oom), Severity::Problem, idle)
    }]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::{Device, Fact, Pool};

    use super::find;
    use crate::{kinds::fragmentation, testing::*};

    fn beside_a_pool(requested: u64) -> Program {
        let mut program = healthy().on_gpu_of(500 * MIB);
        let pool = Pool {
            position: program.position(),
            device: Device::Cuda(0),
            address: 1 << 60,
            pool: 1,
        };
        program.reserve(480 * MIB).fact(Fact::Pool(pool)).call(11, true).run_out(requested);
        program
    }

    #[test]
    fn a_pools_free_memory_is_no_fragmentation() {
        check(
            find,
            beside_a_pool(200 * MIB),
            expect![[r#"
            Measured Problem PrivatePools: 480 MiB, saves 480 MiB, holder -, lines [11]
        "#]],
        );
        check(fragmentation::find, beside_a_pool(200 * MIB), expect![""]);
    }

    #[test]
    fn a_request_beyond_the_pool_is_not_its_fault() {
        check(find, beside_a_pool(600 * MIB), expect![""]);
    }
}
