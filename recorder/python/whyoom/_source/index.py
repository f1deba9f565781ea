"""An index of the program's source, which finds the lines that write to a holder.

The line to change, such as `losses.append(loss)`, often allocates nothing, so no stack leads to it.
"""

import ast
import contextlib
import functools
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import thread_time
from tokenize import open as open_source

from whyoom._source.checksum import of_lines
from whyoom._source.flow import feeding_backward, is_adding, name_of
from whyoom._source.target import Line, Target
from whyoom._text import printable

CHECKPOINT_FLAGS = ("gradient_checkpointing", "grad_checkpointing", "use_checkpoint", "with_cp")
"""The attributes by which transformers, diffusers, timm, Swin and MMCV ask a module to checkpoint."""
MOST_LINES = 4
"""For one holder, at most this many lines are recorded."""
_LONGEST_SOURCE = 200
"""A recorded line is cut to this many characters."""
_LARGEST_FILE = 20_000
"""A file with more lines is never parsed."""
_LARGEST_USUAL_FILE = 3_000
"""Parsing a file with more lines would hold the program up, so it waits for an OOM or the end."""
_ASKING_FOR_CHECKPOINTS = (*CHECKPOINT_FLAGS, "kbit_training")
"""A method or a keyword argument with one of these in its name switches checkpointing on."""
_SWITCHING_SYNC_OFF = ("no_sync", "set_requires_gradient_sync", "no_backward_sync", "accumulate")
"""The methods of FSDP, Lightning Fabric and Accelerate that put off the reduction of gradients."""
_STRING_OR_COMMENT = re.compile(
    r"#[^\n]*|(\"\"\"|''')(?:\\.|[^\\])*?\1|(\"|')(?:\\.|[^\\\n])*?\2", re.DOTALL
)

# How likely a line is to be the one to change, the likeliest first: one that adds to the holder,
# one that sets it, one that initializes it, and any other.
ADDS, SETS, INITIALIZES, OTHER = range(4)


@dataclass(slots=True)
class _Write:
    rank: int
    line: int
    is_attribute: bool
    function: int
    """The first line of the function around it, or 0."""
    key: object
    """The constant in `history["val"] = ...`, or None."""
    calls: set[str | None]
    """The names of the functions that make its value."""


@functools.lru_cache(maxsize=64)
def _lines_on_disk(file: str) -> list[str]:
    """Avoids linecache, which would call the program's mocks, and whose contents its tracebacks
    use."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), open_source(file) as source:
        return source.readlines()
    return []


def _lines(file: str) -> list[str]:
    """A file's lines. A notebook's cells are on no disk, and only in linecache."""
    return linecache.getlines(file) if file in linecache.cache else _lines_on_disk(file)


def checksum(file: str) -> int | None:
    """The checksum of a file as this recording has read it, or None if it cannot be read."""
    return of_lines(lines) if (lines := _lines(file)) else None


def source_line(file: str, line: int) -> str:
    """The source of a line. If it begins inside a string, it gets opening quotes, so that sharing
    blanks it as text and does not take it for code."""
    text = "".join(_lines(file)[line - 1 : line]).strip()[:_LONGEST_SOURCE]
    return printable('"""' + text if line in _inside_strings(file) else text)


@functools.lru_cache(maxsize=64)
def _inside_strings(file: str) -> set[int]:
    """The lines that begin inside a string. Python's own tokenizer would hold the program up."""
    text, inside, line, seen = "".join(_lines(file)), set[int](), 1, 0
    for found in _STRING_OR_COMMENT.finditer(text):
        if breaks := found[0].count("\n"):
            line, seen = line + text.count("\n", seen, found.start()), found.start()
            inside.update(range(line + 1, line + breaks + 1))
    return inside


