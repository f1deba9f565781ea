"""Records the stories as the page's samples: `python -m stories FOLDER`."""

import sys
import tempfile
from pathlib import Path

import harness

import stories

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as scratch:
    for name in stories.SETTINGS:
        trace = stories.run(name, trace=Path(scratch, "story.whyoom")).trace
        harness.whyoom("share", trace, "-o", folder / f"{name}.whyoom", "--max-size", "48KiB")
