"""Starts only the first of a job's ranks. It stands for the others, which would do the same."""

import os
import subprocess
import sys
from typing import Any

from whyoom import _native
from whyoom._import_hook import when_imported
from whyoom._patching import changing, replace


def leave_unless_first() -> None:
    """Ends every rank but the first, under a launcher that starts them all itself. Lightning's
    launcher sets only `LOCAL_RANK`."""
    rank, _ = _native.rank_and_world_size() or (0, None)
    if rank > 0 or os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
        os._exit(0)


def _launch_first(
    _: object, config: Any, entrypoint: Any, arguments: list[Any], *rest: Any, **more: Any
) -> dict[int, Any]:
    """Runs rank 0 alone, in place of torchrun's agent, which would wait for the other nodes."""
    world = config.max_nodes * config.nproc_per_node
    place = {
        **dict.fromkeys(
            ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), 0
        ),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), world),
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_WORLD_SIZE": config.max_nodes,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    variables = {name: str(value) for name, value in place.items()}
    if callable(entrypoint):
        os.environ.update(variables)
        return {0: entrypoint(*arguments)}
    words = [str(word).replace("${local_rank}", "0") for word in arguments]
    if status := subprocess.call([entrypoint, *words], env=os.environ | variables):
        sys.exit(status if status > 0 else 128 - status)
    return {0: None}


def _processes_to_spawn(processes: int | None) -> int:
    """How many processes `mp.spawn` is to start. One for each GPU means ranks, so one is enough."""
    return 1 if processes in (None, int(os.environ["WHYOOM_GPU_DEVICES"])) else processes or 1


def install() -> None:
    @when_imported("torch.distributed.launcher.api")
    def _(module: Any) -> None:
        replace(module, "launch_agent", _launch_first)

    @when_imported("torch.multiprocessing.spawn")
    def _(module: Any) -> None:
        replace(module, "start_processes", changing("nprocs", _processes_to_spawn))
