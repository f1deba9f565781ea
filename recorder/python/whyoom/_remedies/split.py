"""`split`: a call without gradients is made in pieces of its samples, frames or tokens.

The outermost call that `rows.py` can prove it for is split. In a language model that is each
layer's feed-forward part, along the tokens, since attention relates them.
"""

import gc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves

from whyoom._remedies import calls, notes, rows
from whyoom._remedies.notes import Declined, Unsupported
from whyoom._remedies.state import State

SMALLEST_RESULT = 1 << 20
"""A call whose operators all make fewer elements than this is left whole."""
_PLAIN = type(None), bool, int, float, str, torch.dtype, torch.device
_CHANGES_STATE = "it changes the program's variables"

Part = tuple[tuple[int, ...], int] | None
"""A tensor of a result: its whole shape, and the axis of its rows. `None` for what has no rows."""
Traced = tuple[list[rows.Step], list[rows.Seen], list[Any]]
"""A call's operators, its inputs that have rows, and the parts of its result."""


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

    def _trace(self, count: int, fakes: list[Any]) -> Traced:
        """Only what depends on the rows is fake, so that a cache of constants gets real ones.
        `fakes` gets a weak reference to each fake tensor."""

        def fake(one: Tensor) -> Tensor:
            shape = (*one.shape[: self._axis], count, *one.shape[self._axis + 1 :])
            return torch.empty(shape, dtype=one.dtype, device=one.device)

        with FakeTensorMode(allow_non_fake_inputs=True):
            inputs, (arguments, keywords) = self._with(fake)
        trace = rows.Trace()
        seen = [trace.seen(one) for one in inputs]
        try:
            with trace:
                result = self._forward(*arguments, **keywords)
            results = [trace.seen(one) for one in tree_leaves(result)]
        finally:
            fakes += [weakref.ref(one) for one in trace.tensors() if type(one) is FakeTensor]
        if not all(isinstance(one, (rows.Seen, *_PLAIN)) for one in results):
            raise Declined("it returns an object that cannot be joined")
        return trace.steps, seen, results

    def _trace_both(self, module: nn.Module, counts: tuple[int, int]) -> list[Traced]:
        """Leaves the program as it was, or else raises `Unsupported`."""
        state, fakes, reason = State(module, []), list[Any](), None
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                traced = [self._trace(count, fakes) for count in counts]
                if len(traced[0][0]) > len(traced[1][0]):  # The first may have filled a cache.
                    traced[0] = self._trace(counts[0], fakes)
        except Exception as error:
            is_known = isinstance(error, Declined)
            reason = str(error) if is_known else "it cannot be followed without its values"
        if state.undo_changes():
            reason = _CHANGES_STATE
        if any(fake() is not None for fake in fakes):
            gc.collect()
        if any(fake() is not None for fake in fakes):
            raise Unsupported(
                "the program keeps a tensor that `--with split` made for a trial call"
            )
        if reason:
            raise Declined(reason)
        return traced

    def prove(self, module: nn.Module, piece: int) -> list[Part] | None:
        """Describes each part of the result. `None` if the call is too small."""
        if not all(isinstance(one, _PLAIN) or type(one) is Tensor for one in self._leaves):
            raise Declined("it takes an object that cannot be cut")
        # With one row, a reshape may take another way.
        counts = self.count, max(piece, 2) + (self.count == 2)
        (whole, inputs, results), (part, _, part_results) = self._trace_both(module, counts)
        made = (one for step in whole for one in tree_leaves(step.results))
        sizes = (torch.Size(one.shape).numel() for one in made if isinstance(one, rows.Seen))
        if max(sizes, default=0) < SMALLEST_RESULT:
            return None
        proof = rows.Proof(counts, inputs, self._axis)
        proof.check(whole, part)
        if len(results) != len(part_results):
            raise Declined("its result has a part for each row")
        return [self._part(a, b, proof) for a, b in zip(results, part_results, strict=True)]

    def _part(self, result: Any, other: Any, proof: rows.Proof) -> Part:
        if not isinstance(result, rows.Seen):
            if result != other:
                raise Declined("it computes with the number of rows")
            return None
        found = proof.rows.get(result.identity)
        if found and result.shape[found.axis] != self.count * found.inner:
            raise Declined("its result interleaves the rows")
        return (result.shape, found.axis) if found else None

    def _piece(self, start: int, size: int) -> Any:
        _, (arguments, keywords) = self._with(lambda one: one.narrow(self._axis, start, size))
        return self._forward(*arguments, **keywords)

    def run(self, module: nn.Module, piece: int, parts: list[Part]) -> Any:
        """Raises `Declined`, and leaves no change, if the call turns out unlike its trace."""
        state, joined = State(module, []), list[Any]()
        for start in range(0, self.count, piece):
            size = min(piece, self.count - start)
            results, structure = tree_flatten(self._piece(start, size))
            if start == 0 and state.undo_changes():
                raise Declined(_CHANGES_STATE)
            pairs = list(zip(results, parts, strict=True))
            if not all(self._has_shape(one, part, size) for one, part in pairs if part):
                raise Declined("its result has another shape for one row")
            joined = joined or [_empty(one, part[0]) if part else one for one, part in pairs]
            for whole, (result, part) in zip(joined, pairs, strict=True):
                if part:
                    inner = whole.shape[part[1]] // self.count
                    whole.narrow(part[1], start * inner, size * inner).copy_(result)
            del results, pairs, result
        return structure.unflatten(joined)

    def _has_shape(self, result: Tensor, part: tuple[tuple[int, ...], int], size: int) -> bool:
        shape, axis = list(part[0]), part[1]
        shape[axis] = shape[axis] // self.count * size
        return list(result.shape) == shape


def _empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With the same memory format."""
    return torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=like.device)


def _axes(first: Tensor) -> list[int]:
    """Samples, then tokens or frames, then the frames of `[samples, channels, frames, h, w]`."""
    candidates = [0, *[1] * (first.dim() in (3, 5)), *[2] * (first.dim() == 5)]
    return [axis for axis in candidates[: first.dim()] if first.shape[axis] > 1]


class Splitter:
    def __init__(self, pieces: int) -> None:
        self._pieces = pieces
        self._proofs: dict[object, list[Part] | None] = {}
        self._declined: set[object] = set()
        """A module is not traced along an axis if one of the same make has been declined."""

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
                kind = tuple((type(one), one.training) for one in module.modules()), axis
                if kind in self._declined:
                    continue
                call = _Call(forward, arguments, keywords, axis)
                piece = -(-call.count // self._pieces)
                key = id(module), axis, tuple(map(_describe, given)), _settings(module)
                try:
                    if key not in self._proofs:
                        self._proofs[key] = call.prove(module, piece)
                    if parts := self._proofs[key]:
                        result = call.run(module, piece, parts)
                        notes.acted("split")
                        return result
                except Declined as reason:
                    notes.declined("split", reason)
                    self._declined.add(kind)
        finally:
            _thread.is_splitting = False
        return forward(*arguments, **keywords)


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
