"""A source file with its syntax tree, and replacements of ranges in it."""

import ast
import difflib
import io
import os
import tokenize
import warnings
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path


@dataclass(frozen=True, order=True)
class Replacement:
    """`start` and `end` count characters from the start of the file."""

    start: int
    end: int
    text: str


class Source:
    def __init__(self, path: Path) -> None:
        self.path, self.original = path, path.read_bytes()
        self.encoding = tokenize.detect_encoding(io.BytesIO(self.original).readline)[0]
        self.text = self.original.decode(self.encoding)
        self.lines = io.StringIO(self.text, newline="").readlines()
        self.newline = "\r\n" if "\r\n" in self.text else "\n"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(self.text)

    def offset(self, line: int, column: int = 0) -> int:
        """Converts the parser's position, whose column is in bytes of UTF-8, to an index of
        `text`."""
        before = "".join(self.lines[line - 1 : line]).encode()[:column].decode()
        return sum(map(len, self.lines[: line - 1])) + len(before)

    def start(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self.offset(node.lineno, node.col_offset)

    def end(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self.offset(node.end_lineno or 0, node.end_col_offset or 0)

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost statement on a line, or None if the line has several."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = [one for one in statements if one.lineno <= line <= (one.end_lineno or 0)]
        return around[-1] if around and self.indent(around[-1]) is not None else None

    def indent(self, statement: ast.stmt) -> str | None:
        """A statement's indentation, or None if it shares a line with another, as in `if x: y`."""
        before = self.text[self.offset(statement.lineno) : self.start(statement)]
        after = self.text[self.end(statement) : self.offset((statement.end_lineno or 0) + 1)]
        return None if before.strip() or after.strip()[:1] not in ("", "#") else before

    def indent_step(self) -> str:
        tokens = tokenize.generate_tokens(iter(self.lines).__next__)
        return next((token.string for token in tokens if token.type == tokenize.INDENT), "    ")

    def imported_as(self, module: str) -> str | None:
        """The name that the top of this file gives a module, if it imports it."""
        for node in (it for it in self.tree.body if isinstance(it, ast.Import)):
            for alias in node.names:
                if alias.name == module or (
                    alias.name.split(".")[0] == module and not alias.asname
                ):
                    return alias.asname or module
        return None

    def line_after(self, statement: ast.stmt, code: str) -> list[Replacement]:
        """Inserts a line of `code` after the statement, at the same indentation."""
        if (indent := self.indent(statement)) is None:
            return []
        at = self.offset((statement.end_lineno or 0) + 1)
        opening = "" if self.text[:at].endswith("\n") else self.newline
        return [Replacement(at, at, f"{opening}{indent}{code}{self.newline}")]

    def can_take(self, edits: list[list[Replacement]]) -> bool:
        """Whether no two edits touch, and the result compiles."""
        pairs = (it for one, other in combinations(edits, 2) for it in product(one, other))
        if not all(one.end < other.start or other.end < one.start for one, other in pairs):
            return False
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(self.edited(sum(edits, [])), "<edited>", "exec", dont_inherit=True)
        except SyntaxError:
            return False
        return True

    def edited(self, replacements: list[Replacement]) -> str:
        text = self.text
        for one in sorted(replacements, reverse=True):
            text = text[: one.start] + one.text + text[one.end :]
        return text

    def patch(self, result: bytes, name: str) -> bytes:
        """A unified diff from the original to `result`, as `git apply` takes it."""
        before, after = (io.BytesIO(data).readlines() for data in (self.original, result))
        names = (os.fsencode(f"{side}/{name}" + "\t" * (" " in name)) for side in "ab")
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, *names)  # type: ignore[arg-type]
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)
