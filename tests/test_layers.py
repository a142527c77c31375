"""Imports point down the layers, deferred ones too, and optional packages are never imported by name."""

import ast
import dataclasses
import graphlib
import re
import sys
from pathlib import Path

import jaxsmooth
from jaxsmooth import seam

PACKAGE = Path(jaxsmooth.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
# From the top. A module may import from its own layer and those below.
LAYERS = [
    "__main__",
    "__init__",
    "sklearn xarray theory datasets",
    "verbs",
    "results",
    "errors",
    "families",
    "core",
    "inference",
    "search",
    "inputs",
    "smoothers",
    "engines",
    "dense basis penalty",
    "seam",
    "status trees linalg support",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(node, deferred=False):
    """Each name imported under a node, and whether that waits for a call. Type checking does not count."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "Imports are absolute."
        yield from ((f"{node.module}.{alias.name}", deferred) for alias in node.names)
    typing_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if typing_only else ast.iter_child_nodes(node):
        yield from imports(child, deferred or isinstance(node, ast.FunctionDef))


def module_of(name):
    parts = name.split(".")[1:]
    paths = (parts[:count] + end for count in range(len(parts), -1, -1) for end in ([], ["__init__"]))
    return next(module for module in map(".".join, paths) if module in MODULES)


IMPORTS = [
    (source, name, deferred)
    for source, path in MODULES.items()
    for name, deferred in imports(ast.parse(path.read_text(encoding="utf-8")))
]
EDGES = {(source, module_of(name), late) for source, name, late in IMPORTS if name.startswith("jaxsmooth")}


def test_every_folder_has_a_layer():
    assert {module.split(".")[0] for module in MODULES} == set(DEPTH)


def test_imports_point_down():
    assert [edge for edge in EDGES if DEPTH[edge[1].split(".")[0]] < DEPTH[edge[0].split(".")[0]]] == []


def test_imports_have_no_circle():
    """The one exception: a fit's terms, tables and plots are imported by the methods that return them."""
    views = {(source, True) for source in ("results.views", "results.groups")}
    graph = {
        module: {t for s, t, late in EDGES if s == module and (s, late) not in views} for module in MODULES
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_dependencies_are_imported_by_name():
    outside = {name.split(".")[0] for _, name, _ in IMPORTS} - sys.stdlib_module_names
    assert outside == {"jax", "jaxsmooth", "numpy", "optax", "scipy", "tqdm"}
    assert not [name for _, name, _ in IMPORTS if "._src" in name]


def test_searches_and_inference_know_only_the_seam():
    above, below = ("search.", "inference."), ("smoothers.", "engines.")
    assert [edge for edge in EDGES if edge[0].startswith(above) and edge[1].startswith(below)] == []


def test_the_seam_is_small_and_the_manual_names_all_of_it():
    abstract = seam.Smoother.__abstractmethods__ | seam.Problem.__abstractmethods__
    fields = {field.name for field in dataclasses.fields(seam.Problem)}
    optional = {name for name in dir(seam.Smoother) + dir(seam.Problem) if name[0] != "_"} - abstract - fields
    assert len(optional) <= 30
    manual = (DOCS / "extending.md").read_text(encoding="utf-8")
    assert [name for name in optional if not re.search(rf"`{name}\b", manual)] == []


def test_only_linalg_factorises_on_a_device():
    """Two batched factorisations in one program can hang."""
    call = re.compile(r"(jnp|lax|jax\.scipy)\.linalg(\.(?!norm|det)| import (?!block_diag$))", re.M)
    assert [name for name, path in MODULES.items() if call.search(path.read_text(encoding="utf-8"))] == [
        "linalg"
    ]
