"""`whyoom explain` on logs and notebooks. Its causes and remedies are tested in Rust."""

import json

import pytest
from harness import ask

FULL = (
    "CUDA out of memory. Tried to allocate 200.00 MiB. GPU 0 has a total capacity of 16.00 GiB of "
    "which 90.00 MiB is free. Of the allocated memory 15.30 GiB is allocated by PyTorch, and "
    "60.00 MiB is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_end_of_a_long_log_is_read_from_a_file_and_a_pipe(encoding, tmp_path):
    log = ("step 1 loss 0.5\n" * 1_200_000 + FULL).encode(encoding)
    (tmp_path / "job.log").write_bytes(log)
    answer = ask("explain", tmp_path / "job.log")
    assert (answer["cause"], answer["requested"], answer["free"]) == ("full", 200 << 20, 90 << 20)
    assert ask("explain", "-", input=log, text=False) == answer


def test_a_saved_notebook_gives_its_traceback(tmp_path):
    traceback = [
        "\x1b[0;31mOutOfMemoryError\x1b[0m    Traceback (most recent call last)",
        "Cell \x1b[0;32mIn[3], line 2\x1b[0m\n\x1b[0;32m----> 2\x1b[0m trainer.train()\n",
        "File \x1b[0;32m/lib/transformers/trainer.py:9\x1b[0m, in \x1b[0;36mTrainer.evaluate\x1b[0m()",
        f"\x1b[0;31mOutOfMemoryError\x1b[0m: {FULL}",
    ]
    cell = {"outputs": [{"evalue": FULL, "traceback": traceback}]}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}, indent=1))
    answer = ask("explain", tmp_path / "a.ipynb")
    assert (answer["program"], answer["stage"]) == ("trainer", "evaluation")
    assert "%whyoom" in answer["next"]
