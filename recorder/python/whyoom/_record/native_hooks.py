"""Installs the native hooks, and checks them against what Python can see for itself."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

from whyoom import _native
from whyoom._search import stack_frames


def fallback(obstacle: str) -> str:
    """Tells the user what is used in place of the hooks, and what that can see."""
    sees = (
        "It leaves out CPU tensors, shapes, modules, operators and exact block sizes."
        if torch.cuda._is_compiled()
        else "It sees only CUDA memory, and this torch has none, so nothing can be recorded here."
    )
    return f"PyTorch's memory history, because {obstacle}. {sees}"


@functools.cache
def obstacle() -> str | None:
    """Why the native hooks cannot be used here, or None once they are installed and tested."""
    try:
        _prepare_frames()
        if os.environ.get("WHYOOM_FALLBACK"):
            return "WHYOOM_FALLBACK is set"
        if torch.version.hip:
            return "this is a ROCm build of torch"
        operators = torch._C._dispatch_get_all_op_names()
        _native.install_hooks(_library_folder(), torch.version.cuda is not None, operators)
        _test_hooks()
    except RuntimeError as error:
        return str(error)
    return None


@functools.cache
def sees_reads() -> bool:
    """Whether the hooks can find an operator's arguments in this torch, and so see which blocks it
    reads. They learn where those are from one known call. See `sys/hooks/arguments.rs`."""
    with torch._C.DisableTorchFunction():
        tensor = torch.empty(7, 13, device="cpu")
        addresses = tensor._cdata, tensor.untyped_storage()._cdata, tensor.data_ptr()
        return _native.learn_arguments(addresses, lambda: torch.cat([tensor, tensor], 0))


def _prepare_frames() -> None:
    """Lets the hooks read this Python's frames, and checks that they read this very one rightly."""
    if sys.implementation.name != "cpython" or hasattr(sys, "gettotalrefcount"):
        raise RuntimeError("this is not a release build of CPython")

    def lookup(name: str) -> int | None:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value

    _native.prepare_frames(torch.nn.Module._wrapped_call_impl.__code__, lookup)
    if dict(stack_frames.variables(sys._getframe())).get("lookup") is not lookup:
        raise RuntimeError("this Python's frames are not laid out as expected")


def _library_folder() -> Path:
    """PyPI's torch keeps its libraries in the package, and conda's in the environment."""
    folders = [Path(torch.__file__).parent / "lib", Path(sys.prefix) / "lib"]
    return next((folder for folder in folders if (folder / "libc10.so").exists()), folders[0])


def _test_hooks() -> None:
    def allocate() -> None:
        torch.empty(3, 5, dtype=torch.float64, device="cpu")

    expected = ("float64[3, 5]", "allocate", allocate.__code__.co_firstlineno + 1, True)
    with torch._C.DisableTorchFunction():
        seen = _native.self_test(allocate)
    if expected not in seen:
        raise RuntimeError(f"the hooks failed their self-test: they saw {seen}")
