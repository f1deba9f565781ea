"""maturin, after building the page. maturin alone would ship a wheel without one."""

import subprocess
from typing import Any

import maturin

build_sdist = maturin.build_sdist
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
get_requires_for_build_wheel = maturin.get_requires_for_build_wheel


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    subprocess.run(["cargo", "xtask", "page"], check=True)
    return str(maturin.build_wheel(*arguments, **keywords))
