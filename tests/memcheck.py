"""Runs the hooks under valgrind, on the virtual GPU: `./run valgrind`.

torch and Python have findings of their own, so only those at the recorder's code count.
"""

import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import virtual_gpu
from harness import PORTABLE, PROGRAMS, ask, call, problems

NEAR_THE_TOP = 3
"""A bad pointer may be used a call or two further down, as by `strlen`."""

ROUTES = {
    "caching allocator": {},
    "stream-ordered pool": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "operators": PORTABLE,
}


def is_pythons_zero(error):
    """Python 3.11 multiplies an unset digit by 0 to find its zero, which taints that pointer."""
    origin = error.findall("stack[2]/frame/fn")
    return error.findtext("kind").startswith("Uninit") and any(
        name.text == "_PyLong_New" for name in origin
    )


def is_ours(error):
    objects = [frame.findtext("obj", "") for frame in error.find("stack")]
    return any("whyoom/_native" in name for name in objects[:NEAR_THE_TOP])


def count_errors(route, folder):
    log, trace = Path(folder, f"{route}.xml"), Path(folder, f"{route}.whyoom")
    valgrind = ["valgrind", "--xml=yes", f"--xml-file={log}", "--child-silent-after-fork=yes"]
    valgrind += ["--leak-check=no", "--show-leak-kinds=none", "--error-limit=no"]
    valgrind += ["--track-origins=yes"]
    env = virtual_gpu.environment(mb=256) | {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": "1"}
    env |= ROUTES[route]
    done = call(*valgrind, sys.executable, PROGRAMS / "every_hook.py", trace, env=env, timeout=None)
    said = [line for line in done.stderr.splitlines() if "whyoom:" in line]
    assert done.returncode == 0 and all("WHYOOM_FALLBACK" in line for line in said), done.stderr
    report, errors = ask("report", trace), ElementTree.parse(log).findall("error")
    assert report["complete"] and problems(report), "the recorder did not do its work"
    ours = [error for error in errors if is_ours(error) and not is_pythons_zero(error)]
    for error in ours:
        print(error.findtext("what"), *(name.text for name in error.iter("fn")), sep="\n  ")
    print(f"{route}, {report['events']} events: {len(ours)} of {len(errors)} errors are ours")
    return len(ours)


with tempfile.TemporaryDirectory() as folder:
    sys.exit(sum(count_errors(route, folder) for route in ROUTES) > 0)
