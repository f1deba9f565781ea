"""The values of small tensors on the virtual GPU. A storage's values are kept in its shadow, which
is a storage of the same size on the host.

A storage with no shadow has no values. If some are needed, they are made up: floats between 0 and
1, which are finite and valid probabilities, and integers of 0, which is a valid index. Whatever is
computed from made-up values counts as made up too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from whyoom._virtual import storages

MOST_FLOATS = 1 << 16
MOST_INTEGERS = 1 << 22
"""A storage with more elements than these gets no shadow. The limit is higher for integers and
booleans, since indices and masks decide shapes."""
MOST_IN_BATCH = 1 << 25
"""The limit for a mask or indices that come from the host, as the mask of a batch of audio does."""
MASK_TYPES = torch.bool, torch.int32, torch.int64


@dataclass
class Shadow:
    storage: torch.UntypedStorage
    is_made_up: bool


_shadows = storages.ByStorage[Shadow]()
generator = torch.Generator()
"""For made-up values. Drawing from the program's generator would change how it shuffles its
data."""


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_small(tensor: Tensor) -> bool:
    most = MOST_FLOATS if is_float(tensor) else MOST_INTEGERS
    return tensor.numel() <= most and storages.size(tensor) <= most * tensor.element_size()


def may_be_batch_mask(tensor: Tensor) -> bool:
    size = storages.size(tensor) // tensor.element_size()
    return tensor.dtype in MASK_TYPES and max(size, tensor.numel()) <= MOST_IN_BATCH


def add_shadow(tensor: Tensor) -> Shadow:
    elements = -(-storages.size(tensor) // tensor.element_size())
    shadow = Shadow(_make_up(elements, tensor.dtype).untyped_storage(), elements > 0)
    _shadows.set(tensor.untyped_storage(), shadow)
    return shadow


def has_shadow(tensor: Tensor) -> bool:
    return _shadows.get(tensor) is not None


def is_made_up(tensor: Tensor) -> bool:
    shadow = _shadows.get(tensor)
    return shadow.is_made_up if shadow else tensor.numel() > 0


def mark(tensor: Tensor, is_made_up: bool) -> None:
    """Notes that a tensor was written to. Real values count only if they fill its whole storage."""
    if shadow := _shadows.get(tensor):
        # A captured graph is replayed without any operator being seen.
        is_made_up = is_made_up or torch.cuda.is_current_stream_capturing()
        if is_made_up or tensor.numel() * tensor.element_size() >= storages.size(tensor):
            shadow.is_made_up = is_made_up


def _make_up(elements: int, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return torch.zeros(elements, dtype=dtype, device="cpu")
    return torch.empty(elements, dtype=dtype, device="cpu").uniform_(0.1, 0.9, generator=generator)


def on_host(tensor: Tensor) -> Tensor:
    """The tensor's values, as a view of its shadow. A large tensor gets temporary made-up ones."""
    shadow = _shadows.get(tensor)
    if shadow is None and not is_small(tensor):
        if tensor.numel() > MOST_INTEGERS:
            return _make_up(1, tensor.dtype).expand(tensor.shape)
        return _make_up(tensor.numel(), tensor.dtype).view(tensor.shape)
    shadow = shadow or add_shadow(tensor)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(shadow.storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def store(tensor: Tensor, values: Tensor, is_made_up: bool) -> None:
    """Gives a tensor values, if it is small enough to have a shadow."""
    if (is_small(tensor) or has_shadow(tensor)) and values.shape == tensor.shape:
        view = on_host(tensor).copy_(values)
        if is_made_up and view.is_floating_point() and view.element_size() > 1:
            view.nan_to_num_(nan=0.5, posinf=1, neginf=-1e4)  # A mask still rules a score out.
        mark(tensor, is_made_up)
    else:
        mark(tensor, True)
