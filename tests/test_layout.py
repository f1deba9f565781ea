"""No module imports another that leads back to it."""

import graphlib
import json
import subprocess
from pathlib import Path

import pytest
from harness import TESTS
from rust_imports import Crate

ROOT = TESTS.parent


def cycle(crate):
    """The modules of one of the crate's cycles, in alphabetical order. Empty if it has none."""
    try:
        graphlib.TopologicalSorter(Crate(crate).graph()).prepare()
    except graphlib.CycleError as error:
        return sorted(set(error.args[1]))
    return []


@pytest.mark.parametrize(
    "use_of_b",
    [
        "use crate::{\n    c::{X, Y},\n    b::inner::Direct as Renamed,\n};",
        "use super::b::{self, inner};",
        "fn f() { crate::b::inner::call() }",
        "use crate::Exported;",
        "use crate::Globbed;",
        "use crate::b::inner::*;",
        "use crate::*; fn f(_: Exported) {}",
        "fn f() { expand!(1) }",
    ],
)
def test_each_kind_of_rust_import_can_close_a_cycle(tmp_path, use_of_b):
    (tmp_path / "b").mkdir()
    (tmp_path / "lib.rs").write_text("pub use b::{Exported, inner::*};")
    (tmp_path / "b/mod.rs").write_text("pub struct Exported;")
    (tmp_path / "b/inner.rs").write_text(
        "use super::super::a; struct Direct; struct Globbed; fn call() {} macro_rules! expand {}"
    )
    (tmp_path / "a.rs").write_text(f"/* {use_of_b} */")
    assert cycle(tmp_path) == []
    (tmp_path / "a.rs").write_text(use_of_b)
    assert cycle(tmp_path) == ["a", "b"]


def test_rust_modules_have_no_cycle():
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    folders = {one["name"]: Path(one["manifest_path"]).with_name("src") for one in packages}
    assert "reader" in Crate(folders["whyoom-trace"]).graph()["redact"]
    assert {name: found for name, folder in folders.items() if (found := cycle(folder))} == {}
