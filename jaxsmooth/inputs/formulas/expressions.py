"""The Python inside a formula, and the columns that it reads."""

import ast
import builtins
import dataclasses
import importlib
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxsmooth.inputs.dates import find_times, is_pandas
from jaxsmooth.inputs.factors import is_factor
from jaxsmooth.support.optional import load
from jaxsmooth.support.text import nearest

SMOOTHS = ("s", "te", "ti", "re")


def formulaic(module: str = "") -> Any:
    return load(f"formulaic.{module}".rstrip("."), extra="formula")


def pandas() -> Any:
    return load("pandas", extra="formula")


def columns_of(data: Any) -> dict[str, Any] | None:
    """The columns of a frame or a mapping, by name. A name that two columns have gets None."""
    if type(data).__name__ == "LazyFrame":
        raise TypeError("A LazyFrame holds no values yet. Call .collect() on it first.")
    if hasattr(data, "get_columns"):
        return {column.name: column for column in data.get_columns()}
    if not (is_pandas(data, "DataFrame") or isinstance(data, Mapping)):
        return None
    columns: dict[str, Any] = {}
    for name, column in data.items():
        columns[str(name)] = None if str(name) in columns else column
    return columns


def read_table(columns: Mapping[str, Any], names: Iterable[str], argument: str) -> Any:
    """Those columns as a pandas frame, with text as categories."""
    found = {}
    for name in names:
        if name not in columns:
            raise ValueError(f"`{argument}` has no column {name!r}. {nearest(name, columns)}")
        if columns[name] is None:
            raise ValueError(f"`{argument}` has two columns called {name!r}. Rename one.")
        found[name] = _as_pandas(columns[name], name)
    if not any(map(np.ndim, found.values())):
        found = {name: [value] for name, value in found.items()}
    table = pandas().DataFrame(found, copy=False)
    for name, column in table.items():
        if is_factor(column) and column.dtype.kind != "b":
            table[name] = column.astype("category")
    return table


def _as_pandas(column: Any, name: str) -> Any:
    """Polars' own conversion would need PyArrow."""
    if not type(column).__module__.startswith("polars"):
        return column
    if (times := find_times(column, name)) is not None:
        dated = pandas().Series(times.array)
        return dated if times.zone is None else dated.dt.tz_localize("UTC").dt.tz_convert(times.zone)
    if type(column.dtype).__name__ == "Enum":
        return pandas().Categorical(column.to_list(), column.dtype.categories.to_list())
    exact = column.dtype.is_integer() and column.null_count()  # NumPy would round long ids
    return pandas().array(column.to_list()) if exact else column.to_numpy()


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


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A column, or a function of columns. Its first call settles any state, such as a mean to subtract."""

    text: str
    columns: tuple[str, ...]
    context: dict[str, Any] = dataclasses.field(default_factory=dict)  # what it takes from the caller
    state: dict = dataclasses.field(default_factory=dict)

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
        usual = {*formulaic("transforms").TRANSFORMS, *dir(builtins)}
        own = {name: context[name] for name in functions if callable(context.get(name))}
        for name in functions - usual - own.keys():
            if name in SMOOTHS:
                raise ValueError(f"{name}(…) is inside {text}. Make it a term of its own.")
            known = [
                *SMOOTHS,
                "offset",
                *formulaic("transforms").TRANSFORMS,
                *[f"np.{name}"] * hasattr(np, name),
            ]
            raise ValueError(f"The formula calls {name}, which is not defined. {nearest(name, known)}")
        # Data from outside the frame would not follow the rows of a prediction.
        rows, outside = max(map(np.size, columns.values())), [name for name in values if name not in columns]
        own |= {
            name: context[name] for name in outside if name in context and not _has_rows(context[name], rows)
        }
        if unknown := [name for name in outside if name not in own and name not in usual]:
            cls.of_column(unknown[0], columns)
        if len(outside) == len(values):
            cls.of_column(next((name for name in outside if name != "np"), text), columns)
        return cls(text, tuple(name for name in values if name in columns), own)

    def __call__(self, table: Any) -> Any:
        """Its values, as a pandas column."""
        if self.columns == (self.text,):
            return table[self.text]
        data = {name: table[name] for name in self.columns}
        values = evaluate(self.text, data, self.context, self.state)
        values = getattr(values, "__wrapped__", values)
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


def evaluate(text: str, data: Mapping[str, Any], context: Mapping[str, Any], state: dict) -> Any:
    layers = formulaic("utils.layered_mapping").LayeredMapping
    names = layers(layers(data, name="data"), context, formulaic("transforms").TRANSFORMS)
    try:
        return formulaic("utils.stateful_transforms").stateful_eval(text, names, None, state, None)
    except (NameError, AttributeError, TypeError) as error:
        name, owner = getattr(error, "name", None), getattr(error, "obj", None)
        hint = "" if name is None else " " + nearest(name, {*context, *data} if owner is None else dir(owner))
        raise ValueError(f"The formula's {text} failed: {error}.{hint}") from error
