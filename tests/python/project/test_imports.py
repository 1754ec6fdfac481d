"""The package's modules import each other in one direction only."""

import ast
import graphlib
import importlib.util

import pytest

from support import ROOT


def named_in(path, package):
    """Every dotted name that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def import_graph(root):
    """Importing a module also runs its packages, unless the importer is already inside them."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {}
    for module, path in files.items():
        graph[module] = set()
        for name in named_in(path, ".".join(path.parent.relative_to(root).parts)):
            prefixes = [name.rsplit(".", n)[0] for n in range(name.count(".") + 1)]
            found = [each for each in prefixes if each in files]
            graph[module].update(found[:1])
            graph[module].update(p for p in found[1:] if not f"{module}.".startswith(f"{p}."))
    return graph


def test_the_imports_form_no_cycle():
    graph = import_graph(ROOT / "runtime" / "bindings" / "python")
    # The kernels import PyTorch's operator only when a call needs it, after both have been loaded.
    graph["attnc._kernels"].remove("attnc.torch")
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("attnc.torch._ops.operators") < order.index("attnc._kernels")


@pytest.mark.parametrize(
    "sources",
    [
        {"a.py": "def f():\n    from .b import g", "b.py": "import p.a"},
        {"a.py": "from .sub.b import g", "sub/__init__.py": "from .. import a", "sub/b.py": ""},
        {"__init__.py": "from .a import f", "a.py": "from . import f"},
    ],
)
def test_a_cycle_would_be_found(tmp_path, sources):
    (tmp_path / "p" / "sub").mkdir(parents=True)
    for name, text in sources.items():
        (tmp_path / "p" / name).write_text(text)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
