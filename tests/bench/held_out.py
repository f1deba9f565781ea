"""Errors of projections on models that no rule was developed on, against reruns."""

from harness import ask, run
from projections import ROOMY

from bench import FOLDER, HERE, row

MODELS = [
    "densenet121",
    "efficientnet_b0",
    "regnet_y_1_6gf",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
    "swin_t",
    "vgg11_bn",
]
CHANGES = [
    "--batch-size 80",
    "--batch-size 40 --image-side 448",
    "--batch-size 40 --mixed-precision",
]


def error(trace, model, change):
    real = run(HERE / "few_steps.py", model, *change, cuda=ROOMY).printed()
    answer = ask("whatif", trace, *change)
    low, high = answer["peak_allocated_range"]
    return f"{answer['peak_allocated'] / real - 1:+.1%}{'' if low <= real <= high else ', outside'}"


def main():
    trace = FOLDER / "held-out.whyoom"
    row("model", *CHANGES)
    for model in MODELS:
        run(HERE / "few_steps.py", model, trace=trace, cuda=ROOMY)
        row(model, *(error(trace, model, change.split()) for change in CHANGES))
