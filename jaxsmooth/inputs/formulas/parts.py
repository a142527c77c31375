"""How each term of a formula makes its columns of x, from the rows of the fit or from new ones."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from jaxsmooth.inputs.dates import DATES, DURATIONS, find_times, to_days
from jaxsmooth.inputs.factors import find_levels, is_factor, to_codes
from jaxsmooth.inputs.formulas.expressions import Expression, formulaic, widened
from jaxsmooth.inputs.frames import read_column, require_kind
from jaxsmooth.inputs.labels import TermLabel, Variable
from jaxsmooth.smoothers.modelled import Coding
from jaxsmooth.smoothers.terms.factor import Factor, Parametric
from jaxsmooth.smoothers.terms.term import Term
from jaxsmooth.support.checks import MAX_BASIS_SIZE


def require_measurements(values: Any, name: str) -> None:
    if is_factor(values) and values.dtype.kind != "b":
        raise TypeError(
            f"{name} holds text or categories, where the formula needs numbers or dates. Convert it with "
            "pandas.to_numeric or pandas.to_datetime. A factor stands alone, in re(), or as `by`."
        )


class Source(NamedTuple):
    """A variable, and the expression that gives it."""

    expression: Expression
    variable: Variable
    origin: float | None = None  # of dates that count as durations

    @classmethod
    def of(cls, expression: Expression, table: Any, coding: Coding | None = None) -> Self:
        """With a `coding`, it may be a factor."""
        name, values = expression.text, expression(table)
        if coding is not None and expression.names_levels:
            coding = coding._replace(may_be_number=False)
        if coding is not None and (variable := find_levels(values, Variable(name), coding, name)).levels:
            return cls(expression, variable)
        require_measurements(values, name)
        return cls(expression, replace(read_column(values, name, exact=True)[1], name=name))

    def from_start(self, table: Any) -> Self:
        """With dates counted from the first. A random slope would otherwise pivot about 1970."""
        return self._replace(origin=np.nanmin(self.read(table))) if self.variable.kind == DATES else self

    def read(self, table: Any, strict: bool = True) -> np.ndarray:
        name, values = self.expression.text, self.expression(table)
        if self.variable.levels is not None:
            return to_codes(values, self.variable, name, strict)
        require_measurements(values, name)
        array, variable = read_column(values, name, exact=False)
        require_kind(array, variable, self.variable, name)
        return array if self.origin is None else array - self.origin


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A term whose columns are its variables."""

    sources: tuple[Source, ...]

    @property
    def columns(self) -> list[str]:
        """Those of the frame that it reads."""
        return list(dict.fromkeys(name for source in self.sources for name in source.expression.columns))

    @property
    def variables(self) -> list[Variable]:
        """Those of x that it makes."""
        return [own if origin is None else Variable(own.name, DURATIONS) for _, own, origin in self.sources]

    def encode(self, table: Any, strict: bool) -> list[np.ndarray]:
        """Its columns of x."""
        return [source.read(table, strict) for source in self.sources]


