"""Runs the hooks under valgrind, on the virtual GPU: `./run valgrind`.

torch and Python have findings of their own, so only those at the recorder's code count.
"""

import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import virtual_gpu
from harness import PROGRAMS, ask, call, problems

NEAR_THE_TOP = 3
"""A bad pointer may be used a call or two further down, as by `strlen`."""


def is_ours(error):
    objects = [frame.findtext("obj", "") for frame in error.find("stack")]
    return any("whyoom/_native" in name for name in objects[:NEAR_THE_TOP])


with tempfile.TemporaryDirectory() as folder:
    log, trace = Path(folder, "log.xml"), Path(folder, "run.whyoom")
    valgrind = ["valgrind", "--xml=yes", f"--xml-file={log}", "--child-silent-after-fork=yes"]
    valgrind += ["--leak-check=no", "--show-leak-kinds=none", "--error-limit=no"]
    env = virtual_gpu.environment(mb=256) | {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": "1"}
    done = call(*valgrind, sys.executable, PROGRAMS / "every_hook.py", trace, env=env, timeout=None)
    assert done.returncode == 0 and "whyoom:" not in done.stderr, done.stderr
    report, errors = ask("report", trace), ElementTree.parse(log).findall("error")

assert report["complete"] and problems(report), "the recorder did not do its work"
ours = [error for error in errors if is_ours(error)]
for error in ours:
    print(error.findtext("what"), *(name.text for name in error.iter("fn")), sep="\n  ")
print(f"{report['events']} events: {len(ours)} errors in the recorder, of {len(errors)} in all")
sys.exit(bool(ours))
