"""Pasted errors from beside PyTorch's allocator, and what a paste holds beside its numbers."""

import json

import pytest
from harness import ask

FULL = (
    "CUDA out of memory. Tried to allocate 200.00 MiB. GPU 0 has a total capacity of 16.00 GiB of "
    "which 90.00 MiB is free. Of the allocated memory 15.30 GiB is allocated by PyTorch, and "
    "60.00 MiB is reserved by PyTorch but unallocated."
)


def explain(text):
    return ask("explain", "-", input=text)


@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        ("ValueError: No available memory for the cache blocks.", "kv-cache", "max_model_len"),
        ("Last error:\nCuda failure 2 'out of memory'", "library", "NCCL"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "library", "cuBLAS"),
        ("Unable to find a valid cuDNN algorithm to run convolution", "library", "cuDNN"),
        ("DataLoader worker (pid 41) is killed by signal: Killed.", "host-memory", "num_workers"),
        ("DataLoader worker (pid 41) is killed by signal: Bus error.", "shared-memory", "shm"),
        ("MPS backend out of memory (max allowed: 9.00 GB", "unknown", "whole line"),
        (
            FULL.replace("by PyTorch,", "by PyTorch, with 9.00 GiB allocated in private pools,"),
            "private-pools",
            "9.00 GiB",
        ),
        (
            FULL.replace("15.30 GiB", "2.00 GiB").replace("90.00 MiB", "5.00 GiB"),
            "unknown",
            "should have fitted",
        ),
        (
            f'File "torch/optim/adam.py", line 9, in _init_group\n{FULL}',
            "full",
            "optimizer's state",
        ),
        (f"[rank0]: {FULL}\n[rank3]: {FULL}", "full", "2 ranks"),
    ],
)
def test_a_message_gets_its_cause(text, cause, words):
    answer = explain(text)
    assert answer["cause"] == cause and words in answer["summary"]


@pytest.mark.parametrize(
    "text", [json.dumps({"error": f"a\n{FULL}"}), FULL.replace("200.00", "\x1b[1;36m200.00\x1b[0m")]
)
def test_json_and_colours_change_nothing(text):
    assert explain(text) == explain(FULL)
