"""What the command sends the edit engine. `cli/src/edits.rs` has the same types, and explains them."""

from typing import TypedDict

Place = tuple[str, int]
"""A file and a line number."""


class SourceLine(TypedDict):
    file: str
    line: int
    source: str


class PathPart(TypedDict):
    link: str
    name: str


class Finding(TypedDict):
    edit: str | None
    path: list[PathPart]
    is_measured: bool
    through_graph: bool
    lines: list[SourceLine]
    callers: list[SourceLine]
    peak: list[Place]


class ProposalRequest(TypedDict):
    only_reads: bool
    script: str
    checksums: dict[str, int]
    findings: list[Finding]
    backward_sites: int
    trained_lines: list[Place]
    graph_stacks: list[list[Place]]


class Replacements(TypedDict):
    crc32: int
    ranges: list[tuple[int, int, str]]


class ProposedEdit(TypedDict):
    """The engine's answer for one finding. The command sends those that it chooses back."""

    file: str
    recorded_file: str
    line: int
    what: str
    risk: str
    before: list[str]
    after: list[str]
    replacements: Replacements
