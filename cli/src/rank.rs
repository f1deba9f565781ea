//! This process's rank in a distributed job, as its launcher's environment variables give it.

use std::env;

/// The variables for the rank and for the world size. The innermost launcher comes first: torchrun
/// may run under mpirun, and mpirun under SLURM.
const RANK_VARIABLES: [(&str, &str); 6] = [
    ("RANK", "WORLD_SIZE"), // torchrun, Accelerate and DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"), // MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
];
const JOB_VARIABLES: [&str; 4] =
    ["TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"];

#[derive(Clone, Copy)]
pub struct Rank {
    pub index: u32,
    pub world_size: Option<u32>,
}

/// `None` for a process that is not one of several.
pub fn of_this_process() -> Option<Rank> {
    let number = |name| env::var(name).ok()?.parse().ok();
    let is_set = |name| env::var_os(name).is_some();
    // sbatch calls its script task 0, whether or not the script starts any other tasks.
    let is_batch_script = is_set("SLURM_TASK_PID") && !is_set("SLURM_STEP_ID");
    (RANK_VARIABLES.into_iter())
        .filter(|(rank, _)| !(is_batch_script && *rank == "SLURM_PROCID"))
        .find_map(|(rank, size)| Some(Rank { index: number(rank)?, world_size: number(size) }))
        .filter(|rank| rank.world_size != Some(1))
}

/// A text that is the same in all the processes of one job, and differs between jobs.
pub fn job_id() -> String {
    let values = JOB_VARIABLES.into_iter().filter_map(env::var_os).filter(|it| !it.is_empty());
    values.map(|value| value.to_string_lossy().into_owned()).collect::<Vec<_>>().join(" ")
}
