"""Finds the program's own files. A trace may be a stranger's, so its paths are only hints."""

import ast
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from whyoom import _native
from whyoom._source.checksum import of_lines
from whyoom._source.edits.project import Project
from whyoom._source.edits.request import SourceLine
from whyoom._source.edits.source import Source
from whyoom._source.edits.values import Values

_MOST_FILES = 300
"""At most this many of a program's files are parsed, which takes a few seconds."""


class SourceError(Exception):
    """A file does not parse, or is not the one that was recorded. The user sees the text."""


class Files:
    def __init__(self, script: str, checksums: dict[str, int], only_reads: bool) -> None:
        self._script, self._checksums, self._only_reads = script, checksums, only_reads
        self._root = Path.cwd().resolve()
        self._sources: dict[Path, Source] = {}
        self._unchanged = functools.cache(self._find_unchanged)
        self.missing_part = ""
        """Why `values` does not cover the whole program, or empty if it does. No edit is safe
        then."""

    def find(self, recorded: str) -> Path | None:
        """Finds a recorded file here: the one under the working folder that matches most of the end
        of its path."""
        parts = PureWindowsPath(recorded).parts
        if "\0" in recorded or "site-packages" in parts or not _is_python(recorded):
            return None
        if self._only_reads and (path := self._unchanged(recorded)):
            return path
        ends = (self._root.joinpath(*parts[start:]) for start in range(1, len(parts)))
        for path in (it.resolve() for it in (self._root / recorded, *ends) if it.is_file()):
            if path.is_relative_to(self._root):
                return None if "site-packages" in path.relative_to(self._root).parts else path
        return None

    def _find_unchanged(self, recorded: str) -> Path | None:
        """The file at that very path, wherever that is, if it has the recorded checksum."""
        with contextlib.suppress(OSError, ValueError, SyntaxError, RecursionError):
            path = Path(recorded).resolve()
            if (
                recorded in self._checksums
                and path.is_file()
                and of_lines(Source(path).lines) == self._checksums[recorded]
            ):
                return path
        return None

    def _source(self, path: Path) -> Source:
        if path not in self._sources:
            try:
                self._sources[path] = Source(path)
            except (SyntaxError, ValueError, RecursionError) as error:
                raise SourceError(f"{path.name} does not parse ({error})") from error
        return self._sources[path]

    def at(self, line: SourceLine) -> Source | None:
        """The file of a recorded line, if it is here. Raises if the file has changed since.

        A shared trace has no checksums. The line itself must then be as it was recorded, apart from
        its strings, which sharing has blanked.
        """
        recorded = self._checksums.get(line["file"])
        is_unknown = recorded is None and _native.without_free_text(line["source"]) in ("", "…")
        if not (path := self.find(line["file"])) or is_unknown:
            return None
        source = self._source(path)
        text = _native.without_free_text(
            "".join(source.lines[line["line"] - 1 : line["line"]]).strip()
        )
        is_same = text.startswith(_native.without_free_text(line["source"]))
        if not (is_same if recorded is None else recorded == of_lines(source.lines)):
            raise SourceError(f"{path.name} has changed since the recording; record it again")
        return source

    def place(self, node: ast.AST) -> str:
        """Where a node is, such as `train.py:12`."""
        tree = self.values.project.module(node)
        path = next((path for path, it in self._sources.items() if it.tree is tree), Path())
        lines = (getattr(it, "lineno", 0) for it in (node, *self.values.project.ancestors(node)))
        return f"{path.name}:{next(filter(None, lines), 1)}"

    @functools.cached_property
    def values(self) -> Values:
        """The analysis of the files that were seen to run, and all of the user's that those
        import."""
        recorded = [it for it in (self._script, *self._checksums) if "site-packages" not in it]
        found = [self.find(it) or self._unchanged(it) for it in recorded if _is_python(it)]
        if None in found or not found:
            self.missing_part = "part of the program is not under this folder"
        pending, read = [*filter(None, found), *self._sources], dict[Path, Source]()
        folders = {self._root, *(path.parent for path in pending)}
        packages = {""}  # The empty name is the package of every relative import.
        while pending and len(read) < _MOST_FILES:
            if (path := pending.pop()) in read:
                continue
            try:
                read[path] = self._source(path)
            except (SourceError, OSError) as error:
                self.missing_part = str(error)
                continue
            for package, file in _imported_files(read[path], folders):
                packages.add(package)
                pending.append(file)
        if set(pending) - set(read):
            self.missing_part = "the program is too large to read whole"
        return Values(Project((it.tree for it in read.values()), packages))


def _imported_files(source: Source, folders: set[Path]) -> Iterator[tuple[str, Path]]:
    """The user's files that `source` imports, each with the name of its top-level package.

    `folders` are those that may be on the program's `sys.path`.
    """
    absolute_starts = {*folders, *source.path.parents[:2]}
    for node in ast.walk(source.tree):
        starts = absolute_starts
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            starts = set(source.path.parents[node.level - 1 : node.level]) if node.level else starts
        else:
            continue
        for parts in (module.split(".") for module in modules):
            stems = (
                start.joinpath(*parts[:end]) for start in starts for end in range(1, len(parts) + 1)
            )
            for stem in stems:
                for file in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
                    if file.is_file():
                        yield "" if getattr(node, "level", 0) else parts[0], file.resolve()


def _is_python(name: str) -> bool:
    """On Windows, `python TRAIN.PY` runs `train.py`."""
    return name.lower().endswith(".py")
