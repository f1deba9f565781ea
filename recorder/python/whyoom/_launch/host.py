"""What the command, which is written in Rust, asks of this Python. See `cli/src/host.rs`."""

import importlib.util
import os
import sys
from pathlib import Path


def torch_folder() -> Path | None:
    """Finds torch without importing it, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def open_in_browser(page: Path) -> bool:
    """Does nothing without a display, where a text browser would take over the terminal."""
    import webbrowser

    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if sys.platform == "linux" and not has_display:
        return False
    return webbrowser.open(Path(page).absolute().as_uri())
