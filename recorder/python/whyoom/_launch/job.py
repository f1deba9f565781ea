"""This process's place in a distributed job, as its launcher's variables give it."""

import os
from typing import NamedTuple

_RANKS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, Accelerate and DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
)
"""The innermost launcher comes first: torchrun runs under mpirun, and mpirun under SLURM."""
_JOBS = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


class Place(NamedTuple):
    rank: int
    world_size: int | None


def place() -> Place | None:
    """None for a process that is on its own."""
    # sbatch calls its script task 0, whether or not the script starts any others.
    is_batch_script = "SLURM_TASK_PID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for rank_name, size_name in _RANKS:
        rank, size = _number(rank_name), _number(size_name)
        if rank is not None and not (is_batch_script and rank_name == "SLURM_PROCID"):
            return None if size == 1 else Place(rank, size)
    return None


def name() -> str:
    """The same in all of one launch's processes."""
    return " ".join(filter(None, map(os.environ.get, _JOBS)))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None
