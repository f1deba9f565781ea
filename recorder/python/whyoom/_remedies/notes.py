"""Counts what each remedy did, and why it declined, for the trace."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from whyoom._record.facts import add_fact

times = Counter[str]()
reasons = defaultdict[str, Counter[str]](Counter)


class Unsupported(RuntimeError):
    """The program has done something after which a remedy could only give a wrong result."""

    def __init__(self, message: str) -> None:
        super().__init__(f"whyoom: {message}")


class Declined(Exception):
    """A remedy leaves this call as it is. The text is the reason, and has no name from the program,
    since it is stored in the trace."""


def acted(remedy: str) -> None:
    times[remedy] += 1


def declined(remedy: str, reason: object) -> None:
    reasons[remedy][str(reason)] += 1


def attempt(remedy: str, change: Callable[..., None], *given: Any) -> None:
    try:
        change(*given)
        acted(remedy)
    except Declined as reason:
        declined(remedy, reason)


def tell(remedies: dict[str, str]) -> None:
    for remedy in remedies:
        commonest = [reason for reason, _ in reasons[remedy].most_common(3)]
        add_fact("Applied", {"remedy": remedy, "times": times[remedy], "declined": commonest})
