"""No package uses another's private names, and no imports form a cycle.

The layers themselves are checked by `make lint`.
"""

import ast
import graphlib
import importlib
import inspect
from collections import defaultdict
from pathlib import Path

import pytest

import fluxlet as fl

ROOT = Path(fl.__file__).parent
# A private name that `_jax_internals.py` uses is JAX's, and has a test of its own.
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in ROOT.rglob("*.py")
    if path.name != "_jax_internals.py"
}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_NAMED_TUPLES


def package_of(module):
    return module.removeprefix("fluxlet.").partition(".")[0]


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_by(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Attribute(attr=name, ctx=ast.Store()) if is_on_self(node):
            yield name


def attributes_used_by(node):
    match node:
        case ast.Attribute(value=ast.Name(id="os"), attr="_exit"):
            return  # Public and documented, despite its name.
        case ast.Attribute(attr=name):
            yield name
        case ast.Call(
            func=ast.Name(id="getattr" | "setattr" | "hasattr"),
            args=[_, ast.Constant(value=name), *_],
        ):
            yield name


def imported_by(node):
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names):
            yield from (f"{module}.{alias.name}" for alias in names)


def is_private_import(dotted, package):
    """The private files at the top, such as `fluxlet._checks`, serve every package."""
    library, *rest = dotted.split(".")
    if library != "fluxlet":
        return any(map(is_private, rest))
    return any(map(is_private, rest[1:])) and rest[0] != package


def trespasses(sources):
    """Each use, in the sources by module name, of a private name that its package does not own."""
    nodes = [(module, node) for module in sources for node in ast.walk(ast.parse(sources[module]))]
    own = defaultdict(set)
    for module, node in nodes:
        own[package_of(module)].update(defined_by(node))
    for module, node in nodes:
        package = package_of(module)
        names = [n for n in attributes_used_by(node) if is_private(n) and n not in own[package]]
        names += [name for name in imported_by(node) if is_private_import(name, package)]
        yield from (f"{module}:{node.lineno}: {name}" for name in names)


def test_no_package_uses_the_private_names_of_another():
    assert list(trespasses(SOURCES)) == []


@pytest.mark.parametrize(
    "line",
    [
        "handle._array",
        "handle._array = None",
        "self._array",
        "getattr(handle, '_array', None)",
        "from fluxlet.core.handles import _restore",
        "from fluxlet.core._hidden import restore",
        "import jax._src.core",
    ],
)
def test_each_kind_of_trespass_is_found(line):
    owner = {"core.handles": "def f(self): self._array = 0"}
    assert len(list(trespasses(owner | {"nn.linear": line}))) == 1


def classes():
    for name in SOURCES:
        module = importlib.import_module(f"fluxlet.{name}".removesuffix(".__init__"))
        found = filter(inspect.isclass, vars(module).values())
        yield from (cls for cls in found if cls.__module__ == module.__name__)


def test_a_private_method_of_another_package_is_overridden_only_if_it_is_a_hook():
    overridden = {
        f"{base.__name__}.{name}": method.__doc__ or ""
        for cls in classes()
        for base in cls.__mro__
        if base.__module__.startswith("fluxlet.")
        and package_of(base.__module__) != package_of(cls.__module__)
        for name, method in vars(base).items()
        if is_private(name) and inspect.isfunction(method) and name in vars(cls)
    }
    assert "Module._size_from" in overridden
    assert [name for name, doc in overridden.items() if not doc.startswith("Hook")] == []


def imports_that_run(node):
    """What `node` imports, inside functions too, but not for the type checker alone."""
    yield from imported_by(node)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from imports_that_run(child)


def in_import_order(sources):
    """The modules, each after those that it imports. A cycle raises an error that lists it."""
    texts = {f"fluxlet.{name}".removesuffix(".__init__"): text for name, text in sources.items()}
    graph = {
        module: {
            name if name in texts else name.rpartition(".")[0]
            for name in imports_that_run(ast.parse(text))
        }
        for module, text in texts.items()
    }
    return [name for name in graphlib.TopologicalSorter(graph).static_order() if name in texts]


def test_no_imports_form_a_cycle():
    order = in_import_order(SOURCES)
    assert order.index("fluxlet.tree") < order.index("fluxlet.core") < order.index("fluxlet")


def test_a_cycle_is_found_although_a_function_hides_it():
    sources = {"a": "from fluxlet.b import g", "b": "def g(): from fluxlet import a"}
    with pytest.raises(graphlib.CycleError):
        in_import_order(sources)
