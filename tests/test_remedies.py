"""Every setting that a fix names exists in the installed library."""

import inspect
import json
import pkgutil
import re

import pytest
from harness import TESTS

TABLE = json.loads((TESTS.parent / "analysis/report/src/wording/remedies.json").read_text())


def has(owner, name):
    """As an attribute, an argument, or a keyword that its constructor takes from `**kwargs`."""
    if hasattr(owner, name):
        return True
    function = owner.__init__ if inspect.isclass(owner) else owner
    return name in inspect.signature(function).parameters or f'pop("{name}"' in inspect.getsource(
        function
    )


@pytest.mark.parametrize("row", TABLE, ids=lambda row: f"{row['remedy']}-{row['framework']}")
def test_each_name_in_a_remedy_is_the_librarys(row):
    known = {"True", "False", "model"}
    for path, names in row["names"].items():
        owner = pkgutil.resolve_name(path)
        assert [name for name in names if not has(owner, name)] == []
        known |= {*names, *path.split(".")}
    code = re.sub(r'"[^"]*"', "", " ".join(re.findall(r"`([^`]*)`", row["text"])))
    assert set(re.findall(r"[A-Za-z_]\w*", code)) <= known


def test_a_made_up_name_would_be_noticed():
    assert not has(pkgutil.resolve_name("transformers.GenerationConfig"), "prefill_pieces")
