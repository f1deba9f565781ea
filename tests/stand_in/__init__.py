"""Builds the stand-in CUDA library for the torch of this Python. See cuda.cpp."""

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("cuda.cpp")
BUILDS = Path(__file__).parents[2] / "target" / "stand-in"
CALLERS = [
    "torch_cuda",
    "c10_cuda",
    "torch_python",
    "torch_cpu",
    "torch_nvshmem",
    "torch_cuda_linalg",
]
FAKED = re.compile(r"__cuda|cuda[A-Z]|cublas|cudnn[A-Z]|cu[A-Z]")
KEPT_REAL = re.compile(r"GetVersion|CudartVersion|cudnnGetErrorString")


def _torch():
    return Path(importlib.util.find_spec("torch").origin).parent


def _cuda_version():
    found = re.search(r"cuda[^=\n]*= '(\d+)\.(\d+)", (_torch() / "version.py").read_text())
    return found and int(found[1]) * 1000 + int(found[2]) * 10


def is_possible():
    """It needs the CUDA build of torch from PyPI, which brings the headers."""
    return bool(_cuda_version()) and (_torch().parent / "nvidia").is_dir()


def _symbols(*arguments):
    listing = subprocess.run(["nm", *arguments], check=True, capture_output=True, text=True).stdout
    return {line.split()[-1].split("@")[0] for line in listing.splitlines() if line.strip()}


def _build(folder):
    packages = _torch().parent
    runtime = next(packages.glob("nvidia/*/include/driver_types.h")).parent
    # The runtime's headers include crt/, which only triton's package has.
    includes = [
        runtime,
        packages / "nvidia/cudnn/include",
        packages / "triton/backends/nvidia/include",
    ]
    compile_ = ["c++", "-std=c++17", "-O1", "-fPIC", f"-DCUDA_VERSION_NUMBER={_cuda_version()}"]
    subprocess.run(
        [*compile_, *(f"-I{path}" for path in includes), "-c", SOURCE, "-o", folder / "cuda.o"],
        check=True,
    )
    callers = [path for name in CALLERS if (path := _torch() / f"lib/lib{name}.so").exists()]
    wanted = {
        name
        for name in _symbols("-D", "-u", *callers)
        if FAKED.match(name) and not KEPT_REAL.search(name)
    }
    missing = sorted(wanted - _symbols("--defined-only", folder / "cuda.o"))
    (folder / "rest.cpp").write_text(
        "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in missing)
    )
    link = [*compile_, "-shared", "-o"]
    subprocess.run(
        [
            *link,
            folder / "libcuda.so.1",
            "-Wl,-soname,libcuda.so.1",
            folder / "cuda.o",
            folder / "rest.cpp",
            "-ldl",
        ],
        check=True,
    )
    # As the toolkit's stub, which fails every call.
    stubs = sorted(name for name in _symbols(folder / "cuda.o") if re.match("cu[A-Z]", name))
    (folder / "stub.cpp").write_text(
        "".join(f'extern "C" int {name}() {{ return 34; }}\n' for name in stubs)
    )
    stub = [folder / "libcuda.so", "-Wl,-soname,libcuda.so", folder / "stub.cpp"]
    subprocess.run([*link, *stub], check=True)
    # NVML's functions are in that library too. These empty ones lend it their names.
    for name in ("libnvidia-ml.so.1", "libnvidia-ml.so"):
        empty = [
            "-x",
            "c++",
            os.devnull,
            "-x",
            "none",
            "-Wl,--no-as-needed",
            folder / "libcuda.so.1",
        ]
        subprocess.run([*link, folder / name, f"-Wl,-soname,{name}", *empty], check=True)


@functools.cache
def _folder():
    identity = (
        SOURCE.read_bytes() + Path(__file__).read_bytes() + (_torch() / "version.py").read_bytes()
    )
    folder = BUILDS / hashlib.sha256(identity).hexdigest()[:12]
    if not folder.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=BUILDS))
        _build(draft)
        try:
            draft.rename(folder)
        except OSError:
            assert folder.exists(), "only another test process's finished build may be in the way"
    return folder


def environment(**settings):
    """The variables that put it in place. `mb=512` becomes FAKE_CUDA_MB, and so on."""
    names = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
    variables = {f"FAKE_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    preload = " ".join(str(_folder() / name) for name in names)
    return variables | {
        "LD_PRELOAD": preload,
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }


def main():
    """Runs the command line's command on the stand-in."""
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
