"""The benchmarks: `./run bench [NAME...]`. docs/benchmarks.md has their methods."""

import sys

from bench import (
    following,
    held_out,
    importing,
    large,
    moment,
    page,
    recorder,
    rehearsal,
    remedies,
    scale,
    size,
    strain,
    whatif,
)

ALL = {
    module.__name__.removeprefix("bench."): module
    for module in (
        recorder,
        size,
        scale,
        following,
        strain,
        page,
        importing,
        moment,
        whatif,
        held_out,
        remedies,
        rehearsal,
        large,
    )
}

if set(sys.argv[1:]) - set(ALL):
    sys.exit(f"choose from {', '.join(ALL)}")
for name in sys.argv[1:] or ALL:
    print(f"\n{name}: {ALL[name].__doc__}", flush=True)
    ALL[name].main()
