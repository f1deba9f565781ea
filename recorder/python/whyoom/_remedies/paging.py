"""A weight whose values wait on the host while it is not in use.

The Parameter stays the same object, with its shape, dtype and device. While its values are away,
its class is `Absent`, whose every use fetches them first. Its data is then a placeholder that raises
if compiled code reads it directly.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from whyoom._remedies import calls, moving, writes

_C: Any = torch._C
_DATA: Any = _C.TensorBase.data
_NEEDS_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
"""The properties that read a tensor's values. The others, such as `shape` and `grad`, do not."""
_NEEDS_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_"),
    *("_has_compatible_shallow_copy_type", "_is_view"),
}
_READ_DIRECTLY = (
    "whyoom: compiled code has read a weight that `--with offload` or `--with stream` keeps on the "
    "host. This program needs another remedy."
)

lock = threading.RLock()
_weights: Any = WeakIdKeyDictionary()
"""Each paged parameter's `Weight`."""
_present: Any = WeakIdKeyDictionary()
"""The paged parameters that have their values now."""
_staying: Any = WeakIdKeyDictionary()
"""The parameters that are never to be paged again."""
make_room: Callable[[list[Tensor]], None] = lambda wanted: None  # noqa: E731
"""Is called before weights are fetched. `residence.py` sets it."""


class Weight:
    def __init__(self, host: Tensor | None) -> None:
        self.host = host
        """`None` if the values on the GPU may be newer."""
        self.aliases: Any = WeakIdKeyDictionary()
        """Those that `detach()` has given while the values were away."""
        self.version = -1
        """The parameter's count of changes when it was last fetched."""


@contextlib.contextmanager
def _unobserved(parameter: Tensor) -> Iterator[None]:
    with (
        lock,
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
        torch.inference_mode(parameter.is_inference()),
        torch.no_grad(),
    ):
        yield


@functools.cache
def _placeholder(dtype: torch.dtype, device: torch.device, is_inference: bool) -> Tensor:
    with torch.inference_mode(is_inference):
        one = torch.empty((), dtype=dtype, device=device)
    _C._set_storage_data_ptr_access_error_msg(one.untyped_storage()._cdata, _READ_DIRECTLY)
    return one


def is_paged(tensor: object) -> bool:
    return type(tensor) in (Absent, Present)


def can_page(parameter: Tensor) -> bool:
    """Subclasses, such as quantised and sharded weights, manage their own memory."""
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        return False
    return parameter.nbytes > moving.SMALLEST and parameter not in _staying


def adopt(parameter: Tensor) -> None:
    """Starts to page a parameter that is on the GPU, if it can be."""
    if can_page(parameter) and calls.is_accelerator(parameter.device):
        with lock:
            _weights[parameter], _present[parameter] = Weight(None), True
            parameter.__class__ = Present


