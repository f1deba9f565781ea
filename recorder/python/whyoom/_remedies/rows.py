"""Proves that a call treats each row of its input by itself, so that it can be made in pieces.

The call is traced twice on fake inputs, with two numbers of rows. A dimension whose size differs
between the traces holds rows. Each operator must then be of a kind that is known not to mix them.
A "row" is an entry along any one axis: a sample, a frame or a token.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from whyoom._remedies.notes import Declined

_RESHAPES = {"view", "unsqueeze", "squeeze", "squeeze_", "unsqueeze_"}
_COPIES = {
    *("_to_copy", "copy_", "detach", "alias", "t", "transpose", "permute", "expand", "fill_"),
    *("zero_", "zeros_like", "ones_like", "full_like", "empty_like", "masked_fill", "masked_fill_"),
    *("gelu", "gelu_", "_prelu_kernel", "hardswish", "hardswish_", "leaky_relu_", "lift_fresh"),
}
"""These treat each element by itself, but lack the tag that says so."""
_FILLS = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_ALONG_DIM = {
    *("_softmax", "_safe_softmax", "_log_softmax", "sum", "mean", "amax", "amin", "max", "min"),
    *("argmax", "argmin", "var", "std", "var_mean", "logsumexp", "linalg_vector_norm", "cumsum"),
    *("cat", "slice", "select", "split", "split_with_sizes", "unbind", "flip", "roll", "glu"),
    *("sort", "topk", "any", "all", "index_select"),
}
"""These work along the dimensions that their `dim` names, and keep the others apart."""
_BY_FIRST_DIM = (
    *("convolution", "native_group_norm", "upsample_", "_upsample_", "pixel_", "im2col", "col2im"),
    *("max_pool", "avg_pool", "_adaptive_", "adaptive_", "grid_sampler", "cudnn_grid_sampler"),
    *("reflection_pad", "replication_pad", "_scaled_dot_product"),
)
"""How the names start of those that keep the entries of their first dimension apart."""
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit_no_training"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_SIZES = {"size", "stride", "N", "repeats"}
"""Arguments that may depend on the number of rows."""
_MIXES = "it may mix its rows"


@dataclass(frozen=True)
class Seen:
    """A tensor in a trace."""

    identity: int
    shape: tuple[int, ...]


@dataclass
class Step:
    operator: Any
    name: str
    arguments: dict[str, Any]
    results: Any


def _written(operator: Any, arguments: dict[str, Any]) -> list[Any]:
    parameters = (one for one in operator._schema.arguments if one.alias_info)
    written = [arguments[one.name] for one in parameters if one.alias_info.is_write]
    return [one for one in tree_leaves(written) if one is not None]


class Trace(TorchDispatchMode):
    """Lists the operators that run under it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._made: set[int] = set()
        """The ids of the tensors whose memory is the call's own."""
        self._identities: dict[int, tuple[Tensor, int]] = {}

    def seen(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        _, identity = self._identities.setdefault(id(value), (value, len(self._identities)))
        return Seen(identity, tuple(value.shape))

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._identities.values()]

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, op.overloadpacket.__name__
        if op.namespace == "prim":
            return op(*arguments, **keywords)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:  # Under inference mode, such an operator arrives whole.
                return op.decompose(*arguments, **keywords)
        parameters = op._schema.arguments
        given = {one.name: one.default_value for one in parameters}
        given |= {one.name: value for one, value in zip(parameters, arguments, strict=False)}
        given |= keywords
        given, written = tree_map(self.seen, given), _written(op, given)
        # An operator with no fake input really runs, so these two are refused before that.
        if torch.Tag.nondeterministic_seeded in op.tags and given.get("dropout_p") != 0:
            raise Declined("it draws random numbers")
        if not all(id(one) in self._made for one in written):
            raise Declined("it changes a tensor in place")
        result = op(*arguments, **keywords)
        if name == "clone":  # Whether a reshape copies may depend on the sizes.
            self._identities[id(result)] = result, given["self"].identity
        else:
            name = "view" if name in ("_unsafe_view", "_reshape_alias") else name
            self.steps.append(Step(op, name, given, tree_map(self.seen, result)))
        if not op.is_view or name == "lift_fresh" or id(arguments[0]) in self._made:
            self._made.update(id(one) for one in tree_leaves(result) if isinstance(one, Tensor))
        return result


@dataclass(frozen=True)
class Rows:
    """Where a tensor has its rows. `[rows * 77, 768]` has them on axis 0, `inner` 77 apart."""

    axis: int
    inner: int


