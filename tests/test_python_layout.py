"""No module or folder of the Python package imports another that leads back to it."""

import ast
import graphlib

import pytest
from harness import TESTS

PACKAGE = TESTS.parent / "recorder/python/whyoom"


def module_name(package, file):
    parts = file.relative_to(package.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def imported_names(file, folder):
    """All that a file imports, also inside functions. `folder` is the name of its package."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = folder.rsplit(".", node.level - 1)[0] if node.level else None
            start = ".".join(filter(None, [base, node.module]))
            yield from (f"{start}.{alias.name}" for alias in node.names)


def imports(package):
    """For each module of the package, the modules of the package that it imports."""
    sources = [*package.rglob("*.py"), *package.rglob("*.pyi")]
    files = {module_name(package, file): file for file in sources}
    graph = {}
    for module, file in files.items():
        names = imported_names(file, module_name(package, file.with_name("__init__.py")))
        # `from a import b` imports the module `a.b` if there is one, and otherwise `a`.
        modules = {name if name in files else name.rpartition(".")[0] for name in names}
        graph[module] = modules & files.keys() - {module}
    return graph


def by_folder(graph, depth):
    """The same graph, with each name cut to its first `depth` parts."""

    def cut(module):
        return ".".join(module.split(".")[:depth])

    folders = {cut(module): set() for module in graph}
    for module, imported in graph.items():
        folders[cut(module)] |= set(map(cut, imported)) - {cut(module)}
    return folders


def test_every_form_of_import_is_seen(tmp_path):
    sources = {
        "p/a.py": "from p.inner import (\n    b,\n    c,\n)",
        "p/inner/b.py": "def late():\n    import p.inner.c",
        "p/inner/c.py": "from ..a import thing\nfrom . import b\nimport os",
    }
    (tmp_path / "p/inner").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    graph = imports(tmp_path / "p")
    assert graph == {
        "p.a": {"p.inner.b", "p.inner.c"},
        "p.inner.b": {"p.inner.c"},
        "p.inner.c": {"p.a", "p.inner.b"},
    }
    assert by_folder(graph, 2) == {"p.a": {"p.inner"}, "p.inner": {"p.a"}}


@pytest.mark.parametrize("depth", [2, 3, 4], ids=["folders", "subfolders", "modules"])
def test_there_is_no_cycle(depth):
    graph = imports(PACKAGE)
    assert "whyoom._record.probe" in graph["whyoom._record.session"]
    graphlib.TopologicalSorter(by_folder(graph, depth)).prepare()
