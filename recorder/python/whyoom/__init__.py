"""Says why PyTorch's memory is still there.

    with whyoom.record("run.whyoom") as recording:
        train()
    recording.report()

In a notebook, `import whyoom` also adds the `%%whyoom` cell magic.
"""

import sys

from whyoom._native import VERSION as __version__  # noqa: N811
from whyoom._notebook import load_ipython_extension
from whyoom._recording import Recording, mark, record, start, stop

__all__ = ["Recording", "__version__", "load_ipython_extension", "mark", "record", "start", "stop"]

if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()) is not None:
    load_ipython_extension(_shell)
