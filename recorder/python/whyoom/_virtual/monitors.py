"""Answers `cuda.bindings.runtime`, with which programs log their memory. It has a copy of CUDA's
runtime built in, which the virtual GPU cannot take the place of."""

import ctypes
from typing import Any

from whyoom._import_hook import when_imported


def install() -> None:
    @when_imported("cuda.bindings.runtime")
    def _(module: Any) -> None:
        def ask(name: str, *results: Any) -> tuple[Any, ...]:
            status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*map(ctypes.byref, results))
            return module.cudaError_t(status), *(result.value for result in results)

        module.cudaMemGetInfo = lambda: ask("cudaMemGetInfo", ctypes.c_size_t(), ctypes.c_size_t())
        module.cudaGetDeviceCount = lambda: ask("cudaGetDeviceCount", ctypes.c_int())
        module.cudaGetDevice = lambda: ask("cudaGetDevice", ctypes.c_int())
