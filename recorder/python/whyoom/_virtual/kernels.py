"""Skips the compiling and tuning of Triton's kernels, which would never run.

Inductor still plans its buffers and writes the code that allocates them, so those are real.
"""

from types import SimpleNamespace
from typing import Any

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._virtual import remarks


def _compile(*_: Any, **__: Any) -> SimpleNamespace:
    remarks.tell("Compiled")
    return SimpleNamespace(run=lambda *_, **__: None)


def _describe(_: object, device: int) -> dict[str, int]:
    """Triton's description of the device. The constants are those of
    `virtual-gpu/src/properties.rs`."""
    import torch

    gpu = torch.cuda.get_device_properties(device)
    return {
        "multiprocessor_count": gpu.multi_processor_count,
        "max_shared_mem": getattr(gpu, "shared_memory_per_block_optin", 48 << 10),
        "max_num_regs": 1 << 16,
        "warpSize": 32,
        "sm_clock_rate": 1_500_000,
        "mem_clock_rate": 1_500_000,
        "mem_bus_width": 384,
    }


def install() -> None:
    @when_imported("torch._inductor.async_compile")
    def _(module: Any) -> None:
        replace(module.AsyncCompile, "triton", _compile)

    @when_imported("triton.runtime.jit")
    def _(module: Any) -> None:
        replace(module.JITFunction, "run", lambda *_, **__: None)

    @when_imported("triton.runtime.autotuner")
    def _(module: Any) -> None:
        replace(module.Autotuner, "_bench", lambda *_, **__: [1.0, 1.0, 1.0])

    @when_imported("triton.backends.nvidia.driver")
    def _(module: Any) -> None:
        # These would build their helpers with a C compiler.
        module.CudaUtils.__init__ = lambda self: None
        module.CudaUtils.get_device_properties = _describe
