"""A source file with its syntax tree, and edits as ranges in it."""

import ast
import difflib
import io
import os
import shutil
import tempfile
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True, order=True)
class Edit:
    """In characters of the whole text."""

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
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }
        self.edits: list[Edit] = []

    def offset(self, line: int, column: int = 0) -> int:
        """The parser counts columns in bytes of UTF-8."""
        before = "".join(self.lines[line - 1 : line]).encode()[:column].decode()
        return sum(map(len, self.lines[: line - 1])) + len(before)

    def start(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self.offset(node.lineno, node.col_offset)

    def end(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self.offset(node.end_lineno or 0, node.end_col_offset or 0)

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost one, unless the line has several."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = [one for one in statements if one.lineno <= line <= (one.end_lineno or 0)]
        return around[-1] if around and self.indent(around[-1]) is not None else None

    def indent(self, statement: ast.stmt) -> str | None:
        """None if it shares a line with another, as in `if x: y` or `x; y`."""
        before = self.text[self.offset(statement.lineno) : self.start(statement)]
        after = self.text[self.end(statement) : self.offset((statement.end_lineno or 0) + 1)]
        return None if before.strip() or after.strip()[:1] not in ("", "#") else before

    def indent_step(self) -> str:
        tokens = tokenize.generate_tokens(iter(self.lines).__next__)
        return next((token.string for token in tokens if token.type == tokenize.INDENT), "    ")

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(one for one in blocks if isinstance(one, list) and statement in one)

    def scope_of(self, node: ast.AST) -> Scope:
        parent = self.parents[node]
        return parent if isinstance(parent, Scope) else self.scope_of(parent)

    def line_after(self, statement: ast.stmt, code: str) -> list[Edit]:
        if (indent := self.indent(statement)) is None:
            return []
        at = self.offset((statement.end_lineno or 0) + 1)
        opening = "" if self.text[:at].endswith("\n") else self.newline
        return [Edit(at, at, f"{opening}{indent}{code}{self.newline}")]

    def add(self, edits: list[Edit]) -> bool:
        """Takes all of them, unless one touches an earlier one or the result does not compile."""
        is_apart = all(
            new.end < old.start or old.end < new.start for new in edits for old in self.edits
        )
        try:
            compile(self._edited([*self.edits, *edits]), "<edited>", "exec", dont_inherit=True)
        except SyntaxError:
            return False
        self.edits += edits if is_apart else []
        return is_apart

    def _edited(self, edits: list[Edit]) -> str:
        text = self.text
        for edit in sorted(edits, reverse=True):
            text = text[: edit.start] + edit.text + text[edit.end :]
        return text

    def result(self) -> bytes:
        return self._edited(self.edits).encode(self.encoding)

    def patch(self, name: str) -> bytes:
        before, after = (io.BytesIO(data).readlines() for data in (self.original, self.result()))
        names = (os.fsencode(f"{side}/{name}" + "\t" * (" " in name)) for side in "ab")
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, *names)  # type: ignore[arg-type]
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)

    def write(self) -> None:
        """Whoever reads the file meanwhile sees the old one or the new."""
        with tempfile.NamedTemporaryFile(dir=self.path.parent, delete=False) as draft:
            draft.write(self.result())
        shutil.copymode(self.path, draft.name)
        os.replace(draft.name, self.path)
