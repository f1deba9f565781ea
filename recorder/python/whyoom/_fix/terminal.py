"""What `whyoom fix` says beside its patch."""

import sys


class Refusal(Exception):
    pass


def say(message: str) -> None:
    """A trace's names may hold a terminal's escapes."""
    shown = "".join(one if one.isprintable() else ascii(one)[1:-1] for one in message)
    print(f"whyoom: {shown}", file=sys.stderr, flush=True)
