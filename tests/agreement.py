"""Checks that a report's first screen has its answer, and that its figures agree with each other."""

import math
import re

from harness import unwrapped, whyoom

SCREEN_LINES, SCREEN_COLUMNS = 24, 92
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
SIZE = r"([\d.]+ (?:[KMGT]i)?B)"
ROUNDING = 0.011
"""A size has three digits, so each may be off by half a percent."""


def value(size):
    number, unit = size.split()
    return float(number) * UNITS[unit]


def sizes(text):
    return [value(size) for size in re.findall(SIZE, text)]


def is_sum(whole, parts):
    return abs(whole - sum(parts)) <= ROUNDING * whole + len(parts)


def sections(text):
    """Each heading with all that follows it."""
    return re.split(r"\n(?=.+\n─+\n)", text)


def first_screen(text):
    return sections(text)[0].rstrip()


def disagreements(text):
    screen, prose = first_screen(text), unwrapped(text)
    height = sum(math.ceil(len(line) / SCREEN_COLUMNS) or 1 for line in screen.splitlines())
    if height > SCREEN_LINES:
        yield f"the first screen has {height} lines"
    if screen.startswith("Problem") and not ("What happened" in screen and "What to do" in screen):
        yield "the first screen lacks its answer"
    for found in re.findall(
        rf"took {SIZE} and it asked for {SIZE} more, which makes {SIZE}", prose
    ):
        if not is_sum(value(found[2]), [value(found[0]), value(found[1])]):
            yield f"{found} is no sum"
    for whole, less, left in re.findall(
        rf"(?:has|allows) {SIZE}, less (.+?), which leaves {SIZE}", prose
    ):
        if value(left) and not is_sum(value(whole), [*sizes(less), value(left)]):
            yield f"{whole} less {less} is not {left}"
    short = rf"(?:which makes|program needs(?: at least)?) {SIZE}.*?(?:has|allows) (?:{SIZE}\.|.*?which leaves {SIZE})"
    found = re.search(short, unwrapped(screen))
    if found and value(found[1]) < value(found[2] or found[3]) and "still too little" not in prose:
        yield f"it is short, and yet {found[0]}"
    for each, steps, whole in re.findall(rf"{SIZE} a \w+ over ([\d,]+) \w+, {SIZE} in all", prose):
        if not is_sum(value(whole), [value(each)] * int(steps.replace(",", ""))):
            yield f"{steps} times {each} is not {whole}"
    if re.search(r"\b0 B reserved|\((\S+ \S+) to \1\)", prose):
        yield "a figure says nothing"
    for section in sections(text):
        if "  Held by  " in section and "No variable of yours" in unwrapped(section):
            yield "a finding names a holder, and says that it has none"
        if section.startswith("Memory on"):
            rows = re.findall(rf"^  ([a-zA-Z -]+?) +{SIZE} +\d+%$", section, re.MULTILINE)
            parts = [
                value(size) for name, size in rows if name not in ("cached", "outside PyTorch")
            ]
            everything = sum(value(size) for _, size in rows)
            # A row is left out if it is under a thousandth of everything.
            if abs(sum(parts) - sizes(section)[0]) > 2 * ROUNDING * everything:
                yield f"the roles do not add up in {section.splitlines()[0]}"


def check(trace, *options):
    text = whyoom("report", trace, *options).stdout
    assert list(disagreements(text)) == [], text
