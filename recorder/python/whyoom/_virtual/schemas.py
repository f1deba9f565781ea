"""What a rehearsal needs to know about each operator."""

import functools
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
_HOST_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_NUMBERS = {bool, int, float, complex}
READS = {"_local_scalar_dense", "equal"}
"""Operators that return a tensor's value to Python. The first is behind `.item()` and `if
tensor:`."""
SIZED_BY_VALUES = {
    "nonzero",
    "bincount",
    "repeat_interleave",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "unique_dim_consecutive",
}
"""Operators whose result's shape depends on the values of their input."""
_OVERWRITES = {"copy_", "fill_", "zero_"}
"""Operators that write to a tensor without reading what it held."""


class Schema:
    def __init__(self, op: Any) -> None:
        arguments = op._schema.arguments
        self.name: str = op.overloadpacket.__name__
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.reads_values = self.name in READS | SIZED_BY_VALUES
        self.takes_numbers: bool = _C._should_allow_numbers_as_tensors(self.name)
        self._tensor_positions = [
            at for at, one in enumerate(arguments) if str(one.type) == "Tensor"
        ]
        self.written = [
            (at, one.name, one.is_out or self.name in _OVERWRITES or self.is_random)
            for at, one in enumerate(arguments)
            if one.alias_info and one.alias_info.is_write
        ]
        """For each argument that it writes to: its position, its name, and whether the old values
        are ignored."""
        self.runs_on_host = op.namespace != "aten" or any(
            _C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _HOST_KEYS
        )
        self.gives_floats = False
        """Whether all results of its last call on floats were floats. `mul`'s are, and `argmax`'s
        are not."""

    def numbers_among(self, arguments: tuple[Any, ...]) -> list[int]:
        """The positions at which a number stands for a tensor."""
        count = len(arguments)
        return [
            at for at in self._tensor_positions if at < count and type(arguments[at]) in _NUMBERS
        ]


schema_of = functools.cache(Schema)


def tensors(value: Any) -> list[Tensor]:
    """The value if it is a tensor, or those in a list, at any depth."""
    found: list[Tensor] = []
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors(item)
    return found