def move(parameter: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    """Does what `parameter.data = convert(parameter)` would, without fetching the values.

    `convert` may change only the device, the dtype and the memory format.
    """
    _resolve_aliases(parameter)
    evict([parameter])
    if type(parameter) is Present:
        return release(parameter)
    with _unobserved(parameter):
        is_absent = type(parameter) is Absent
        sample = convert(parameter.new_empty([2] * parameter.dim()))
        if not is_absent and not (parameter.is_cpu and calls.is_accelerator(sample.device)):
            return
        host = _weights[parameter].host if is_absent else _DATA.__get__(parameter)
        if not is_absent:
            _DATA.__set__(parameter, host.new_empty(0))
        # A real move would part the weight from any alias that the program has of it.
        layout = torch.preserve_format if sample.is_contiguous() else _channels_last(sample)
        host = host.to(sample.dtype, memory_format=layout, copy=moving.has_aliases(host))
        if calls.is_accelerator(sample.device):
            _weights[parameter] = Weight(host)
            _leave(parameter, host, sample.device)
        else:
            release(parameter)
            _DATA.__set__(parameter, host.to(sample.device))


def _channels_last(sample: Tensor) -> torch.memory_format:
    return torch.channels_last if sample.dim() == 4 else torch.channels_last_3d


def _leave(parameter: Tensor, host: Tensor, device: torch.device) -> None:
    placeholder = _placeholder(host.dtype, device, parameter.is_inference())
    _DATA.__set__(parameter, placeholder.expand(host.shape))
    parameter.__class__ = Absent
    _present.pop(parameter, None)


def fetch(parameters: Iterable[Tensor]) -> None:
    with lock:
        paged = [one for one in parameters if is_paged(one)]
        if any(type(one) is Absent for one in paged):
            make_room(paged)
        for parameter in paged:
            if type(parameter) is Absent:
                upload(parameter)
    if paged and paged[0].is_cuda and torch.cuda.is_current_stream_capturing():
        keep_for_good(paged)  # A CUDA graph is replayed with the addresses that it captured.


def upload(parameter: Tensor) -> None:
    """`semantics/src/frames.rs` knows this function's allocations to be parameters."""
    with _unobserved(parameter):
        weight = _weights[parameter]
        _DATA.__set__(parameter, weight.host.to(parameter.device, copy=True))
        weight.version = -1 if parameter.is_inference() else parameter._version
        parameter.__class__, _present[parameter] = Present, True


def present() -> list[Tensor]:
    with lock:
        return list(_present.keys())


def evict(parameters: Iterable[Tensor]) -> int:
    """Sends away those that nothing else refers to, and returns how many those were. A view, or a
    graph that backward will run, keeps a weight on the GPU for as long as it lives."""
    count = 0
    for parameter in parameters:
        with _unobserved(parameter):
            if type(parameter) is not Present or _is_in_use(parameter):
                continue
            if count == 0 and parameter.is_cuda:
                torch.cuda.synchronize(parameter.device)  # Another stream may be reading it.
            weight = _weights[parameter]
            if weight.host is None or weight.version < 0 or weight.version != parameter._version:
                weight.host = moving.to_host(parameter)
            _leave(parameter, weight.host, parameter.device)
            count += 1
    if count:
        torch.clear_autocast_cache()  # It has copies of weights.
    return count


def _is_in_use(parameter: Tensor) -> bool:
    return moving.is_held_by_torch(parameter) or moving.has_aliases(parameter)


def release(parameter: Tensor) -> None:
    """Makes it an ordinary Parameter again, with whatever data it has."""
    with lock:
        _weights.pop(parameter, None)
        _present.pop(parameter, None)
        parameter.__class__ = nn.Parameter


def keep_for_good(parameters: Iterable[Tensor]) -> None:
    """For weights that code may read or write without being seen."""
    with lock:
        for parameter in parameters:
            if type(parameter) is Absent:
                make_room([parameter])
                upload(parameter)
            if is_paged(parameter):
                release(parameter)
            _staying[parameter] = True


def _gives_address(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if _C._is_torch_function_enabled():  # whyoom's own code has switched that off.
            keep_for_good([self])
        return getattr(Tensor, name)(self, *arguments, **keywords)

    return method


class Present(nn.Parameter):
    """A paged weight that has its values. Operators take it for an ordinary Parameter."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """Libraries make a parameter's successor with `type(parameter)(...)`."""
        return nn.Parameter(*arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        adopt(copy := super().__deepcopy__(memo))  # type: ignore[no-untyped-call]
        return copy

    @property
    def data(self) -> Any:
        with lock:
            fetch([self])
            if weight := _weights.get(self):
                weight.host = None  # A write through `.data` is not counted as a change.
            with _C.DisableTorchFunctionSubclass():
                return writes.get_data(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            with lock:
                fetch_arguments([values])
                _resolve_aliases(self)
                release(self)
                writes.set_data(self, values)

    data_ptr = _gives_address("data_ptr")
    untyped_storage = _gives_address("untyped_storage")
    _typed_storage = _gives_address("_typed_storage")


def _torch_function(
    _: type, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        needs_values = getattr(getattr(owner, "fget", owner), "__name__", "") in _NEEDS_VALUES
    else:
        needs_values = name not in _NEEDS_NO_VALUES
    with lock:
        if name == "detach" and type(arguments[0]) is Absent:
            return _alias_of(arguments[0])
        if needs_values:
            fetch_arguments(tree_leaves((arguments, keywords)))
            return function(*arguments, **keywords or {})
        with _C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})


class Absent(Present):
    __torch_function__: Any = classmethod(_torch_function)


class AbsentAlias(Tensor):
    """What `detach()` gives for an absent weight, so that `state_dict()` fetches nothing. At its
    first use, it becomes an ordinary alias of the weight."""

    whyoom_weight: Tensor
    __torch_function__: Any = classmethod(_torch_function)


def _alias_of(parameter: Tensor) -> Tensor:
    with _C.DisableTorchFunctionSubclass():
        alias: Any = parameter.detach()
    alias.__class__, alias.whyoom_weight = AbsentAlias, parameter
    _weights[parameter].aliases[alias] = True
    return alias  # type: ignore[no-any-return]


def _resolve_aliases(parameter: Tensor) -> None:
    """Call this before a weight gets other data, since its aliases must keep the old."""
    if weight := _weights.get(parameter):
        fetch_arguments([one for one in weight.aliases if type(one) is AbsentAlias])


def fetch_arguments(values: list[Any]) -> None:
    """Gives values to all absent weights and aliases among these."""
    aliases = {id(one): one for one in values if type(one) is AbsentAlias}.values()
    fetch([*values, *(alias.whyoom_weight for alias in aliases)])
    for alias in aliases:
        with _unobserved(alias):
            _DATA.__set__(alias, _DATA.__get__(vars(alias).pop("whyoom_weight")))
        alias.__class__ = Tensor  # type: ignore[assignment]