class SourceIndex:
    def __init__(self) -> None:
        _lines_on_disk.cache_clear()  # A file may have been edited since the last recording.
        _inside_strings.cache_clear()
        self._unread: dict[str, Iterator[None]] = {}
        self._files: dict[str, dict[str, list[_Write]]] = {}
        self._comprehensions: dict[tuple[str, int], str] = {}
        self._feeding_backward: set[str] = set()
        self._calls: list[tuple[str, str | None, str, int]] = []
        """For each call that `_calls` finds: the method or the keyword, the name of the
        object that it is called on, the file and the line."""
        self.ran: set[tuple[str, int]] = set()
        """Lines that were seen in a stack."""

    def add_file(self, file: str) -> None:
        if file not in self._files:
            self._files[file], self._unread[file] = {}, self._read(file)

    def read_files(self, deadline: float, thorough: bool) -> None:
        """Continues to index the files that were added, until the deadline."""
        for file, stages in list(self._unread.items()):
            if thread_time() > deadline:
                return
            if thorough or len(_lines(file)) <= _LARGEST_USUAL_FILE:
                if any(thread_time() > deadline for _ in stages):
                    return
                del self._unread[file]

    def _read(self, file: str) -> Iterator[None]:
        """Indexes one file. It yields wherever the rest can be left for a later search."""
        lines = _lines(file)
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(lines) if len(lines) <= _LARGEST_FILE else "")
            for name, write in _writes(tree, 0, False):
                self._files[file].setdefault(name, []).append(write)
                yield
            self._comprehensions |= {(file, line): name for line, name in _comprehensions(tree)}
            yield
            self._feeding_backward |= feeding_backward(tree)
            yield
            self._calls += [(name, on, file, line) for name, on, line in _calls(tree)]

    def list_being_built(self, file: str, line: int) -> str | None:
        """If the line is in a list comprehension, the name that its result will get."""
        return self._comprehensions.get((file, line))

    def feeds_backward(self, targets: Iterable[Target]) -> bool:
        return any(target.name in self._feeding_backward for target in targets)

    def calls(self, method: str, on_any_of: set[str]) -> list[Line]:
        """The calls of `method` on an object with one of those names, the last in the file
        first."""
        found = [one[2:] for one in self._calls if one[0] == method and one[1] in on_any_of]
        return _sources(sorted(found, reverse=True))

    def asking_for_checkpoints(self) -> list[Line]:
        return _sources(one[2:] for one in self._calls if _asks_for_checkpoints(one[0]))

    def registering_hooks(self) -> list[Line]:
        return _sources(one[2:] for one in self._calls if one[0] == "register_hook")

    def switching_sync_off(self) -> list[Line]:
        return _sources(one[2:] for one in self._calls if one[0] in _SWITCHING_SYNC_OFF)

    def best_rank(self, targets: Iterable[Target]) -> int:
        """ADDS if some line adds to one of `targets`, SETS if any writes to one, or else OTHER."""
        ranks = [rank for rank, *_ in self._ranked(targets)]
        return min(min(ranks), SETS) if ranks else OTHER

    def lines(self, targets: Iterable[Target]) -> list[Line]:
        """The lines that write to any of `targets`, the likeliest to need changing first. Of two
        lines with the same rank, one for the first target comes first, and then one that was seen to
        run."""
        return _sources(place[3:] for place in sorted(self._ranked(targets)))

    def _ranked(self, targets: Iterable[Target]) -> list[tuple[int, bool, bool, str, int]]:
        ranked = []
        for order, target in enumerate(targets):
            if target.code is not None and target.name == target.code.co_name:
                # A nested function that refers to itself: its definition is the line to change.
                ranked.append(
                    (ADDS, False, False, target.code.co_filename, target.code.co_firstlineno)
                )
            if target.line is not None:
                ranked.append((OTHER, False, False, *target.line))
            for file, index in self._files.items():
                for write in index.get(target.name, ()):
                    if _matches(write, file, target):
                        ran = (file, write.line) in self.ran or target.kind in write.calls
                        ranked.append((write.rank, order > 0, not ran, file, write.line))
        return ranked


def _sources(places: Iterable[tuple[str, int]]) -> list[Line]:
    first = list(dict.fromkeys(places))[:MOST_LINES]
    return [(printable(file), line, source_line(file, line)) for file, line in first]


def _asks_for_checkpoints(name: str) -> bool:
    return any(part in name for part in _ASKING_FOR_CHECKPOINTS)


