"""Reads which modules of a Rust crate use which others.

It follows `use` trees, paths in code, re-exports, globs and macros to the module that defines each
name. A module is a tuple of names: `()` is the crate's root, and `("steps", "list")` is
`steps/list.rs`.
"""

import re

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{\n.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"\b(pub(?:\([^)]*\))? )?use (?=[\w{$])([^;]*);")
DEFINITION = re.compile(r"\b(?:struct|enum|union|trait|type|fn|const|static) (\w+)")


def flatten(tree):
    """The paths of a `use` tree, each with the name it binds: `a::{b as c}` is `c` for `a::b`."""
    while group := re.search(r"([\w:$]*)\{([^{}]*)\}", tree):
        items = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
        tree = tree[: group.start()] + ",".join(items) + tree[group.end() :]
    for item in tree.split(","):
        path, _, alias = item.strip().partition(" as ")
        path = path.removesuffix("::self").split("::")
        yield alias or path[-1], path


class Source:
    """One module's file, without comments, strings and unit tests."""

    def __init__(self, file):
        text = COMMENT_OR_LITERAL.sub("", UNIT_TESTS.sub("", file.read_text()))
        self.uses = [
            (name, path, bool(public))
            for public, tree in USE.findall(text)
            for name, path in flatten(tree)
        ]
        self.code = USE.sub("", text)
        self.words = set(re.findall(r"\w+", self.code))
        self.macros = set(re.findall(r"macro_rules! (\w+)", self.code))
        # A call such as `ids!(SiteId, StackId)` defines the types that it lists.
        calls = re.findall(r"^\w+! ?(?:\(.*?\);|\{.*?^\})", self.code, re.DOTALL | re.MULTILINE)
        listed = set(re.findall(r"\w+", " ".join(calls))) - {name for name, _, _ in self.uses}
        self.defines = {*DEFINITION.findall(self.code), *listed}


class Crate:
    def __init__(self, folder):
        self.sources = {}
        for file in folder.rglob("*.rs"):
            parts = file.relative_to(folder).with_suffix("").parts
            is_folders_own = parts[-1] == "mod" or parts in [("lib",), ("main",)]
            self.sources[parts[:-1] if is_folders_own else parts] = Source(file)
        self.macros = {
            name: module for module, source in self.sources.items() for name in source.macros
        }

    def definer(self, module, path, seen=()):
        """The module that defines what `path` means in `module`. `None` if another crate does."""
        if not path:
            return module
        name, *rest = path
        if name in ("crate", "$crate"):
            return self.definer((), rest, seen)
        if name == "super":
            return self.definer(module[:-1], rest, seen)
        if name in ("self", "*"):
            return self.definer(module, rest, seen)
        if module == () and not rest and name in self.macros:
            return self.macros[name]
        if (*module, name) in self.sources:
            return self.definer((*module, name), rest, seen)
        if module not in self.sources or (module, name) in seen:
            return None
        source, seen = self.sources[module], (*seen, (module, name))
        imported = [[*used, *rest] for bound, used, _ in source.uses if bound == name]
        if not imported and name in source.defines:
            return module
        exports = [used for bound, used, is_public in source.uses if bound == "*" and is_public]
        globbed = [[*used[:-1], *path] for used in exports]
        found = (self.definer(module, candidate, seen) for candidate in imported or globbed)
        return next((definer for definer in found if definer is not None), None)

    def used_by(self, module):
        source = self.sources[module]
        paths = [path.split("::") for path in re.findall(r"\$?\w+(?:::\w+)+", source.code)]
        used = {self.definer(module, path) for path in paths}
        used |= {self.macros.get(name) for name in re.findall(r"\b(\w+)! ?[({\[]", source.code)}
        for name, path, _ in source.uses:
            used.add(self.definer(module, path))
            if name == "*":
                used |= {self.definer(module, [*path[:-1], word]) for word in source.words}
        return used - {None}

    def graph(self):
        """For each module, the modules that it uses.

        Seen from outside, a folder is one module with all that is in it, so two folders may not use
        each other even through different files. A parent and its children are parts of one module,
        and may.
        """
        graph = {}
        for user in self.sources:
            for used in self.used_by(user):
                pairs = enumerate(zip(user, used, strict=False), start=1)
                depth = next((depth for depth, (a, b) in pairs if a != b), None)
                if depth:
                    graph.setdefault("::".join(user[:depth]), set()).add("::".join(used[:depth]))
        return graph