@dataclasses.dataclass(frozen=True, eq=False)
class Coded(Part):
    """A term with no penalty, whose columns formulaic makes. Its sources check the rows, and serve a plot."""

    spec: Any
    factors: tuple[Expression, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @property
    def variables(self) -> list[Variable]:
        return [Variable(name) for name in self.spec.column_names]

    def encode(self, table: Any, strict: bool) -> list[np.ndarray]:
        known = ~np.isnan(super().encode(table, strict)).any(axis=0)
        matrix = np.full((len(self.spec.column_names), len(table)), np.nan)
        if known.any():
            rows, context = _for_formulaic(table if known.all() else table[known], self.factors)
            matrix[:, known] = np.asarray(self.spec.get_model_matrix(rows, context=context)).T
        return list(matrix)


def _for_formulaic(table: Any, factors: Any) -> tuple[Any, dict]:
    """The frame with booleans as factors and dates as days, where they stand alone, and the context."""
    table = table[list(dict.fromkeys(name for factor in factors for name in factor.columns))].reset_index(
        drop=True
    )
    for name, column in table.items():
        is_bare = any(factor.text == name for factor in factors)
        if is_factor(column) and (is_bare or column.dtype.kind != "b"):
            table[name] = column.astype("category").cat.remove_unused_categories()
        elif (times := find_times(column, name)) is not None:
            table[_in_days(name)] = to_days(times)[0]
        elif is_bare and not any(own.names_levels and name in own.columns for own in factors):
            table[name] = read_column(column, name, exact=False)[0]
        else:
            table[name] = widened(column, any(own.names_levels and name in own.columns for own in factors))
    return table, {key: value for factor in factors for key, value in factor.context.items()}


def _in_days(name: str) -> str:
    return f"{name} (days)"


class Stated(NamedTuple):
    """A term of the formula, on the rows of the fit."""

    part: Part
    term: Term
    label: TermLabel


def _require_levels(term: Any, expressions: dict[str, Expression], table: Any) -> None:
    """Before formulaic makes a column for each combination."""
    counts = {}
    for name in (factor.expr for factor in term.factors if factor.expr in expressions):
        if expressions[name].names_levels or (name in table and is_factor(table[name])):
            counts[name] = expressions[name](table).nunique()
            if counts[name] < 2:
                raise ValueError(f"{name} has one level in the rows that the fit uses. Drop it.")
    if (size := math.prod(counts.values())) > MAX_BASIS_SIZE:
        raise ValueError(
            f"{':'.join(counts)} has {size:,} levels, and the limit is {MAX_BASIS_SIZE:,}. "
            "For subjects, use re(). If it holds numbers or dates as text, convert it."
        )


def code_terms(terms: list[Any], expressions: dict[str, Expression], table: Any) -> Iterator[Stated]:
    """The unpenalised terms. They are coded together, so that none repeats another."""
    types = formulaic("parser.types")
    rows, context = _for_formulaic(table, expressions.values())

    def as_run(factor: Any) -> Any:
        if factor.eval_method.value == "python":
            return types.Factor(expressions[factor.expr].code, eval_method="python")
        is_date = factor.expr in table and find_times(table[factor.expr], factor.expr) is not None
        return types.Factor(_in_days(factor.expr), eval_method="lookup") if is_date else factor

    for term in terms:
        _require_levels(term, expressions, table)
    coded = [types.Term(map(as_run, term.factors)) for term in terms]
    formula = formulaic().Formula([types.Term([types.Factor("1", eval_method="literal")]), *coded])
    spec = formula.get_model_matrix(rows, context=context, output="sparse", na_action="ignore").model_spec
    kinds = {name: kind.value for name, (kind, _) in spec.encoder_state.items()}

    def sources(expression: Expression) -> list[Source]:
        if kinds.get(expression.code) == "categorical":
            return [Source.of(expression, table, Coding(None))]
        raw = (Expression(column, (column,)) for column in expression.columns)
        return [Source.of(own, table, Coding(None, may_be_number=True)) for own in raw]

    for term, as_coded in zip(terms, coded, strict=True):
        name = ":".join(factor.expr for factor in term.factors)
        own = spec.subset([as_coded]).update(output="numpy")
        if not own.column_names:
            raise ValueError(f"The other terms hold all of {name}. Drop it from the formula.")
        factors = tuple(expressions[factor.expr] for factor in term.factors if factor.expr in expressions)
        found = tuple(
            {source.expression.text: source for factor in factors for source in sources(factor)}.values()
        )
        names = own.column_names
        for factor in factors:
            names = [column.replace(factor.code, factor.text) for column in names]
        label = TermLabel(name, name, tuple(names))
        # The usual contrasts of one factor need a column of codes, not one for each level.
        if list(label.coefficients) == Factor().coefficient_names([name], [found[0].variable.levels or ()]):
            yield Stated(Part(found), Factor(), label)
        else:
            yield Stated(Coded(found, own, factors), Parametric(columns=len(own.column_names)), label)