class Proof:
    def __init__(self, counts: tuple[int, int], inputs: list[Seen], axis: int) -> None:
        self._counts = counts
        self.rows = {one.identity: Rows(axis, 1) for one in inputs}

    def check(self, first: list[Step], second: list[Step]) -> None:
        """Raises `Declined` unless the rows stay apart."""
        if [step.name for step in first] != [step.name for step in second]:
            raise Declined("what it does depends on the number of rows")
        for one, other in zip(first, second, strict=True):
            self._check_step(one, other)

    def _axis(self, one: Seen, other: Seen) -> int | None:
        if len(one.shape) != len(other.shape):
            raise Declined(_MIXES)
        axes = [axis for axis, size in enumerate(one.shape) if size != other.shape[axis]]
        few, many = self._counts
        if len(axes) > 1 or any(one.shape[at] * many != other.shape[at] * few for at in axes):
            raise Declined(_MIXES)
        return axes[0] if axes else None

    def _check_step(self, step: Step, other: Step) -> None:
        inputs = self._inputs_with_rows(step, other)
        pairs = zip(tree_leaves(step.results), tree_leaves(other.results), strict=True)
        results = [(a, self._axis(a, b)) for a, b in pairs if isinstance(a, Seen)]
        with_rows = [(one, axis) for one, axis in results if axis is not None]
        if not with_rows:
            if inputs and step.name not in _FILLS:
                raise Declined(_MIXES)
            return
        # Kernels return their statistics and workspaces after the main result.
        if results[0][1] is None or not _keeps_rows_apart(step, inputs):
            raise Declined(_MIXES)
        for one, axis in with_rows:
            self.rows[one.identity] = Rows(axis, self._inner(step, inputs, one, axis))

    def _inputs_with_rows(self, step: Step, other: Step) -> list[tuple[str, Seen, Rows]]:
        found = []
        for name, value in step.arguments.items():
            leaves, others = tree_leaves(value), tree_leaves(other.arguments[name])
            if len(leaves) != len(others):
                raise Declined(_MIXES)
            for one, counterpart in zip(leaves, others, strict=True):
                if isinstance(one, Seen) and self._axis(one, counterpart) is not None:
                    if one.identity not in self.rows:
                        raise Declined(_MIXES)
                    found.append((name, one, self.rows[one.identity]))
                elif not isinstance(one, Seen) and one != counterpart and name not in _SIZES:
                    raise Declined("it computes with the number of rows")
        return found

    def _inner(self, step: Step, inputs: list[tuple[str, Seen, Rows]], result: Seen, axis: int) -> int:  # fmt: skip
        size = result.shape[axis] // self._counts[0]
        if not inputs or step.name in _FILLS:
            return size
        inners = {rows.inner for _, _, rows in inputs}
        if step.name in _RESHAPES:
            _, source, rows = inputs[0]
            distance = rows.inner * prod(source.shape[rows.axis + 1 :])
            inner, rest = divmod(distance, prod(result.shape[axis + 1 :]) or 1)
            inners = set() if rest or not inner or size % inner else {inner}
        if len(inners) != 1:
            raise Declined(_MIXES)
        return inners.pop()


def _keeps_rows_apart(step: Step, inputs: list[tuple[str, Seen, Rows]]) -> bool:
    name, arguments = step.name, step.arguments
    if name in _FILLS or name in ("expand", "repeat"):
        return True
    if name in _RESHAPES or name in _COPIES or torch.Tag.pointwise in step.operator.tags:
        return bool(inputs)
    axes = {(argument, rows.axis, len(one.shape)) for argument, one, rows in inputs}
    if not axes:
        return False
    if name in _ALONG_DIM:
        dims = tree_leaves(arguments.get("dim", arguments.get("dims")))
        if name == "slice" and arguments["start"] in (0, None) and (arguments["end"] or 0) >= 2**62:
            return arguments["step"] == 1 or all(axis != dims[0] % n for _, axis, n in axes)
        is_named = bool(dims) and None not in dims and "index" not in {it[0] for it in axes}
        return is_named and all(axis != dim % rank for _, axis, rank in axes for dim in dims)
    if name in _BATCH_NORMS:
        return not arguments.get("training") and all(it[:2] == ("input", 0) for it in axes)
    if name.startswith(_BY_FIRST_DIM):
        least_rank = 4 if name.startswith("pixel_") else 3  # With fewer, it has no samples.
        return all(it != "weight" and axis == 0 and rank >= least_rank for it, axis, rank in axes)
    if name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        return all(it in ("query", "key", "value", "src", "mask") and not at for it, at, _ in axes)
    if name in ("index", "_unsafe_index"):
        indexed = [at for at, index in enumerate(arguments["indices"]) if index is not None]
        return all(argument == "self" and axis not in indexed for argument, axis, _ in axes)
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return True  # Its `normalized_shape` would differ if it had the rows.
    if name == "constant_pad_nd":
        return all(not any(arguments["pad"][2 * (n - 1 - axis) :][:2]) for _, axis, n in axes)
    if name == "embedding":
        return all(argument == "indices" for argument, _, _ in axes)
    if name in _PRODUCTS:
        left, right = ("batch1", "batch2") if name == "baddbmm" else ("mat1", "mat2")
        left = "self" if name in ("mm", "bmm") else left
        summed = {left: 1, right: 2}
        return all(axis != rank - summed.get(argument, 0) for argument, axis, rank in axes)
    return False
