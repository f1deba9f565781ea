"""`split`: a call without gradients is made in pieces of its samples, frames or tokens.

The outermost call that `rows.py` can prove it for is split. In a language model that is each
layer's feed-forward part, along the tokens, since attention relates them.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves

from whyoom._remedies import calls, notes, rows
from whyoom._remedies.notes import Declined, Unsupported
from whyoom._remedies.state import State

SMALLEST_RESULT = 1 << 20
"""A call whose operators all make fewer elements than this is left whole."""
_PLAIN = type(None), bool, int, float, str, torch.dtype, torch.device


class _Thread(threading.local):
    is_splitting = False


_thread = _Thread()


class _Call:
    """One call, seen along one axis of its first tensor."""

    def __init__(self, forward: Callable[..., Any], arguments: Any, keywords: Any, axis: int):
        self._forward, self._axis = forward, axis
        self._leaves, self._structure = tree_flatten((arguments, keywords))
        first = next(one for one in self._leaves if isinstance(one, Tensor))
        self.count = first.shape[axis]
        self._has_rows = [
            isinstance(one, Tensor) and one.shape[: axis + 1] == first.shape[: axis + 1]
            for one in self._leaves
        ]

    def _with(self, change: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], Any]:
        """The inputs that have rows, changed, and the arguments with those in their places."""
        pairs = list(zip(self._leaves, self._has_rows, strict=True))
        changed = {id(one): change(one) for one, has_rows in pairs if has_rows}
        leaves = [changed.get(id(one), one) for one, _ in pairs]
        return list(changed.values()), self._structure.unflatten(leaves)

    def _trace(self, count: int) -> tuple[rows.Trace, list[rows.Seen], list[Any]]:
        def fake(one: Tensor) -> Tensor:
            shape = (*one.shape[: self._axis], count, *one.shape[self._axis + 1 :])
            return torch.empty(shape, dtype=one.dtype, device=one.device)

        with FakeTensorMode(allow_non_fake_inputs=True):
            inputs, (arguments, keywords) = self._with(fake)
            trace = rows.Trace()
            seen = [trace.seen(one) for one in inputs]
            with trace:
                result = self._forward(*arguments, **keywords)
        return trace, seen, [trace.seen(one) for one in tree_leaves(result)]

    def prove(self, module: nn.Module, piece: int) -> list[int | None] | None:
        """For each part of the result, the axis of its rows. `None` if the call is too small."""
        if not all(isinstance(one, _PLAIN) or type(one) is Tensor for one in self._leaves):
            raise Declined("it takes an object that cannot be cut")
        # With one row, a reshape may take another way.
        counts = self.count, max(piece, 2) + (self.count == 2)
        state = State(module, [])
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                whole, inputs, results = self._trace(counts[0])
                part, _, part_results = self._trace(counts[1])
        except Declined:
            raise
        except Exception:
            raise Declined("it cannot be followed without its values") from None
        finally:
            has_changed = state.undo_changes()
        if has_changed:
            raise Declined("it changes the program's variables")
        made = (one for step in whole.steps for one in tree_leaves(step.results))
        sizes = (torch.Size(one.shape).numel() for one in made if isinstance(one, rows.Seen))
        if max(sizes, default=0) < SMALLEST_RESULT:
            return None
        proof = rows.Proof(counts, inputs, self._axis)
        proof.check(whole, part)
        if len(results) != len(part_results):
            raise Declined("its result has a part for each row")
        return [self._axis_of(a, b, proof) for a, b in zip(results, part_results, strict=True)]

    def _axis_of(self, result: Any, other: Any, proof: rows.Proof) -> int | None:
        if not isinstance(result, rows.Seen):
            if not isinstance(result, _PLAIN) or result != other:
                raise Declined("it returns an object that cannot be joined")
            return None
        found = proof.rows.get(result.identity)
        if found and result.shape[found.axis] != self.count * found.inner:
            raise Declined("its result interleaves the rows")
        return found.axis if found else None

    def run(self, piece: int, axes: list[int | None]) -> Any:
        joined: list[Any] = []
        for start in range(0, self.count, piece):
            size = min(piece, self.count - start)
            _, (arguments, keywords) = self._with(lambda one: one.narrow(self._axis, start, size))  # noqa: B023
            parts, structure = tree_flatten(self._forward(*arguments, **keywords))
            if not joined:
                joined = [self._whole(*pair, size) for pair in zip(parts, axes, strict=True)]
            for whole, part, axis in zip(joined, parts, axes, strict=True):
                if axis is not None:
                    inner = whole.shape[axis] // self.count
                    _put(whole.narrow(axis, start * inner, size * inner), part)
            del parts
        return structure.unflatten(joined)

    def _whole(self, part: Any, axis: int | None, size: int) -> Any:
        if axis is None:
            return part
        shape = list(part.shape)
        shape[axis] = shape[axis] // size * self.count
        return part.new_empty(shape)


def _put(place: Tensor, part: Tensor) -> None:
    if place.shape != part.shape:
        raise Unsupported("a piece of a call that `--with split` cut has an unexpected shape")
    place.copy_(part)


def _axes(first: Tensor) -> list[int]:
    """Samples, then tokens or frames, then the frames of `[samples, channels, frames, h, w]`."""
    candidates = [0, *[1] * (first.dim() in (3, 5)), *[2] * (first.dim() == 5)]
    return [axis for axis in candidates[: first.dim()] if first.shape[axis] > 1]


class Splitter:
    def __init__(self, pieces: int) -> None:
        self._pieces = pieces
        self._proofs: dict[object, list[int | None] | None] = {}
        self._declined: set[tuple[type, int]] = set()
        """A class that has declined along an axis is not traced again."""

    def call(self, original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        def forward(*arguments: Any, **keywords: Any) -> Any:
            return original(module, *arguments, **keywords)

        is_layer = next(module.children(), None) is None
        if torch.is_grad_enabled() or _thread.is_splitting or is_layer:
            return forward(*arguments, **keywords)
        given = tree_leaves((arguments, keywords))
        first = next((one for one in given if isinstance(one, Tensor)), None)
        _thread.is_splitting = True
        try:
            for axis in _axes(first) if first is not None and not first.is_nested else ():
                call = _Call(forward, arguments, keywords, axis)
                piece = -(-call.count // self._pieces)
                if axes := self._proof(module, call, given, axis, piece):
                    notes.acted("split")
                    return call.run(piece, axes)
        finally:
            _thread.is_splitting = False
        return forward(*arguments, **keywords)

    def _proof(
        self, module: nn.Module, call: _Call, given: list[Any], axis: int, piece: int
    ) -> list[int | None] | None:
        if (type(module), axis) in self._declined:
            return None
        key = id(module), axis, tuple(map(_describe, given)), _settings(module)
        if key not in self._proofs:
            try:
                self._proofs[key] = call.prove(module, piece)
            except Declined as reason:
                notes.declined("split", reason)
                self._declined.add((type(module), axis))
        return self._proofs.get(key)


def _describe(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, _PLAIN) else type(value)


def _settings(module: nn.Module) -> object:
    """What decides the operators that it runs: a proof holds for as long as this stays."""
    return tuple(
        (type(one), len(one._forward_hooks), len(one._forward_pre_hooks))
        + tuple(value for value in vars(one).values() if isinstance(value, _PLAIN))
        for one in module.modules()
    )


def install(pieces: int) -> None:
    calls.wrap(Splitter(pieces).call)
