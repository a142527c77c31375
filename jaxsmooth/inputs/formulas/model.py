"""The model that a formula states."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.inputs.arrays import as_floats
from jaxsmooth.inputs.factors import is_factor
from jaxsmooth.inputs.formulas.encoder import Encoder, refuse_infinite
from jaxsmooth.inputs.formulas.expressions import (
    SMOOTHS,
    Expression,
    called,
    evaluate,
    formulaic,
    parse,
    read_table,
)
from jaxsmooth.inputs.formulas.parts import Part, Source, Stated, code_terms
from jaxsmooth.inputs.labels import Labels, TermLabel, Variable
from jaxsmooth.inputs.settings import with_levels
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.tensor import Interaction, Tensor
from jaxsmooth.smoothers.terms.term import Term
from jaxsmooth.support.text import nearest

_VARIABLES = {"s": (1,), "te": (2, 3), "ti": (2, 3), "re": (1, 2), "offset": (1,)}
_USAGE = (
    "The forms are s(x), te(a, b), ti(a, b), re(g), re(g, x) and offset(z). Three variables suit te and ti."
)
_SURFACE_KNOTS = {2: 4, 3: 2}  # for 64 and 216 functions
_FROM_MGCV = {
    "k": "For k functions, give knots=k − 4.",
    "bs": "Use re(g) for a random effect, and `period` for a cycle.",
    "m": "Give the penalty's `order`.",
    "sp": "Give `lam`.",
}


class Call(NamedTuple):
    """A term such as s(x, by=g), with `by` as the last of its variables."""

    text: str
    function: str
    variables: list[Expression]
    options: dict[str, Any]

    @classmethod
    def of(cls, node: ast.Call, columns: Mapping[str, Any], context: Mapping[str, Any]) -> "Call":
        text, function, given = ast.unparse(node), str(called(node)), {k.arg: k.value for k in node.keywords}
        if len(node.args) not in _VARIABLES[function]:
            raise ValueError(f"{text} has {len(node.args)} variables. {_USAGE}")
        spline = [field.name for field in dataclasses.fields(PSpline)]
        known = {"re": ["lam"], "offset": []}.get(function, [*spline, "by", "shared"])
        for name in given.keys() - set(known):
            raise ValueError(f"{text} takes no `{name}`. {_FROM_MGCV.get(str(name)) or nearest(name, known)}")
        if "shared" in given and "by" not in given:
            raise ValueError(f"{text} has no `by`, so `shared` would be ignored. Leave it out.")
        arguments = [*node.args, *([given.pop("by")] if "by" in given else [])]
        options = {str(name): evaluate(ast.unparse(value), {}, context, {}) for name, value in given.items()}
        if len(arguments) > len(node.args):
            options["by"] = True
        return cls(text, function, [Expression.of(own, columns, context) for own in arguments], options)

    def term(self) -> Term:
        options, width = dict(self.options), len(self.variables) - ("by" in self.options)
        if self.function == "re":
            return Random(slope=width > 1, factor=self.variables[0].text, **options)
        by, shared = options.pop("by", False), options.pop("shared", False)
        term: Term
        if self.function == "s":
            term = PSpline(**options)
        else:
            options = {"knots": _SURFACE_KNOTS[width]} | options
            each = {k: v if isinstance(v, list | tuple) else [v] * width for k, v in options.items()}
            if wrong := [name for name, values in each.items() if len(values) != width]:
                raise ValueError(
                    f"In {self.text}, give `{wrong[0]}` one value, or a list with one for each variable."
                )
            margins = [PSpline(**{name: values[j] for name, values in each.items()}) for j in range(width)]
            term = (Tensor if self.function == "te" else Interaction)(margins)
        return By(term, shared=shared) if by else term

    def part(self, table: Any) -> Part:
        codings = {} if self.function == "offset" else self.term().codings
        sources = [Source.of(own, table, codings.get(j)) for j, own in enumerate(self.variables)]
        return Part(tuple(own.from_start(table) if self.function == "re" else own for own in sources))

    def stated(self, table: Any) -> Stated:
        name = self.term().describe([own.text for own in self.variables])
        return Stated(self.part(table), self.term(), TermLabel(name, self.text))


class Formula:
    """Its terms, before the rows are read."""

    def __init__(self, text: str, columns: Mapping[str, Any], context: Mapping[str, Any]) -> None:
        if not isinstance(text, str):
            raise TypeError(f'`formula` must be text, such as "y ~ s(x)", not a {type(text).__name__}.')
        self.text, self._columns, self._context = " ".join(text.split()), columns, context
        try:
            parsed = formulaic().Formula(text, _context={"__formulaic_variables_available__": list(columns)})
        except (SyntaxError, formulaic("errors").FormulaicError) as error:
            hint = (
                "For (1 | g), write re(g)." if "|" in text else "Put an awkward column's name in `backticks`."
            )
            raise ValueError(f"The formula cannot be read: {str(error).splitlines()[0]} {hint}") from error
        left, right = (getattr(parsed, side, None) for side in ("lhs", "rhs"))
        if not all(isinstance(side, formulaic().SimpleFormula) for side in (left, right)):
            raise ValueError(
                f'Write the formula as "y ~ terms", with re(g) for a random effect, not "{text}".'
            )
        if len(left) != 1 or len(left[0].factors) != 1:  # type: ignore[arg-type, index]
            raise ValueError("The formula needs one response, before the ~. For a sum, write I(a + b).")
        terms = [term for term in right if term.degree]  # type: ignore[union-attr]
        if len(terms) == len(right):  # type: ignore[arg-type]
            raise ValueError("The model always has an intercept. Take the 0 or − 1 out of the formula.")
        self.response = self._expression(left[0].factors[0])  # type: ignore[index]
        self.expressions: dict[str, Expression] = {}  # of the unpenalised terms
        read = [self._call(term) or term for term in terms]
        self.offsets = [term for term in read if isinstance(term, Call) and term.function == "offset"]
        self.terms = [term for term in read if not any(term is offset for offset in self.offsets)]
        if not self.terms:
            raise ValueError("The formula has no term to fit. Add one, such as s(x).")

    def _expression(self, factor: Any) -> Expression:
        if factor.eval_method.value == "lookup":
            return Expression.of_column(factor.expr, self._columns)
        return Expression.of(parse(factor.expr), self._columns, self._context)

    def _call(self, term: Any) -> Call | None:
        for factor in term.factors:
            node: Any = parse(factor.expr) if factor.eval_method.value == "python" else None
            if called(node) in (*SMOOTHS, "offset"):
                if len(term.factors) > 1:
                    raise ValueError(
                        f"{term} multiplies {factor}. Write s(x, by=g), ti(a, b) or re(g, x) instead."
                    )
                return Call.of(node, self._columns, self._context)
            if factor.eval_method.value != "literal":
                self.expressions[factor.expr] = self._expression(factor)
        return None

    def read(self, weighed: Any) -> tuple[Additive, Labels, np.ndarray, np.ndarray]:
        """The model, its labels, x and y. Only the rows that count decide the levels."""
        calls = [term for term in self.terms + self.offsets if isinstance(term, Call)]
        used = [self.response, *self.expressions.values(), *(own for call in calls for own in call.variables)]
        table = read_table(self._columns, dict.fromkeys(name for own in used for name in own.columns), "data")
        values = self.response(table)
        if is_factor(values) and values.dtype.kind != "b":
            raise TypeError(
                f"The response {self.response.text} holds text or categories. Convert it to numbers."
            )
        y = as_floats(values, self.response.text)
        live = ~np.any([np.isnan(y), *(column.isna() for _, column in table.items())], axis=0) & weighed
        while True:  # a function such as a log can lose more rows
            if not live.any():
                empty = [name for name, column in table.items() if column.isna().all()]
                raise ValueError(
                    "No row is complete, with a positive weight." + f" Drop {empty}." * bool(empty)
                )
            model, labels = self._on_rows(table, table if live.all() else table[live])
            with_levels(labels, model, None)[0].check_columns(len(labels.x))  # before x takes its memory
            x = labels.encoder.encode(table, strict=False)
            if not np.any(live & (lost := np.isnan(x).any(axis=1))):
                break
            live &= ~lost
        for name, column in zip([self.response.text, *labels.x_names(x.shape[1])], [y, *x.T], strict=True):
            refuse_infinite(column, name, live)
        if not live.all():
            x[np.isinf(x).any(axis=1) | table[labels.encoder.columns].isna().any(axis=1).to_numpy()] = np.nan
            y = np.where(np.isinf(y), np.nan, y)
        return model, labels, x, y

    def _on_rows(self, data: Any, table: Any) -> tuple[Additive, Labels]:
        plain = [term for term in self.terms if not isinstance(term, Call)]
        coded = code_terms(plain, self.expressions, table)
        stated = [term.stated(table) if isinstance(term, Call) else next(coded) for term in self.terms]
        parts, short = [own.part for own in stated], [own.label.name for own in stated]
        names = [own._replace(name=own.written) if short.count(own.name) > 1 else own for _, _, own in stated]
        model = Additive([own.term for own in stated], offset=bool(self.offsets))
        places = [tuple(np.ravel(columns).tolist()) for columns in model.term_columns]
        variables = {
            j: v
            for part, own in zip(parts, places, strict=True)
            for j, v in zip(own, part.variables, strict=True)
        }
        for call in self.offsets:
            parts.append(call.part(table))
            places.append((len(variables),))
            names.append(TermLabel(call.text, call.text))
        columns = (*(variables[j] for j in sorted(variables)), *[Variable("offset")] * bool(self.offsets))
        encoder = Encoder(
            self.text, tuple(zip(parts, places, strict=True)), len(columns), data, len(self.offsets)
        )
        return model, Labels(columns, (self.response.text,), tuple(names), encoder)
