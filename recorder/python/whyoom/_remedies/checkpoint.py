"""`checkpoint`: a block keeps only its inputs for backward, and is then computed again.

This differs from `torch.utils.checkpoint` in two ways. The second call sees the program's state as
the first did, and leaves no change behind. And what the block saved is dropped only after its
first call has shown that it can be repeated.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_leaves

from whyoom._remedies import calls, notes, writes
from whyoom._remedies.blocks import Blocks
from whyoom._remedies.notes import Declined, Unsupported
from whyoom._remedies.state import State

CHECKED_CALLS = 2
"""This many calls of each block have their two results compared. That waits for the GPU."""
SAMPLED_VALUES = 4096
TOLERANCE = 0.02
"""Of the results' norm. Kernels that add in no fixed order stay well below it, also in 16 bits."""


class _Thread(threading.local):
    is_in_block = False


_thread = _Thread()


class _Keep(torch.autograd.Function):
    """Saves a block's inputs as any operator does, so that `save-on-host` gets them too."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return anchor.clone()


class _Saved:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, call: "_Call", tensor: Tensor) -> None:
        self.call, self.shape = call, tensor.shape
        self.tensor: Tensor | None = tensor.detach()

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.call.repeat()
        tensor, self.tensor = self.tensor, None if self.call.has_dropped else self.tensor
        assert tensor is not None
        return tensor


class _HasAll(BaseException):
    """Ends a second call once it has made all that backward needs."""


class _Call:
    def __init__(self, module: nn.Module, arguments: Any, keywords: Any) -> None:
        self._module = module
        self._leaves, self._structure = tree_flatten((arguments, keywords))
        self._state = State(module, [one for one in self._leaves if not isinstance(one, Tensor)])
        self._state.copy_tensors()
        self._saved: list[weakref.ref[_Saved]] = []
        self._sample: Tensor | None = None
        self.has_dropped = False
        on = [one for one in (*self._leaves, *module.parameters()) if isinstance(one, Tensor)]
        self._gpus = sorted({one.device.index for one in on if one.is_cuda})
        self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(it) for it in self._gpus]
        self._autocasts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")[: 1 + bool(self._gpus)]
        }
        self._kernels = nn.attention._cur_sdpa_kernel_backends()

    def run(self, forward: Callable[[], Any], is_checked: bool) -> Any:
        inputs = list({id(one): one for one in self._leaves if isinstance(one, Tensor)}.values())
        self._input_watch = writes.Watch(inputs)
        with _inside_block(), saved_tensors_hooks(self._pack, _Saved.unpack):
            result = forward()
        if self._input_watch.have_changed():
            notes.declined("checkpoint", "a block changes its input in place")
        elif self._state.large_tensors_changed():
            notes.declined("checkpoint", "a block changes a large tensor of its own")
        elif self._saved:
            self._sample = _sample(result) if is_checked else None
            self._drop(inputs)
            notes.acted("checkpoint")
        if not self.has_dropped:
            del self._leaves, self._state
        return result

    def _pack(self, tensor: Tensor) -> _Saved:
        self._saved.append(weakref.ref(saved := _Saved(self, tensor)))
        return saved

    def _drop(self, inputs: list[Tensor]) -> None:
        index_of = {id(one): index for index, one in enumerate(inputs)}
        self._places = [index_of.get(id(one)) for one in self._leaves]
        self._leaves = [None if isinstance(one, Tensor) else one for one in self._leaves]
        self._inputs = _Keep.apply(torch.empty(0, device="cpu", requires_grad=True), *inputs)
        self.has_dropped = True
        for saved in filter(None, (reference() for reference in self._saved)):
            saved.tensor = None

    def repeat(self) -> None:
        if self._state.large_tensors_changed() or self._input_watch.have_changed():
            raise Unsupported(
                "`--with checkpoint` cannot repeat a block whose input or weights changed"
            )
        kept = self._inputs.grad_fn.saved_tensors
        inputs = [one.detach().requires_grad_(one.requires_grad) for one in kept]
        pairs = zip(self._leaves, self._places, strict=True)
        arguments, keywords = self._structure.unflatten(
            [leaf if place is None else inputs[place] for leaf, place in pairs]
        )
        waiting, result = self._saved[::-1], None

        def refill(tensor: Tensor) -> Tensor:
            if not waiting or ((saved := waiting.pop()()) and saved.shape != tensor.shape):
                raise _differs()
            if saved:
                saved.tensor = tensor.detach()
            if not waiting and self._sample is None:
                raise _HasAll
            return tensor.detach()

        hooks = saved_tensors_hooks(refill, lambda tensor: tensor)
        with self._as_at_first(), hooks, contextlib.suppress(_HasAll):
            result = self._module(*arguments, **keywords)
        if waiting or (self._sample is not None and not _agree(self._sample, _sample(result))):
            raise _differs()

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(self._gpus))
            torch.set_rng_state(self._random[0])
            for gpu, state in zip(self._gpus, self._random[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            stack.enter_context(self._state.as_it_was())
            for kind, (dtype, is_on) in self._autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, is_on))
            stack.enter_context(nn.attention.sdpa_kernel(self._kernels))
            with torch.enable_grad(), _inside_block():
                yield


@contextlib.contextmanager
def _inside_block() -> Iterator[None]:
    was_inside, _thread.is_in_block = _thread.is_in_block, True
    try:
        yield
    finally:
        _thread.is_in_block = was_inside


def _sample(result: Any) -> Tensor | None:
    parts = []
    for one in tree_leaves(result):
        if isinstance(one, Tensor) and calls.is_plain(one) and one.requires_grad and one.numel():
            count = min(one.numel(), SAMPLED_VALUES)
            places = torch.arange(count, device=one.device) * (one.numel() - 1) // max(count - 1, 1)
            parts.append(one.detach().take(places).cpu().abs().float().nan_to_num(0, 0, 0))
    return torch.cat(parts) if parts else None


def _agree(first: Tensor, second: Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    return bool((first - second).norm() <= TOLERANCE * first.norm())


def _differs() -> Unsupported:
    return Unsupported(
        "a block gave another result when `--with checkpoint` repeated it, so its gradients would "
        "be wrong. `--with save-on-host` repeats nothing."
    )


def _needs_gradients(module: nn.Module, given: list[Any]) -> bool:
    tensors = (one for one in (*given, *module.parameters()) if isinstance(one, Tensor))
    return any(one.requires_grad for one in tensors)


def _check_repeatable(module: nn.Module, given: list[Any]) -> None:
    if calls.is_checkpointed_by_program():
        raise Declined("the program checkpoints a block itself")
    if calls.in_transform():
        raise Declined("a block is called in a function transform")
    if calls.is_sharded(module):
        raise Declined("the weights are sharded, so use the library's own checkpointing")
    if any(isinstance(one, Tensor) and one.is_inference() for one in given):
        raise Declined("a block's input was made in inference mode")


def install(names: str, has_values: bool) -> None:
    """In a rehearsal, results have no values to compare."""
    blocks, counts = Blocks(names), Counter[int]()

    def call(original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        is_wanted = module in blocks and torch.is_grad_enabled() and not _thread.is_in_block
        if is_wanted and _needs_gradients(module, given := tree_leaves((arguments, keywords))):
            try:
                _check_repeatable(module, given)
                block = _Call(module, arguments, keywords)
            except Declined as reason:
                notes.declined("checkpoint", reason)
            else:
                counts[id(module)] += 1
                is_checked = has_values and counts[id(module)] <= CHECKED_CALLS
                return block.run(lambda: original(module, *arguments, **keywords), is_checked)
        return original(module, *arguments, **keywords)

    calls.wrap(call)
