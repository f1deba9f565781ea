"""One call of an operator on the virtual GPU, and how its values are found."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from whyoom._virtual import remarks, values

_C: Any = torch._C
_NUMBERS = {bool, int, float, complex}
_READS = {"_local_scalar_dense", "equal"}
"""Operators that return a tensor's value to Python. The first is behind `.item()` and `if
tensor:`."""
_SIZED_BY_VALUES = {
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
_HOST_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
"""What an operator raises on the CPU if it has no kernel there, or refuses made-up values."""

_CONSTRAINS = {
    "_softmax",
    "_log_softmax",
    "div",
    "clamp",
    "masked_fill",
    "where",
    "_index_put_impl",
    "scatter",
}
"""Operators that give even made-up scores a form which the program may rely on: they add up to 1,
lie in a range, or rule some choices out."""

Substitute = tuple[Callable[[], Any], Callable[[Any], None] | None]
"""What to call in place of the CUDA kernel, and what to call with its result."""


class Schema:
    """What the rehearsal needs to know about an operator."""

    def __init__(self, op: Any) -> None:
        arguments = op._schema.arguments
        self.name: str = op.overloadpacket.__name__
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.reads_values = self.name in _READS | _SIZED_BY_VALUES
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
        self.constrains = self.name.removesuffix("_") in _CONSTRAINS
        self.gives_floats = False
        """Whether all results of its last call on floats were floats. `mul`'s are, and `argmax`'s
        are not."""

    def numbers_among(self, arguments: tuple[Any, ...]) -> list[int]:
        """The positions at which a number stands for a tensor."""
        given = (at for at in self._tensor_positions if at < len(arguments))
        return [at for at in given if type(arguments[at]) in _NUMBERS]


schema_of = functools.cache(Schema)


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors(item)


def gives_noise(schema: Schema, arguments: tuple[Any, ...]) -> bool:
    """Whether computing the call could only turn made-up floats into other such floats.

    Nearly every operator inside a model is like that, so this is asked first, and is quick. It is
    not so if a tensor with real values has the same shape as the noise, since that may be a mask.
    """
    if not schema.gives_floats or schema.reads_values:
        return False
    given = list(tensors(arguments))
    if schema.written:
        (position, _, is_overwritten), *others = schema.written
        if position != 0 or others or not values.is_valueless_float(given[0]):
            return False
        if isinstance(arguments[0], list):
            return False
        given = given[1:] if is_overwritten else given
    noise = next(filter(values.is_noise, given), None)
    if noise is None or not values.is_small(noise):
        return noise is not None
    masks = (one for one in given if one.shape == noise.shape and not values.is_made_up(one))
    return not schema.constrains and next(masks, None) is None


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return values.on_host(value) if value.is_cuda else value
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """Draws from whyoom's own generator, so that the program's sequence of random numbers is
    unchanged."""
    programs = torch.default_generator.get_state()
    torch.default_generator.set_state(values.generator.get_state())
    try:
        yield
    finally:
        values.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(programs)


class Call:
    def __init__(self, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.op, self.arguments, self.keywords = op, arguments, keywords
        self.schema = schema_of(op)
        self.name = self.schema.name
        self.written: list[Tensor] = []
        unread: set[int] = set()
        for at, name, goes_unread in self.schema.written:
            for tensor in tensors(arguments[at] if at < len(arguments) else keywords.get(name)):
                self.written.append(tensor)
                if goes_unread:
                    unread.add(id(tensor))
        given = list(tensors((*arguments, *keywords.values())))
        self.is_on_gpu = any(tensor.is_cuda for tensor in given)
        self.inputs = [tensor for tensor in given if id(tensor) not in unread]

    def _is_made_up(self) -> bool:
        return any(values.is_made_up(tensor) for tensor in self.inputs if tensor.is_cuda)

    def _run_on_host(self) -> Any:
        arguments = _on_host(self.arguments)
        keywords = {name: _on_host(value) for name, value in self.keywords.items()}
        with _own_randomness() if self.schema.is_random else contextlib.nullcontext():
            return self.op._op(*arguments, **keywords)

    def _note_read(self, is_branch: bool) -> None:
        if self._is_made_up():
            remarks.tell_here("Branch" if is_branch else "Number")

    def substitute(self) -> Substitute | None:
        """A substitute for a CUDA kernel that would read values back from the device, and get
        zeros.

        The substitute is made of `partial` and built-in functions, so that it adds no Python frame
        to stacks and tracebacks. `partial(next, iter([x]))` simply returns `x`.
        """
        if self.name in _READS and self._is_made_up() and remarks.is_initialising():
            # `trunc_normal_` draws again while any weight is out of range.
            return partial(next, iter([False])), None
        if self.name in _READS:
            result = self._run_on_host()
            self._note_read(isinstance(result, bool))
            return partial(next, iter([result])), None
        if self.name not in _SIZED_BY_VALUES or self.written or self.keywords.get("output_size"):
            return None
        is_made_up, source = self._is_made_up(), self.inputs[0]
        if is_made_up:
            remarks.tell_here("Shape")
        if self.name == "nonzero" and not values.is_small(source):
            shape = source.numel(), source.dim()  # The most that it can be.
            return partial(torch.empty, shape, dtype=torch.int64, device=source.device), None
        results = self._run_on_host()
        allocate = partial(torch.empty_like, device=source.device)

        def store(outputs: Any) -> None:
            for output, result in zip(tensors(outputs), tensors(results), strict=True):
                values.store(output, result, is_made_up)

        if isinstance(results, Tensor):
            return partial(allocate, results), store
        return partial(tuple, map(allocate, results)), store

    def compute(self, result: Any) -> None:
        """Gives values to the result of the CUDA kernel, by repeating the call on the CPU if it is
        cheap."""
        written = {id(tensor) for tensor in self.written}
        new = [tensor for tensor in tensors(result) if id(tensor) not in written]
        if any(one.is_cuda and values.is_float(one) for one in self.inputs):
            results = new + self.written
            self.schema.gives_floats = bool(results) and all(map(values.is_float, results))
        if self.name == "copy_" and not self.arguments[0].is_cuda:
            self._note_read(self.arguments[1].dtype == torch.bool)
            if self.arguments[1].numel() <= values.MOST_INTEGERS:
                self._run_on_host()
            return
        if self._is_cheap(new + self.written):
            with contextlib.suppress(*_HOST_ERRORS):
                is_made_up, computed = self._is_made_up(), self._run_on_host()
                for output, value in zip(tensors(result), tensors(computed), strict=False):
                    if id(output) not in written and output.is_cuda:
                        values.store(output, value, is_made_up)
                self.mark_written(is_made_up)
                return
        elif self.name == "all":
            # Sanity checks ask `ok.all()` or `bad.any()`. The first is made true here, and the
            # second is false already, as a made-up boolean is.
            for output in new:
                values.store(output, torch.ones_like(output, device="cpu"), True)
        self.mark_written(is_made_up=True)

    def mark_written(self, is_made_up: bool) -> None:
        for tensor in self.written:
            values.mark(tensor, is_made_up)

    def _is_cheap(self, outputs: list[Tensor]) -> bool:
        """Whether the call is small enough to repeat on the CPU.

        Indices and masks decide shapes, so larger inputs are accepted for them. Even from made-up
        scores, they come out spread much as real ones are, which matters to a mixture of experts.
        """
        if not all(map(values.is_small, outputs)):
            return False
        if all(map(values.is_float, outputs)):
            return all(
                values.is_small(one) if one.is_cuda else one.numel() <= values.MOST_INTEGERS
                for one in self.inputs
            )
        return all(
            values.is_small(one) or (values.is_float(one) and one.numel() <= values.MOST_INTEGERS)
            for one in self.inputs
        )
