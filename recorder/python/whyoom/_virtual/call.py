"""One call of an operator on the virtual GPU, and how its values are found."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from whyoom._virtual import remarks, storages, values
from whyoom._virtual.schemas import READS, SIZED_BY_VALUES, schema_of, tensors

_HOST_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
"""What an operator raises on the CPU if it has no kernel there, or refuses made-up values."""
_FILLS = {"fill_", "zero_"}

Substitute = tuple[Callable[[], Any], Callable[[Any], None] | None]
"""What to call in place of the CUDA kernel, and what to call with its result."""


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
        if self.name in READS and self._is_made_up() and remarks.is_initialising():
            # `trunc_normal_` draws again while any weight is out of range.
            return partial(next, iter([False])), None
        if self.name in READS:
            result = self._run_on_host()
            self._note_read(isinstance(result, bool))
            return partial(next, iter([result])), None
        if self.name not in SIZED_BY_VALUES or self.written or self.keywords.get("output_size"):
            return None
        is_made_up, source = self._is_made_up(), self.inputs[0]
        if is_made_up:
            remarks.tell_here("Shape")
        if self.name == "nonzero" and not (values.is_small(source) or values.has_shadow(source)):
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
        if self._is_cheap(new + self.written) or self._takes_batch_mask(new + self.written):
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

    def _takes_batch_mask(self, outputs: list[Tensor]) -> bool:
        """Whether the call uploads a large mask, fills one or works on one. If so, its outputs get
        shadows."""

        def is_known(one: Tensor) -> bool:
            has_values = not values.is_made_up(one) if one.is_cuda else not storages.is_mapped(one)
            return values.may_be_batch_mask(one) and has_values

        large_inputs = [one for one in self.inputs if not values.is_small(one)]
        large_outputs = [one for one in outputs if not values.is_small(one)]
        if not (large_inputs or self.name in _FILLS) or not all(map(is_known, large_inputs)):
            return False
        if not all(one.is_cuda and values.may_be_batch_mask(one) for one in large_outputs):
            return False
        for one in large_outputs:
            if not values.has_shadow(one):
                values.add_shadow(one)
        return True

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
