"""Records the stories as the page's samples: `python -m stories FOLDER`."""

import sys
import tempfile
from pathlib import Path

import harness
import virtual_gpu

import stories

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as scratch:
    for name, settings in stories.SETTINGS.items():
        trace, env = Path(scratch, f"{name}.whyoom"), virtual_gpu.environment(**settings)
        harness.call(*harness.WHYOOM, "run", "-o", trace, stories.script(name), env=env)
        harness.whyoom("share", trace, "-o", folder / f"{name}.whyoom")
