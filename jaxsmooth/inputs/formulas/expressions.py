"""The Python inside a formula, and the columns that it reads."""

import ast
import builtins
import dataclasses
import importlib
import zlib
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import is_pandas
from jaxsmooth.inputs.formulas.tables import count_rows, interaction, pandas
from jaxsmooth.support.optional import load
from jaxsmooth.support.text import nearest

SMOOTHS = ("s", "te", "ti", "re")
_FROM_R = {"factor": "C", "as_factor": "C", "ordered": "C", "ns": "cr"}


def formulaic(module: str = "") -> Any:
    return load(f"formulaic.{module}".rstrip("."), extra="formula")


def parse(text: str) -> ast.expr:
    """The tree of a factor's Python. A name in backticks is one `Name`, and keeps them."""
    aliases: dict[str, str] = {}
    code = formulaic("utils.code").sanitize_variable_names(text, {}, aliases, template="_quoted_{}")
    tree = ast.parse(code, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not aliases.get(node.id, node.id).isidentifier():
            node.id = f"`{aliases[node.id]}`"
    return tree


def called(node: ast.AST) -> str | None:
    """The name of the function, if the node is a plain call."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def _names(node: ast.expr) -> tuple[set[str], list[str]]:
    """The functions that it calls, and the other names that it reads."""
    nodes = list(ast.walk(node))
    calls = [inner for inner in nodes if isinstance(inner, ast.Call) and called(inner)]
    names = [
        inner
        for inner in nodes
        if isinstance(inner, ast.Name) and all(inner is not call.func for call in calls)
    ]
    bound = {inner.arg for inner in nodes if isinstance(inner, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    values = [name.id.strip("`") for name in names if name.id not in bound]
    values += [ast.literal_eval(call.args[0]) for call in calls if called(call) == "Q"]
    return {str(called(call)) for call in calls} - bound, list(dict.fromkeys(values))


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(shape := getattr(value, "shape", None), tuple) and shape[:1] == (rows,)


@dataclasses.dataclass(eq=False)
class Expression:
    """A column, or a function of columns. Its first call settles the state of a transform such as `scale`."""

    text: str
    columns: tuple[str, ...]
    context: dict[str, Any] = dataclasses.field(default_factory=dict)  # the other names that it reads
    state: dict = dataclasses.field(default_factory=dict)
    code: str = ""  # what is run

    def __post_init__(self) -> None:
        self.code = self.text

    @classmethod
    def of_column(cls, name: str, columns: Collection[str]) -> "Expression":
        if name not in columns:
            raise ValueError(
                f"The formula names {name!r}, but `data` has no such column. {nearest(name, columns)}"
            )
        return cls(name, (name,))

    @classmethod
    def of(cls, node: ast.expr, columns: Mapping[str, Any], context: Mapping[str, Any]) -> "Expression":
        if isinstance(node, ast.Name):
            return cls.of_column(node.id.strip("`"), columns)
        text, (functions, values) = ast.unparse(node), _names(node)
        if any(isinstance(inner, ast.BitXor) for inner in ast.walk(node)):
            raise ValueError(f"In {text}, ^ would be Python's exclusive or. Write a power as **.")
        transforms = formulaic("transforms").TRANSFORMS
        context = formulaic("utils.layered_mapping").LayeredMapping(context, {"interaction": interaction})
        usual = {*transforms, *dir(builtins)}
        own = {name: context[name] for name in functions if callable(context.get(name))}
        for name in functions - usual - own.keys():
            if name in SMOOTHS:
                raise ValueError(f"{name}(…) is inside {text}. Make it a term of its own.")
            meant = f"np.{name}" if hasattr(np, name) else _FROM_R.get(name, name)
            hint = nearest(meant, [*SMOOTHS, "offset", "interaction", *transforms, *{meant} - {name}])
            raise ValueError(f"The formula calls {name}, which is not defined. {hint}")
        # Data from outside the frame would not follow the rows of a prediction.
        rows, outside = count_rows(columns), [name for name in values if name not in columns]
        own |= {
            name: context[name] for name in outside if name in context and not _has_rows(context[name], rows)
        }
        if unknown := [name for name in outside if name not in own and name not in usual]:
            cls.of_column(unknown[0], columns)
        if len(outside) == len(values):
            cls.of_column(next((name for name in outside if name != "np"), text), columns)
        return cls(text, tuple(name for name in values if name in columns), own)

    @property
    def is_column(self) -> bool:
        return self.columns == (self.text,)

    @property
    def names_levels(self) -> bool:
        """Whether it marks its values as labels."""
        return not self.is_column and self.text.startswith(("C(", "interaction("))

    def _run(self, code: str, table: Any, state: dict) -> Any:
        data = {name: widened(table[name], self.names_levels) for name in self.columns}
        values = evaluate(code, data, self.context, state)
        return getattr(values, "__wrapped__", values)

    def settle(self, table: Any) -> None:
        """Fix each number that it takes from a whole column, such as a mean, for new rows too."""
        if self.is_column:
            return
        settled = self

        class Fix(ast.NodeTransformer):
            def visit_Call(self, node: ast.Call) -> ast.expr:
                self.generic_visit(node)
                functions, names = _names(node)
                is_own = set(names) <= {*settled.columns, *settled.context, "np"} and "C" not in functions
                if node is tree or not (is_own and set(names) & set(settled.columns)):
                    return node
                if not pandas().api.types.is_scalar(
                    value := settled._run(code := ast.unparse(node), table, {})
                ):
                    return node
                settled.context[name := f"_fixed_{zlib.crc32(code.encode())}"] = value
                return ast.Name(name, ast.Load())

        tree, state = parse(self.text), {}  # type: ignore[var-annotated]
        self.code = ast.unparse(Fix().visit(tree))
        whole, last = (
            pandas().DataFrame(self._run(self.code, rows, state)).to_numpy() for rows in (table, table[-2:])
        )
        is_numeric = whole.dtype.kind == last.dtype.kind == "f"
        if not (
            np.allclose(whole[-2:], last, 1e-9, 0, True)
            if is_numeric
            else str(whole[-2:].tolist()) == str(last.tolist())
        ):
            raise ValueError(
                f"{self.text} depends on other rows, so it cannot predict. Make it a column of `data`."
            )

    def __call__(self, table: Any) -> Any:
        """Its values, as a pandas column."""
        if self.is_column:
            return table[self.text]
        values = self._run(self.code, table, self.state)
        if np.shape(values) != (len(table),):
            raise ValueError(
                f"{self.text} has shape {np.shape(values)}. It must give one value for each row."
            )
        return values if is_pandas(values, "Series") else pandas().Series(values, table.index)

    def __getstate__(self) -> dict:
        """A module cannot be pickled, but its name can."""
        modules = {
            key: value.__name__ for key, value in self.context.items() if isinstance(value, ModuleType)
        }
        return vars(self) | {"context": self.context | modules, "modules": list(modules)}

    def __setstate__(self, state: dict) -> None:
        state["context"] |= {
            key: importlib.import_module(state["context"][key]) for key in state.pop("modules")
        }
        vars(self).update(state)


def widened(column: Any, is_label: bool) -> Any:
    """Numbers as float64, since a power of integers overflows without a word."""
    return column.astype(float) if column.dtype.kind in "iuf" and not is_label else column


def evaluate(text: str, data: Mapping[str, Any], context: Mapping[str, Any], state: dict) -> Any:
    layers = formulaic("utils.layered_mapping").LayeredMapping
    names = layers(layers(data, name="data"), context, formulaic("transforms").TRANSFORMS)
    try:
        return formulaic("utils.stateful_transforms").stateful_eval(text, names, None, state, None)
    except (NameError, AttributeError, TypeError) as error:
        name, owner = getattr(error, "name", None), getattr(error, "obj", None)
        hint = "" if name is None else " " + nearest(name, {*context, *data} if owner is None else dir(owner))
        raise ValueError(f"The formula's {text} failed: {error}.{hint}") from error
