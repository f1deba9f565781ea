"""Keeps large weights out of the host's memory: they are neither initialised nor converted.

Memory that nothing has written takes no room, and the virtual GPU does not read what is copied to it.
"""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from whyoom import _native
from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._virtual import remarks, storages, values
from whyoom._virtual.call import Call

_weights = storages.ByStorage[bool]()
"""The storages that are known to hold large weights."""
_parameters = weakref.WeakValueDictionary[int, Tensor]()
_libc = ctypes.CDLL(None)
_JOINS = {"cat", "stack"}


class _Unwritten:
    """Counts the bytes that a real run would have written, for the report's figure of the host."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._total = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._sizes:
            self._sizes[key] = storage.nbytes()
            self._change(storage.nbytes())
            weakref.finalize(storage, lambda: self._change(-self._sizes.pop(key)))

    def _change(self, size: int) -> None:
        self._total += size
        _native.set_unwritten_bytes(self._total)


_unwritten = _Unwritten()


def _is_large(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.numel() > values.MOST_FLOATS


def _is_weight(tensor: Tensor) -> bool:
    return _is_large(tensor) and (bool(_weights.get(tensor)) or storages.is_mapped(tensor))


def _clear(storage: torch.UntypedStorage) -> None:
    """Fills a storage with zeros, and gives its whole pages back to the operating system."""
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)


def shortcut(call: Call) -> tuple[Callable[[], Tensor], Callable[[Tensor], None]] | None:
    """Skips an operator on the host that changes a large weight in place, copies one, or joins some.

    Returns the call to make instead and what to do with its result, or None for any other operator.
    """
    if (
        call.name in _JOINS
        and not call.written
        and call.inputs
        and all(map(_is_weight, call.inputs))
    ):
        joined = call.op(
            [one.to("meta") for one in call.inputs], *call.arguments[1:], **call.keywords
        )
        return partial(torch.empty_like, joined, device="cpu"), clear
    if not (
        call.name.endswith("_") and len(call.written) == 1 and _is_large(target := call.written[0])
    ):
        return None
    if not (_is_weight(target) or (call.name == "copy_" and any(map(_is_weight, call.inputs)))):
        return None
    return partial(next, iter([target])), clear


def clear(weight: Tensor) -> None:
    """Frees the memory of a weight on the host, whose values mean nothing in a rehearsal."""
    storage = weight.untyped_storage()
    if storage.resizable() and not storage.is_shared():  # Not mapped from a file.
        _clear(storage)
    _weights.set(storage, True)
    _unwritten.add(storage)


def is_download(call: Call) -> bool:
    """Whether the call copies a weight to the host, as saving and offloading do. The copy can be all
    zeros, which take no room in memory or on disk."""
    if call.name != "copy_" or not _is_large(target := call.written[0]):
        return False
    source = call.arguments[1]
    fills_storage = target.numel() * target.element_size() == storages.size(target)
    return fills_storage and (bool(_weights.get(source)) or storages.address(source) in _on_gpu())


def note_on_gpu(weight: Tensor) -> None:
    _weights.set(weight.untyped_storage(), True)


def _on_gpu() -> set[int]:
    """The addresses of the parameters' storages."""
    return {storages.address(one) for one in _parameters.values() if one.is_cuda}


def is_upload(call: Call) -> bool:
    """Whether the call is a plain copy of a weight to the GPU, which can be skipped. It allocates
    nothing there, but may first convert the whole weight on the host."""
    if call.name != "copy_" or any(call.arguments[2:]) or not call.written[0].is_contiguous():
        return False
    return any(map(_is_weight, call.inputs))


def _register(_module: object, _name: str, parameter: Tensor | None) -> None:
    if type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided:
        _parameters[id(parameter)] = parameter
        if _is_large(parameter):
            _weights.set(parameter.untyped_storage(), True)


def _map(original: Callable[..., Any], filename: str, *arguments: Any, **keywords: Any) -> Any:
    """Wraps `UntypedStorage.from_file`, which safetensors and `torch.load(mmap=True)` call."""
    storage = original(filename, *arguments, **keywords)
    storages.mapped_files.add(storage)
    return storage


def _save(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    remarks.tell("Saved")
    return original(*arguments, **keywords)


def install() -> None:
    replace(torch.serialization, "_save", _save)
    when_imported("safetensors.torch")(lambda module: replace(module, "save_file", _save))
    torch.nn.modules.module.register_module_parameter_registration_hook(_register)
    replace(torch.UntypedStorage, "from_file", _map)
