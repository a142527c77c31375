"""The model that a formula states."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.inputs.arrays import as_floats
from jaxsmooth.inputs.formulas.encoder import Encoder, refuse_infinite
from jaxsmooth.inputs.formulas.expressions import (
    SMOOTHS,
    Expression,
    called,
    evaluate,
    formulaic,
    parse,
)
from jaxsmooth.inputs.formulas.parts import Part, Source, Stated, code_terms, require_measurements
from jaxsmooth.inputs.formulas.tables import read_table
from jaxsmooth.inputs.labels import Labels, TermLabel, Variable
from jaxsmooth.inputs.settings import with_levels
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.tensor import Interaction, Tensor
from jaxsmooth.smoothers.terms.term import Term
from jaxsmooth.support.text import nearest
from jaxsmooth.trees import declared

_VARIABLES = {"s": (1,), "te": (2, 3), "ti": (2, 3), "re": (1, 2), "offset": (1,)}
_USAGE = (
    "The forms are s(x), te(a, b), ti(a, b), re(g), re(g, x) and offset(z). Three variables suit te and ti."
)
_NESTING = "For b within a, write re(a) + re(interaction(a, b))."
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
        if function == "re" and isinstance(getattr(node.args[0], "op", None), ast.Div | ast.Mult | ast.Add):
            raise ValueError(f"{text} would do arithmetic on labels. {_NESTING}")
        spline = [field.name for field in declared(PSpline)]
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
            hint = _NESTING if re.search(r"re\([^()]*:", text) else hint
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
        require_measurements(values := self.response(table), f"The response {self.response.text}")
        y = as_floats(values, self.response.text)
        missing = np.any([table[name].isna() for own in used[1:] for name in own.columns], axis=0)
        live = _require_rows(~missing & ~np.isnan(y) & weighed, table)
        for expression in used[1:]:
            expression.settle(table if live.all() else table[live])
        while True:  # a function such as a log can lose more rows
            rows = table if live.all() else table[live]
            model, labels = self._on_rows(table, rows)
            with_levels(labels, model, None)[0].check_columns(len(labels.x))  # before x takes its memory
            x = labels.encoder.encode(rows, strict=False)
            if not (lost := np.isnan(x).any(axis=1)).any():
                break
            live[live] = ~lost
            _require_rows(live, table)
        if not live.all():
            x, own, idle = np.full((len(y), x.shape[1]), np.nan), x, ~live & ~missing
            with contextlib.suppress(ValueError, formulaic("errors").FormulaicError):  # bs() has bounds
                x[idle] = labels.encoder.encode(table[idle], strict=False)
            x[np.isinf(x)], y = np.nan, np.where(np.isinf(y) & ~live, np.nan, y)
            x[live] = own
        for name, column in zip([self.response.text, *labels.x_names(x.shape[1])], [y, *x.T], strict=True):
            refuse_infinite(column, name)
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


def _require_rows(live: np.ndarray, table: Any) -> np.ndarray:
    if not live.any():
        empty = [name for name, column in table.items() if column.isna().all()]
        raise ValueError("No row has every variable and a positive weight." + f" Drop {empty}." * bool(empty))
    return live
