"""Tells whether a source file is the one that was recorded."""

from zlib import crc32


def of_lines(lines: list[str]) -> int:
    """Whitespace at the ends of lines is ignored, since Git may change line endings."""
    return crc32("\n".join(line.rstrip() for line in lines).encode(errors="replace"))
