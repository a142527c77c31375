"""The tables of an additive fit."""

import dataclasses
import html
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.inference.significance import Estimates, Tests
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.tables import new_table
from jaxsmooth.results.terms import additive_problem, term_labels
from jaxsmooth.results.text import family_lines, notes
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.status import Status
from jaxsmooth.support.text import readable

_TITLES = {
    "coefficients": "Coefficients",
    "factors": "Joint tests",
    "smooths": "Smooth terms",
    "variances": "Variance components",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `fit.summary()` returns. It prints as text or HTML, and its tables are pandas frames.

    Attributes:
        coefficients: `estimate`, `se`, `statistic` (t) and `p`, for the intercept and the unpenalised terms.
        factors: `df`, `statistic` (F), `p` and F's `error_df`, for all the coefficients of each factor,
            interaction or other term that has several.
        smooths: `df`, `statistic` (F) and `p`, for each penalised term, and each level of a `by`.
        variances: `sd`, `variance`, `df` and `p`, of each random term and of the residuals at weight 1. With
            several random terms, this test has more power than mgcv's in `smooths`.
        r2: The share of the sum of squares about the mean that the model explains, after any offset.
            Under a family it is the share of the deviance, and the tables are on the scale of the link.
        adjusted_r2: 1 − (1 − R²)(n − 1)/(n − df).
        aic: `fit.aic`.
        n: The rows that the fit uses.
        left_out: The other rows, which have a missing value or weight 0.
        title: The model.
        lines: The text under the tables.
    """

    coefficients: Any
    factors: Any
    smooths: Any
    variances: Any
    r2: float
    adjusted_r2: float
    aic: float
    n: int
    left_out: int
    title: str
    lines: list[str]

    def _tables(self) -> Iterator[tuple[str, Any]]:
        for name, title in _TITLES.items():
            table = getattr(self, name)
            if name == "smooths":  # the random terms are shown once, with their stronger test
                table = table[~table.index.isin(self.variances.index)]
            if len(table.index.drop("Residual", errors="ignore") if name == "variances" else table):
                yield title, table.rename_axis(None)

    def __repr__(self) -> str:
        tables = [f"{title}\n{table.to_string(**_FORMATS)}" for title, table in self._tables()]
        return "\n\n".join([self.title, *tables, "\n".join(self.lines)])

    def _repr_html_(self) -> str:
        """The class keeps MathJax from reading a $ in a label."""
        tables = [f"<p><b>{title}</b></p>{table.to_html(**_FORMATS)}" for title, table in self._tables()]
        title, lines = html.escape(self.title), "<br>".join(map(html.escape, self.lines))
        body = f"<p><code>{title}</code></p>{''.join(tables)}<p>{lines}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


_COLUMNS = {
    "p": lambda p: "<1e-16" if p < 1e-16 else f"{p:.2g}",
    "error_df": "{:,.1f}".format,
    "df": lambda df: readable(round(abs(df), 2)),
}
_FORMATS = {"na_rep": "", "float_format": readable, "formatters": _COLUMNS}


def _solution(problem: AdditiveProblem, value: Array) -> tuple:
    """The arrays of `Estimates`, and the sum of squares about the mean."""
    lam, whitener, pilot = problem.lams(value), problem.exact_whitener(value), problem.response.pilot
    _, products, squares = problem.response.about(pilot.at[1:].set(0), problem.sums)
    (theta, dfs), traces = problem.estimates(value, whitener), problem._traces(lam, whitener)[:2]
    arrays = whitener, lam[:, None] * problem.penalties.diagonals(), problem.anchors(), dfs, traces
    return theta, *arrays, squares - products[0] ** 2 / problem.gram[0, 0]


def estimates_of(fit: Fit) -> tuple[Estimates, float]:
    """On the host, with the sum of squares about the mean."""
    sums = additive_problem(fit, "summary").sums
    (theta, whitener, *rest, total), spread, sums = jax.device_get((fit._read(_solution), fit._spread, sums))
    return Estimates._make([theta, whitener, sums, *rest, spread.sigma2, spread.freedom]), total


def _unexplained(fit: Any, rss: float, total: float) -> float:
    """1 − R². Under correlated errors the sums are of whitened rows, so it takes the rows themselves."""
    problem: Any = fit.problem
    if fit.family is not None:
        return float(fit.deviance) / np.float64(fit._null_deviance)
    if problem.design.correlation is None:
        return rss / total
    weights, residuals = np.asarray(fit.weights), np.nan_to_num(fit.residuals)
    y = np.nan_to_num(
        fit.layout.restore(np.asarray(fit._given[0]) - problem.offset(np.asarray(problem.design.x)))
    )
    return weights @ residuals**2 / (weights @ (y - np.average(y, weights=weights)) ** 2)


def summarize(fit: Fit) -> Summary:
    additive_problem(fit, "summary")
    fit._require_single("summary")
    if is_traced(fit):
        raise TypeError(
            "`summary` makes tables, which a transformation cannot. Return the fit, and call it then."
        )
    if np.isnan(fit.choice.value).any():
        raise ValueError(f"This fit failed, so it has no summary. {Status(int(fit.status)).message}")
    linear = fit._linear
    problem, spread = additive_problem(linear, "summary"), jax.device_get(linear._required_spread())
    estimates, total = linear._estimates
    model, n = problem.model, int(fit.n)
    with np.errstate(all="ignore"):  # a perfect fit has σ̂ = 0
        coefficients, factors, smooths, variances = _tables(
            linear, Tests(estimates, np.array(model.random, bool), problem._estimated)
        )
        r2 = float(1 - _unexplained(fit, spread.rss, total))
        adjusted = float(1 - (1 - r2) * (n - 1) / (n - spread.df))
    left_out, aic = max(fit.layout.size - n, 0), float(fit.aic)
    rows = f"n = {n:,}" + f" ({left_out:,} more left out, with a missing value or weight 0)" * bool(left_out)
    size, chosen = f"{rows}, df {readable(spread.df)}", f", λ {fit.method}" * bool(model.tuned)
    if fit.family is not None:
        variances, dispersion = variances[:-1], float(fit.dispersion)  # type: ignore[attr-defined]
        lines = [
            " ".join(family_lines(fit)[0].split()[1:]) + f", dispersion {dispersion:.3g}" * (dispersion >= 0),
            size + chosen,
            f"Deviance {readable(fit.deviance)}, {r2:.1%} explained, AIC {aic:,.1f}",
        ]
    else:
        lines = [
            f"{size}, σ̂ {readable(spread.sigma2**0.5)}{chosen}",
            f"R² {r2:.3f}, adjusted {adjusted:.3f}, AIC {aic:,.1f}",
        ]
    if (means := int(problem.n)) < n:
        lines.append(
            f"Rows with the same x and series were averaged, to {means:,}. For subjects, give AR1 `by`."
        )
    title = str(fit.labels) or "Additive fit"
    return Summary(
        coefficients, factors, smooths, variances, r2, adjusted, aic, n, left_out, title, lines + notes(fit)
    )


def _tables(fit: Fit, tests: Tests) -> tuple[Any, Any, Any, Any]:
    problem: Any = fit.problem
    model, identity = problem.model, np.eye(tests.size)
    coefficients, factors, smooths, variances = [], [], [], []

    def add_coefficient(name: str, combination: np.ndarray) -> None:
        (estimate,), ((variance,),), test, _ = tests.wald(combination[None])
        coefficients.append((name, estimate, variance**0.5, estimate / variance**0.5, test.p))

    add_coefficient("Intercept", identity[0] + tests.anchors[: tests.size])
    for j, (term, label) in enumerate(zip(problem.smoother.terms, term_labels(fit), strict=False)):
        own = model.unknowns(j)
        if not term.lams:
            for name, row in zip(label.coefficients, identity[own], strict=True):
                add_coefficient(name, row)
            if len(label.coefficients) > 1 or label.coefficients[0].endswith("]"):
                *_, test, freedom = tests.wald(identity[own])
                factors.append((label.name, len(label.coefficients), *test, freedom))
            continue
        names = [label.name]
        if isinstance(term, By) and term.levels:
            levels = fit.labels.levels(model.columns(j)[-1], term.levels)
            names = [f"{label.name}[{level}]" for level in levels]
        ends = np.linspace(own.start, own.stop, len(names) + 1).round().astype(int)
        for name, part in zip(names, map(slice, ends, ends[1:]), strict=True):
            test = tests.smooth(part) if np.any(tests.penalty[part] == 0) else tests.variance(part)
            smooths.append((name, np.sum(tests.dfs[part]), *test))
        if isinstance(term, Random):
            test = tests.variance(own, as_mgcv=False) if sum(model.random) > 1 else test
            variances.append(
                (label.name, tests.sigma2 / tests.penalty[own.start], np.sum(tests.dfs[own]), test.p)
            )
    variances.append(("Residual", tests.sigma2, tests.freedom, np.nan))
    return (
        new_table(coefficients, ["estimate", "se", "statistic", "p"], "term"),
        new_table(factors, ["df", "statistic", "p", "error_df"], "term"),
        new_table(smooths, ["df", "statistic", "p"], "term"),
        new_table(
            [(name, own**0.5, own, *rest) for name, own, *rest in variances],
            ["sd", "variance", "df", "p"],
            "term",
        ),
    )
