"""Lets the first rank join a process group of any size, in which nobody else turns up."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch

from whyoom._patching import changing, replace
from whyoom._virtual import remarks


def _without_gloo(backend: Any) -> Any:
    """Gloo connects to its peers at once. torch's own fake backend takes its place."""
    if "gloo" not in str(backend):
        return backend
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return torch.distributed.Backend(str(backend).replace("gloo", "fake"))


def install(trace: Path) -> None:
    if not torch.distributed.is_available():
        return

    def rendezvous(
        _: object, url: str, rank: int = -1, world_size: int = -1, **__: Any
    ) -> Iterator[Any]:
        given = {"rank": os.environ.get("RANK", 0), "world_size": os.environ.get("WORLD_SIZE", 1)}
        given |= dict(parse_qsl(urlparse(url).query))
        rank = rank if rank >= 0 else int(given["rank"])
        world_size = world_size if world_size > 0 else int(given["world_size"])
        if rank > 0:
            trace.unlink(missing_ok=True)
            os._exit(0)
        if world_size > 1:
            remarks.tell("StandsForAll")
        yield torch.distributed.HashStore(), rank, world_size  # type: ignore[attr-defined]

    groups = torch.distributed.distributed_c10d
    replace(groups, "rendezvous", rendezvous)
    replace(groups, "_new_process_group_helper", changing("backend", _without_gloo))
    for module in (groups, torch.distributed):
        for barrier in ("_store_based_barrier", "monitored_barrier"):
            replace(module, barrier, lambda *_, **__: None)
