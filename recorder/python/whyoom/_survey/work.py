"""Measures what a rehearsed program does: in all, and for each of its first optimizer steps."""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from whyoom._remedies import attention, calls
from whyoom._search import stack_frames
from whyoom._survey import arithmetic, graph, loss_weights
from whyoom._virtual.schemas import Schema
from whyoom._virtual.schemas import tensors as tensors_of

MOST_UPDATES = 8
MOST_WEIGHTS = 4096
MOST_SIZES = 4096
_BATCH_NORMS = {"native_batch_norm": 5, "cudnn_batch_norm": 5}
"""With the position of the argument `training`."""


@dataclass
class Work:
    calls: int = 0
    rows: int = 0
    elements: int = 0
    multiplications: int = 0
    moved: int = 0

    def add_call(self, shape: torch.Size) -> None:
        self.calls += 1
        self.rows += shape[0]
        self.elements += shape.numel()


@dataclass
class Update:
    work: Work = field(default_factory=Work)
    backwards: int = 0
    nodes: int = 0
    written: int = 0
    drops_gradients: bool = False
    trained: int = 0
    rates: list[float] = field(default_factory=list)
    weights: list[loss_weights.Weight] = field(default_factory=list)


@dataclass
class Model:
    elements: int
    bytes: int


@dataclass
class Measurements:
    work: Work = field(default_factory=Work)
    updates: list[Update] = field(default_factory=list)
    update_count: int = 0
    graph: list[dict[str, Any]] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    largest_layer: int = 0
    input_sizes: list[int] = field(default_factory=list)
    logits: int = 0
    scores: int = 0
    has_calls_without_gradients: bool = False
    product_types: list[str] = field(default_factory=list)
    convolves: bool = False
    draws: bool = False
    normalizes_batch: bool = False


def _outermost_call() -> Any:
    """The frame of the outermost call of a module that is running, or `None`. Wrapping the calls
    instead would change what torch.compile makes of them."""
    frame: Any = sys._getframe()
    outermost = None
    while frame:
        if frame.f_code.co_name == "_wrapped_call_impl":
            outermost = frame
        frame = frame.f_back
    return outermost


def _new_outermost_call() -> dict[str, Any] | None:
    """Its variables, the first time that they are asked for."""
    frame = _outermost_call()
    if frame is None or not frame.f_trace_lines:
        return None
    frame.f_trace_lines = False  # Only a debugger reads this, so it serves as a mark.
    return dict(stack_frames.variables(frame))


class Meter:
    def __init__(self) -> None:
        self.found = Measurements()
        self._update = Update()
        self._called = weakref.WeakSet[nn.Module]()
        self._has_eager_attention = False
        self._schedules = weakref.WeakSet[Any]()
        self._summed: Any = None
        """A weak reference to a weight that the latest backward pass gave a gradient."""
        self._latest_input = torch.Size([0])

    def operator(self, schema: Schema, arguments: tuple[Any, ...]) -> None:
        name, found = schema.name, self.found
        if schema.written and not calls.in_backward() and _outermost_call() is None:
            self._update.written += sum(one.numel() for one in tensors_of(arguments[:1]))
        if count := arithmetic.multiplications(name, arguments):
            if not calls.in_backward() and (variables := _new_outermost_call()):
                self._note_call(variables["self"], (variables["args"], variables["kwargs"]))
            found.product_types = sorted({*found.product_types, str(arguments[1].dtype)})
            found.convolves |= "conv" in name
            found.work.multiplications += count
            self._update.work.multiplications += count
        elif name == "copy_" and arguments[0].is_cuda != arguments[1].is_cuda:
            found.work.moved += arguments[0].nbytes
            self._update.work.moved += arguments[0].nbytes
        elif name == "_log_softmax" and arguments[0].requires_grad:
            found.logits = max(found.logits, arguments[0].nbytes)
        elif name == "_safe_softmax" or (name == "_softmax" and self._has_eager_attention):
            found.scores = max(found.scores, arguments[0].nbytes)
        elif name in ("nll_loss_backward", "nll_loss2d_backward"):
            self._note_weight(loss_weights.of_likelihood(arguments))
        elif name in _BATCH_NORMS:
            # Instance norm is a batch norm of one sample, with the samples as its channels.
            found.normalizes_batch |= arguments[_BATCH_NORMS[name]] and len(arguments[0]) > 1
        elif schema.is_random and self._called:
            found.draws |= any(isinstance(one, Tensor) and one.is_cuda for one in arguments)

    def _note_call(self, model: nn.Module, given: Any) -> None:
        found = self.found
        if model not in self._called:
            self._called.update(model.modules())
            weights = list(model.parameters())
            sizes = [one.nbytes for one in weights]
            found.models.append(Model(sum(one.numel() for one in weights), sum(sizes)))
            found.largest_layer = max([found.largest_layer, *sizes])
            self._has_eager_attention |= any(map(attention.is_eager_model, model.modules()))
        tensors = (one for one in tree_leaves(given) if isinstance(one, Tensor))
        shape = next(
            (one.shape for one in tensors if not one.is_nested and one.dim()), torch.Size([0])
        )
        found.input_sizes = sorted({*found.input_sizes, *shape})[:MOST_SIZES]
        # Inside a custom function, both kinds of gradient are off.
        is_off = not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()
        found.has_calls_without_gradients |= is_off or torch.is_inference_mode_enabled()
        found.work.add_call(shape)
        self._latest_input = shape

    def _note_weight(self, weight: loss_weights.Weight | None) -> None:
        if weight is not None and len(self._update.weights) < MOST_WEIGHTS:
            self._update.weights.append(weight)

    def backward(self, original: Any, tensors: Any, *rest: Any, **more: Any) -> None:
        if len(self.found.updates) >= MOST_UPDATES or calls.in_backward():
            return original(tensors, *rest, **more)  # type: ignore[no-any-return]
        update, weights = self._update, []
        if update.backwards and (weight := self._summed and self._summed()) is not None:
            update.drops_gradients |= weight.grad is None
        update.backwards += 1
        update.work.add_call(self._latest_input)
        for root in filter(torch.is_tensor, tree_leaves(tensors)):
            nodes = list(graph.walk(root.grad_fn))
            weights += [node.variable for node in nodes if hasattr(node, "variable")]
            self.found.graph = self.found.graph or graph.describe(root.grad_fn)
            update.nodes = max(update.nodes, len(nodes))
            del nodes
            if root.numel() == 1:
                loss_weights.watch(root, self._note_weight)
            else:
                self._note_weight("FromValues")
        original(tensors, *rest, **more)
        summed = (one for one in weights if isinstance(one, nn.Parameter) and one.grad is not None)
        self._summed = next(map(weakref.ref, summed), None)

    def new_schedule(self, original: Any, schedule: Any, /, *rest: Any, **more: Any) -> None:
        self._schedules.add(schedule)
        original(schedule, *rest, **more)

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A second optimizer that steps right after the first belongs to the same update."""
        if self._update.backwards or len(self.found.updates) >= MOST_UPDATES:
            self.found.update_count += self._update.work.multiplications > 0
            self.found.updates = [*self.found.updates, self._update][:MOST_UPDATES]
            self._update = Update()
        if 0 < self.found.update_count <= MOST_UPDATES:
            update = self.found.updates[-1]
            update.rates.append(sum(getattr(one, "last_epoch", 0) for one in self._schedules))
            for group in optimizer.param_groups:
                update.trained += sum(it.numel() for it in group["params"] if it.grad is not None)
                update.rates.append(float(group.get("lr") or 0))
