"""Checks whyoom on a real GPU: `python tests/gpu_check.py OUT`.

It needs torch and whyoom's wheel, and no Rust, network or pytest. It writes its traces and
`figures.json` to OUT, and exits 1 if a total is not exact.
"""

import json
import sys
from pathlib import Path

from harness import PROGRAMS, ask, call, device, whyoom

EXACTNESS = {
    "default": ([], ""),
    "expandable": (["empty_cache"], "expandable_segments:True"),
    "empty_cache": (["empty_cache"], ""),
    "oom": (["oom"], ""),
}
PROJECTIONS = {"unet3d": 1, "gpt": 8, "wgan_gp": 64}
FACTOR = 8


def exactness(name, folder, env=None):
    """torch's own counters, and whyoom's of the same run."""
    arguments, settings = EXACTNESS[name]
    env = (env or {}) | ({"PYTORCH_CUDA_ALLOC_CONF": settings} if settings else {})
    trace = folder / f"{name}.whyoom"
    printed = whyoom("run", "-o", trace, PROGRAMS / "cuda_workload.py", *arguments, env=env).stdout
    theirs, ours = json.loads(printed), device(ask("report", trace), "cuda:0")
    return {
        "torch": theirs,
        "whyoom": {key: ours[key] for key in theirs},
        "gpu": ours["gpu"],
        "outside": ours["outside"],
    }


def projection(model, folder):
    """On a real GPU, cuDNN's workspaces show here as the error."""
    batch, trace, script = PROJECTIONS[model], folder / f"{model}.whyoom", PROGRAMS / "models.py"
    whyoom("run", "-o", trace, script, model, batch)
    projected = ask("whatif", trace, "--batch-size", FACTOR * batch)
    real = json.loads(call(sys.executable, script, model, FACTOR * batch).stdout)[
        "max_memory_allocated"
    ]
    return {
        "real": real,
        "error": projected["peak_allocated"] / real - 1,
        "range": projected["peak_allocated_range"],
    }


def main(folder, models):
    folder.mkdir(parents=True, exist_ok=True)
    figures = {
        "doctor": whyoom("doctor").stdout.splitlines(),
        "exactness": {name: exactness(name, folder) for name in EXACTNESS},
        "projection": {model: projection(model, folder) for model in models or PROJECTIONS},
    }
    (folder / "figures.json").write_text(json.dumps(figures, indent=1))
    print(json.dumps(figures, indent=1))
    return all(one["torch"] == one["whyoom"] for one in figures["exactness"].values())


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else not main(Path(sys.argv[1]), sys.argv[2:]))
