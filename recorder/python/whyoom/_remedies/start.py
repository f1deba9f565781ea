"""Installs the remedies that the command asked for. It has checked their values."""

from collections.abc import Callable

from whyoom import _native
from whyoom._remedies import (
    accumulate,
    attention,
    autoencoders,
    blocks,
    calls,
    checkpoint,
    chunked_loss,
    generation,
    lossy,
    notes,
    residence,
    save_on_host,
    split,
    trainers,
    writes,
)


def install(remedies: dict[str, str], has_values: bool) -> None:
    """`remedies` has each one's value by its id. `has_values` is false in a rehearsal."""

    def install_checkpoint(names: str) -> None:
        checkpoint.install(names, has_values)
        if not names:
            trainers.install_checkpoint()

    def install_offload(_: str) -> None:
        if "stream" not in remedies:  # Streaming sends idle models away too.
            residence.install("offload")

    # A later remedy's wrappers go around an earlier one's.
    installers: dict[str, Callable[[str], None]] = {
        "chunked-loss": lambda _: chunked_loss.install(),
        "split": lambda pieces: split.install(int(pieces)),
        "checkpoint": install_checkpoint,
        "save-on-host": lambda _: save_on_host.install(),
        "fused-attention": lambda _: attention.install(),
        "mixed-precision": lambda _: lossy.install_mixed_precision(),
        "offload": install_offload,
        "stream": lambda kept: residence.install("stream", _native.parse_size(kept) if kept else 0),
        "accumulate": lambda times: accumulate.install(int(times)),
        "evaluation-batch": lambda size: trainers.install_evaluation_batch(int(size)),
        "chunked-prefill": lambda tokens: generation.install_chunked_prefill(int(tokens)),
        "smaller-cache": lambda _: generation.install_smaller_cache(),
        "slicing": lambda _: autoencoders.install("slicing"),
        "tiling": lambda _: autoencoders.install("tiling"),
        "weights": lossy.install_weights,
        "optimizer": lambda _: lossy.install_optimizer(),
        "lora": lambda rank: lossy.install_lora(int(rank)),
        "allocator": lambda _: notes.acted("allocator"),  # The command has set the variable.
    }
    for remedy in sorted(remedies, key=list(installers).index):
        installers[remedy](remedies[remedy])
    if remedies.keys() & {"checkpoint", "stream"}:
        blocks.install()
    if remedies.keys() & {"checkpoint", "save-on-host", "chunked-loss"}:
        writes.install()
    if calls.are_wrapped():
        calls.track()
