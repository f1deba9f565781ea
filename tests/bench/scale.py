"""`whyoom report` as a whole process, beside decoding alone and Python's own start."""

import subprocess
import sys

from harness import TESTS, WHYOOM, ask

from bench import cost, long_run, row


def main():
    subprocess.run(["cargo", "build", "--quiet", "--release", "--example", "count"], check=True)
    decode = TESTS.parent / "target/release/examples/count"
    row("events", "B/event", "report, s", "million events/s", "MB", "decoding alone, s", "findings")
    for millions in (1, 10, 100):
        trace = long_run(millions)
        report, ours = ask("report", trace), cost(*WHYOOM, "report", trace)
        events, kinds = report["events"], [finding["kind"] for finding in report["findings"]]
        assert set(kinds) == {"tensors-accumulated", "spike"} or millions == 1, kinds
        row(
            events,
            trace.stat().st_size / events,
            ours.seconds,
            events / ours.seconds / 1e6,
            ours.megabytes,
            cost(decode, trace).seconds,
            ", ".join(kinds),
        )
    small = cost(*WHYOOM, "report", TESTS / "fixtures/v1/recorded.whyoom", rounds=15)
    row(
        "a small trace, s",
        small.seconds,
        "an empty Python, s",
        cost(sys.executable, "-c", "", rounds=15).seconds,
    )
