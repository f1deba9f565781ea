"""Says why PyTorch's memory is still there.

    with whyoom.record("run.whyoom") as recording:
        train()
    recording.report()

After an OOM, with nothing recorded, `whyoom.now().report()` says what is alive, and
`whyoom.release()` frees what the error has left behind.
In a notebook, `import whyoom` also adds the magics `%%whyoom` and `%whyoom`.
"""

import sys

from whyoom._native import VERSION as __version__  # noqa: N811
from whyoom._record.api import Recording, mark, now, record, start, stop
from whyoom._record.notebook import load_ipython_extension
from whyoom._record.release import release

__all__ = [
    "Recording",
    "__version__",
    "load_ipython_extension",
    "mark",
    "now",
    "record",
    "release",
    "start",
    "stop",
]

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    load_ipython_extension(_shell)
