"""Imports point down the layers, and optional packages are never imported by name."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import jaxsmooth

PACKAGE = Path(jaxsmooth.__file__).parent
# From the top. A module may import from its own layer and those below.
LAYERS = [
    "__main__",
    "__init__",
    "plot sklearn xarray tables datasets",
    "fitting groups streams sampling theory plugin",
    "error_models growth options preparing reporting scores result summary terms views",
    "core pooling spread robust",
    "inference",
    "search criteria",
    "inputs",
    "smoothers errors",
    "engines",
    "dense basis penalty kernels",
    "seam",
    "checks trees loops levels numerics status derivatives devices distinct linalg"
    " optional programs progress",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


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


IMPORTS = [
    (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name, deferred)
    for path in PACKAGE.rglob("*.py")
    for name, deferred in imports(ast.parse(path.read_text(encoding="utf-8")))
]
INTERNAL = {
    (source, [*name.split("."), "__init__"][1], deferred)
    for source, name, deferred in IMPORTS
    if name.split(".")[0] == "jaxsmooth"
}


def test_every_module_has_a_layer():
    assert {name for edge in INTERNAL for name in edge[:2]} - set(DEPTH) == set()


def test_imports_point_down():
    """The one exception: tables and plots are reached through methods that import them when called."""
    upward = {edge for edge in INTERNAL if DEPTH.get(edge[1], 99) < DEPTH.get(edge[0], 0)}
    assert upward <= {
        (source, target, True) for source in ("views", "groups") for target in ("plot", "tables")
    }


def test_imports_have_no_cycle():
    graph = {
        source: {t for s, t, deferred in INTERNAL if s == source != t and not deferred} for source in DEPTH
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(DEPTH)


def test_only_the_dependencies_are_imported_by_name():
    outside = {name.split(".")[0] for _, name, _ in IMPORTS} - sys.stdlib_module_names
    assert outside == {"jax", "jaxsmooth", "numpy", "optax", "scipy", "tqdm"}
    assert not [name for _, name, _ in IMPORTS if "._src" in name]


def test_the_layers_above_the_seam_know_no_smoother():
    """Those that do are built on one: the default, the sums of a basis, and the theory of kernels."""
    knowing = {s for s, t, _ in INTERNAL if t in ("smoothers", "engines") and DEPTH[s] < DEPTH["smoothers"]}
    assert knowing == {"__init__", "fitting", "sklearn", "streams", "spread", "theory", "plugin"}


def test_only_linalg_factorises_on_a_device():
    """Two batched factorisations in one program can hang."""
    call = re.compile(r"(jnp|lax|jax\.scipy)\.linalg(\.(?!norm|det)| import (?!block_diag$))", re.M)
    found = [path.name for path in PACKAGE.rglob("*.py") if call.search(path.read_text(encoding="utf-8"))]
    assert found == ["linalg.py"]
