"""Finds the source lines that write to a holder: the line to change often allocates nothing."""

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from whyoom._paths import Target, printable

MOST_LINES = 4
_LONGEST_SOURCE = 200
_LARGEST_FILE = 20_000
"""In lines. Parsing a larger one would hold the program up."""
_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "push"}

# Ranks: a line that adds to the holder beats one that sets it, which beats its initialization.
ADDS, SETS, INITIALIZES = range(3)


@dataclass(slots=True)
class _Write:
    rank: int
    line: int
    is_attribute: bool
    function: int
    """The first line of the function around it, or 0."""
    key: object


def source_line(file: str, line: int) -> str:
    return printable(linecache.getline(file, line).strip()[:_LONGEST_SOURCE])


class Writes:
    def __init__(self) -> None:
        self._files: dict[str, dict[str, list[_Write]]] = {}
        self._comprehensions: dict[tuple[str, int], str] = {}

    def add_file(self, file: str) -> None:
        if file in self._files:
            return
        index = self._files[file] = {}
        lines = linecache.getlines(file)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(lines) if len(lines) <= _LARGEST_FILE else "")
            for name, write in _writes(tree, 0, False):
                index.setdefault(name, []).append(write)
            self._comprehensions |= {(file, line): name for line, name in _comprehensions(tree)}
        except (SyntaxError, ValueError, RecursionError):
            return

    def list_being_built(self, file: str, line: int) -> str | None:
        """If the line is in a list comprehension, the name that its result will get."""
        return self._comprehensions.get((file, line))

    def lines(self, targets: Iterable[Target]) -> list[tuple[str, int, str]]:
        """File, line and source, likeliest first."""
        ranked = []
        for target in targets:
            if target.code is not None and target.name == target.code.co_name:
                # A function on a cycle of its own.
                ranked.append((ADDS, target.code.co_filename, target.code.co_firstlineno))
            for file, index in self._files.items():
                writes = index.get(target.name, ())
                ranked += [
                    (write.rank, file, write.line)
                    for write in writes
                    if _matches(write, file, target)
                ]
        places = dict.fromkeys(place[1:] for place in sorted(ranked))
        return [
            (printable(file), line, source_line(file, line))
            for file, line in list(places)[:MOST_LINES]
        ]


def _matches(write: _Write, file: str, target: Target) -> bool:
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
        # A function that sets the name makes a local of its own. One that adds to it may not.
        here = write.function == 0 or write.rank == ADDS
        return not write.is_attribute and target.file in (file, "") and here
    return write.is_attribute


def _writes(parent: ast.AST, function: int, initializing: bool) -> Iterator[tuple[str, _Write]]:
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
            if name := _name(written):
                rank = INITIALIZES if initializing else rank
                yield (
                    name,
                    _Write(rank, written.lineno, isinstance(written, ast.Attribute), function, key),
                )
        yield from _writes(node, function, initializing)


def _comprehensions(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.Return) and ast.ListComp in map(type, ast.walk(node)):
            name = _name(node.targets[0]) if isinstance(node, ast.Assign) else None
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                yield line, name or "result"


def _name(node: ast.AST) -> str | None:
    return (
        node.id
        if isinstance(node, ast.Name)
        else node.attr
        if isinstance(node, ast.Attribute)
        else None
    )


def _written(node: ast.AST) -> Iterator[tuple[ast.expr, int]]:
    match node:
        case ast.AugAssign(target=target, value=value):
            yield target, INITIALIZES if _is_harmless(value) else ADDS
        case ast.Call(func=ast.Attribute(value=target, attr=method), args=values) if (
            method in _ADDING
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
    """Whether it plainly holds no tensor."""
    if isinstance(value, ast.Call):
        return _name(value.func) in ("item", "tolist", "float", "int", "len", "str")
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_harmless, value.elts))
    return isinstance(value, ast.Constant) or (
        isinstance(value, ast.Dict) and all(map(_is_harmless, value.values))
    )


def _rank(target: ast.expr, value: ast.expr) -> int:
    if _is_harmless(value):
        return INITIALIZES
    feeds_itself = any(_name(part) == _name(target) for part in ast.walk(value))
    return ADDS if isinstance(target, ast.Subscript) or feeds_itself else SETS