def _calls(tree: ast.AST) -> Iterator[tuple[str, str | None, int]]:
    """The calls that switch checkpointing on, those of `eval()`, which silently switches it off,
    those that switch the reduction of gradients off, and those that register a hook."""
    for node in ast.walk(tree):
        name = node.arg if isinstance(node, ast.keyword) else None
        on = None
        if isinstance(node, ast.Call):
            name = name_of(node.func)
            on = name_of(node.func.value) if isinstance(node.func, ast.Attribute) else None
        if name and (
            name in ("eval", "register_hook", *_SWITCHING_SYNC_OFF) or _asks_for_checkpoints(name)
        ):
            yield name, on, getattr(node, "lineno", 0)


def _matches(write: _Write, file: str, target: Target) -> bool:
    """Whether a write to a name is a write to this target, and not to another of the same name."""
    if None not in (write.key, target.key) and write.key != target.key:
        return False
    if target.code is not None:
        code = target.code
        here = (
            write.function == code.co_firstlineno
            or target.name in code.co_cellvars + code.co_freevars
        )
        return not write.is_attribute and file == code.co_filename and here
    if target.file is not None:
        # A function that assigns to a global's name makes a local of its own, but one that appends
        # to it changes the global.
        here = write.function == 0 or write.rank == ADDS
        return not write.is_attribute and target.file in (file, "") and here
    return write.is_attribute


def _writes(parent: ast.AST, function: int, initializing: bool) -> Iterator[tuple[str, _Write]]:
    """Each write under `parent`, with the name that it writes to. `function` is the first line of
    the function around it, and `initializing` says whether that is an `__init__`."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            start = min(part.lineno for part in (node, *node.decorator_list))
            yield from _writes(node, start, node.name == "__init__")
            continue
        for written, rank in _written(node):
            key = None
            while isinstance(written, ast.Subscript | ast.Call):
                if isinstance(written, ast.Subscript):
                    key = written.slice.value if isinstance(written.slice, ast.Constant) else None
                    written = written.value
                else:  # As in `log.setdefault(name, []).append(x)`.
                    written = (
                        written.func.value
                        if isinstance(written.func, ast.Attribute)
                        else written.func
                    )
            if name := name_of(written):
                rank = INITIALIZES if initializing else rank
                calls = {name_of(one.func) for one in ast.walk(node) if isinstance(one, ast.Call)}
                yield (
                    name,
                    _Write(
                        rank,
                        written.lineno,
                        isinstance(written, ast.Attribute),
                        function,
                        key,
                        calls,
                    ),
                )
        yield from _writes(node, function, initializing)


def _comprehensions(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Each line of a statement with a list comprehension, and the name that gets its result."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.Return) and ast.ListComp in map(type, ast.walk(node)):
            name = name_of(node.targets[0]) if isinstance(node, ast.Assign) else None
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                yield line, name or "result"


def _written(node: ast.AST) -> Iterator[tuple[ast.expr, int]]:
    """The expressions that one node writes to, each with its rank."""
    match node:
        case ast.AugAssign(target=target, value=value):
            yield target, INITIALIZES if _is_harmless(value) else ADDS
        case ast.Call(func=ast.Attribute(value=target, attr=method), args=values) if is_adding(
            method
        ):
            yield target, INITIALIZES if values and all(map(_is_harmless, values)) else ADDS
        case ast.For(target=target):
            yield from ((part, SETS) for part in _unpacked(target))
        case ast.Assign(targets=targets, value=value):
            yield from (
                (part, _rank(part, value)) for target in targets for part in _unpacked(target)
            )
        case (
            ast.AnnAssign(target=target, value=ast.expr() as value)
            | ast.NamedExpr(target=target, value=value)
        ):
            yield target, _rank(target, value)


def _unpacked(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        return [part for element in target.elts for part in _unpacked(element)]
    return [target]


def _is_harmless(value: ast.expr) -> bool:
    """Whether the value plainly holds no tensor."""
    if isinstance(value, ast.Call):
        return name_of(value.func) in ("item", "tolist", "float", "int", "len", "str")
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_harmless, value.elts))
    return isinstance(value, ast.Constant) or (
        isinstance(value, ast.Dict) and all(map(_is_harmless, value.values))
    )


def _rank(target: ast.expr, value: ast.expr) -> int:
    if _is_harmless(value):
        return INITIALIZES
    feeds_itself = any(name_of(part) == name_of(target) for part in ast.walk(value))
    return ADDS if isinstance(target, ast.Subscript) or feeds_itself else SETS
