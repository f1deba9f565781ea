"""The code in each remedy's words runs, in the library that it is for, and does what it says.

The words come from the remedies' snapshots, which the Rust tests hold to the product's own.
"""

import json
import re

import pytest
from harness import CPU, PROGRAMS, TESTS, whyoom

SNAPSHOTS = TESTS.parent / "analysis/remedies/tests/snapshots"
# Ultralytics is too large a library to install for one argument.
NOT_RUN = {"amp=True"}


def code_in_words():
    """By remedy with its value, and then by program: the pieces of code in the words."""
    found = {}
    for line in (line for file in SNAPSHOTS.iterdir() for line in file.read_text().splitlines()):
        name, _, words = line.partition(": ")
        if not line.startswith(" "):
            programs = found.setdefault(name, {})
        elif not line.startswith("  ["):
            programs[name.strip()] = re.findall(r"`([^`]*)`", words)
    return found


@pytest.mark.cuda
def test_every_piece_of_code_is_run_and_has_its_effect(tmp_path):
    words = code_in_words()
    (tmp_path / "words.json").write_text(json.dumps(words))
    program = PROGRAMS / "follow_words.py", "words.json"
    card = "--gpu", "A100-80GB", "--steps", "all"
    done = whyoom("rehearse", *card, *program, cwd=tmp_path, env=CPU | {"USE_HUB_KERNELS": "0"})
    pieces = {code for programs in words.values() for all_ in programs.values() for code in all_}
    assert "gradient_checkpointing=True" in pieces
    assert pieces - set(json.loads(done.stdout.splitlines()[-1])) <= NOT_RUN
