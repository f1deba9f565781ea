"""Errors of projections against real reruns on the virtual GPU, beside a straight line."""

from statistics import linear_regression

from harness import ask, device, run
from projections import BATCHES, FIXES, MODELS, ROOMY

from bench import FOLDER, row


def peak(*command):
    return run(*command, cuda=ROOMY).printed()["max_memory_allocated"]


def error(estimate, real):
    return f"{estimate / real - 1:+.1%}"


def main():
    trace = FOLDER / "whatif.whyoom"
    row("model", "batch", "whyoom at 8×, from one run", "a line through three runs")
    for model, batch in BATCHES.items():
        run(MODELS, model, batch, trace=trace, cuda=ROOMY)
        *peaks, real = (peak(MODELS, model, factor * batch) for factor in (1, 2, 3, 8))
        slope, intercept = linear_regression((1, 2, 3), peaks)
        projected = ask("whatif", trace, "--batch-size", 8 * batch)["peak_allocated"]
        row(model, batch, error(projected, real), error(intercept + 8 * slope, real))

    row("script", "remedy", "error")
    for script, arguments, changed, lever in FIXES:
        real = device(run(script, *arguments, *changed, trace=trace, cuda=ROOMY).report(), "cuda:0")
        run(script, *arguments, trace=trace, cuda=ROOMY)
        row(
            script.stem,
            " ".join(map(str, lever)),
            error(ask("whatif", trace, *lever)["peak_allocated"], real["peak_allocated"]),
        )
