"""A place where an edit may go, and the edit that is made there."""

import ast
from collections.abc import Callable
from dataclasses import dataclass

from whyoom._source.edits.files import Files
from whyoom._source.edits.project import TooInvolved
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.request import Finding, ProposalRequest
from whyoom._source.edits.source import Replacement, Source
from whyoom._source.edits.uses import Unproven

Proof = Callable[[Proofs], None]
"""Returns if an edit is safe, and raises `Unproven` if not."""


@dataclass
class Edit:
    source: Source
    recorded_file: str
    what: str
    replacements: list[Replacement]
    risk: str
    """Why it may change results. Empty if it cannot."""


@dataclass
class Site:
    """A statement that an edit for a finding may go to."""

    source: Source
    statement: ast.stmt
    file: str
    """The file's path as the trace spells it."""
    files: Files
    finding: Finding
    trace: ProposalRequest

    @property
    def holder(self) -> list[tuple[str, str]]:
        return [(part["link"], part["name"]) for part in self.finding["path"]]

    def own_lines(self, stack: list[tuple[str, int]]) -> list[int]:
        """The lines of a stack that are in this statement's file."""
        return [line for file, line in stack if file == self.file]

    def was_trained(self, statements: list[ast.stmt]) -> bool:
        """Whether these adjacent statements made part of a graph that backward then ran."""
        first, last = statements[0].lineno, statements[-1].end_lineno or 0
        return any(first <= it <= last for it in self.own_lines(self.trace["trained_lines"]))

    def risk(self, prove: Proof) -> str:
        """Why an edit may change results. It is empty only if `prove` returns, and the whole
        program could be read."""
        values = self.files.values
        values.project.effort = 0
        try:
            prove(Proofs(values, self.trace["backward_sites"]))
        except Unproven as unproven:
            where = unproven.node in values.project.parents and unproven.node
            return unproven.reason + (f" (see {self.files.place(where)})" if where else "")
        except (RecursionError, TooInvolved):
            return "the source is too involved to follow"
        finally:
            values.project.effort = 0
        return self.files.missing_part or (
            "" if self.finding["is_measured"] else "the finding is only inferred"
        )

    def edit(self, what: str, replacements: list[Replacement], prove: Proof) -> Edit:
        return Edit(self.source, self.file, what, replacements, self.risk(prove))


def never_safe(reason: str) -> Proof:
    """In place of a proof, for an edit that is never safe."""

    def refuse(_: Proofs) -> None:
        raise Unproven(reason)

    return refuse
