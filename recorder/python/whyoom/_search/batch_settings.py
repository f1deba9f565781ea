"""Finds the batch size among the program's own settings, by the names that people give it."""

import functools
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from whyoom._search import stack_frames
from whyoom._search.paths import EVERY_ITEM, Path

_SHORT_NAMES = ("batch", "bs", "mbs", "micro")
_ENDINGS = ("batch_size", "batchsize", "batch_size_per_gpu", "_batch", "_bs")
_RESULTS_PER_PROMPT = ("num_images_per_prompt", "num_videos_per_prompt")
_LARGEST = 1 << 32


class BatchSetting(NamedTuple):
    """As a `whyoom_trace::BatchSetting`, which has a number in place of the name."""

    name: Path
    of: str
    size: int


def named(owner: Path, name: object, value: int) -> BatchSetting | None:
    """The setting, if the name is one for a batch size."""
    if type(name) is not str or (of := _batch_of(name)) is None or not 0 <= value < _LARGEST:
        return None
    # A number in each of a container's records is data.
    return None if EVERY_ITEM in owner else BatchSetting((*owner, ("Attribute", name)), of, value)


@functools.lru_cache(maxsize=4096)
def _batch_of(name: str) -> str | None:
    lower = name.lower()
    if name.isidentifier() and (lower in _SHORT_NAMES or lower.endswith(_ENDINGS)):
        return "Training" if "train" in lower else "Any"
    return None


def of_pipeline(frames: Iterable[FrameType]) -> BatchSetting | None:
    """How many images a running pipeline of diffusers makes. Guidance doubles its models' rows."""
    for frame in frames:
        file = frame.f_code.co_filename.replace("\\", "/")
        if frame.f_code.co_name == "__call__" and "/diffusers/pipelines/" in file:
            numbers = {name: one for name, one in stack_frames.variables(frame) if type(one) is int}
            each = max(numbers.get(name, 1) for name in _RESULTS_PER_PROMPT)
            if 0 < (images := numbers.get("batch_size", 0) * each) < _LARGEST:
                return BatchSetting((), "Images", images)
    return None
