"""Tells whether a source file is the one that was recorded."""

from zlib import crc32


def of_lines(lines: list[str]) -> int:
    """Their ends do not count, since Git may change those."""
    return crc32("\n".join(line.rstrip() for line in lines).encode(errors="replace"))
