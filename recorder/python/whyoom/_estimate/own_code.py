"""Keeps a repository's own code from running, also where a library forgets to ask.

Some versions of transformers run a folder's `custom_generate`, and a configuration can name a kernel.
"""

from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from whyoom._estimate.measure import refuse
from whyoom._patching import replace

OWN_CODE = "it comes with code of its own. If you trust that, add --trust-remote-code"
_FOLDERS = ("transformers_modules", "diffusers_modules", "models--", "kernels--")
"""How the names of the folders begin from which the libraries import such code."""


def _import(original: Callable[..., None], loader: SourceFileLoader, module: Any) -> None:
    if any(part.startswith(_FOLDERS) for part in Path(loader.path).parts):
        refuse(OWN_CODE)
    original(loader, module)


def forbid_own_code() -> None:
    replace(SourceFileLoader, "exec_module", _import)
