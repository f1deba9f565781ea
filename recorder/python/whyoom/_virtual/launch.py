"""Whether a rehearsal is possible here, and the variables that put the virtual GPU in place."""

import importlib.util
import os
import re
import sys
from pathlib import Path

LIBRARIES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
_CUDA_VERSIONS = ("12", "13")
_CUDA_BUILD = "`pip install torch` gives one that needs no GPU to install"


def obstacle() -> str | None:
    """Judges without importing torch, which takes seconds."""
    if sys.platform != "linux":
        return "the virtual GPU runs only on Linux. WSL, a container or Colab will do"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return "torch is not installed in this Python"
    source = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    cuda = re.search(r"^cuda\b[^=\n]*= '(\d+)", source, re.MULTILINE)
    if cuda is None or cuda[1] not in _CUDA_VERSIONS:
        return f"this torch is no build for CUDA 12 or 13; {_CUDA_BUILD}"
    return None


def _links(folder: Path) -> str:
    return " ".join(str(folder / name) for name in LIBRARIES)


def preload(folder: Path) -> str:
    """`LD_PRELOAD` cannot hold a space or a colon, so it names links in `folder`."""
    for name in LIBRARIES:
        (folder / name).symlink_to(Path(__file__).with_name(name))
    return _links(folder)


def restart_if_not_preloaded(folder: Path) -> None:
    """Launch scripts set `LD_PRELOAD` for tcmalloc, and so drop the virtual GPU."""
    theirs = os.environ.get("LD_PRELOAD", "")
    if _links(folder) not in theirs:
        os.environ["LD_PRELOAD"] = f"{_links(folder)} {theirs}".strip()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def environment(variables: dict[str, str], folder: Path) -> dict[str, str]:
    """`folder` is removed at the end. What is tuned on a virtual GPU must not outlast it."""
    ours = {
        "LD_PRELOAD": f"{preload(folder)} {variables.get('LD_PRELOAD', '')}".strip(),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # In a large job, torch would otherwise wait for several ranks' ids.
        "TORCH_NCCL_RANKS_PER_ROOT": str(1 << 30),
    }
    return {name: it for name, it in variables.items() if name != "CUDA_VISIBLE_DEVICES"} | ours
