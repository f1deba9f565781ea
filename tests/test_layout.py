"""No module of the analysis or the recorder imports another that leads back to it."""

import graphlib
import re

import pytest
from harness import TESTS

ROOT = TESTS.parent
CRATES = [*(ROOT / "analysis").glob("*/src"), ROOT / "recorder/src", ROOT / "cli/src"]


def after(prefix, source):
    """The first names of the paths that follow `prefix`, also inside `{a::b, c}`."""
    for found in re.finditer(re.escape(prefix) + r"(\w+|\{[^;]*)", source):
        inside = found[1].removeprefix("{")
        while re.search(r"\{[^{}]*\}", inside):
            inside = re.sub(r"\{[^{}]*\}", "", inside)
        yield from re.findall(r"(?:^|,)\s*(\w+)", inside)


def rust_imports(crate, folder):
    """Between the modules directly in `folder`, each with all that is below it."""
    modules = {path.stem for path in folder.iterdir()} - {"lib", "mod"}
    absolute = "".join(f"{part}::" for part in ("crate", *folder.relative_to(crate).parts))
    graph = {module: set() for module in modules}
    for file in folder.rglob("*.rs"):
        parts = [part for part in file.relative_to(folder).with_suffix("").parts if part != "mod"]
        if parts and parts[0] in modules:
            source = re.sub(r"//.*", "", file.read_text()).split("#[cfg(test)]\nmod tests")[0]
            names = {*after(absolute, source), *after("super::" * len(parts), source)}
            graph[parts[0]] |= names & modules - {parts[0]}
    return graph


def test_the_reading_of_imports_finds_a_cycle(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.rs").write_text("use crate::{c::{X, Y}, b::Z};")
    (tmp_path / "b/inner.rs").write_text("use super::super::a;")
    assert rust_imports(tmp_path, tmp_path) == {"a": {"b"}, "b": {"a"}}


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.parent.name)
def test_rust_modules_have_no_cycle(crate):
    for folder in (crate, *filter(lambda path: path.is_dir(), crate.rglob("*"))):
        graphlib.TopologicalSorter(rust_imports(crate, folder)).prepare()
