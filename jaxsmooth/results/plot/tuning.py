"""The criterion against the tuned value or df."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.options import read_criterion
from jaxsmooth.core.read import read
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.plot.axes import name_axis, one_axes, plt
from jaxsmooth.results.terms import TermFit
from jaxsmooth.seam import Problem
from jaxsmooth.seam.either import on_own_side
from jaxsmooth.search import criteria
from jaxsmooth.search.base import score_all
from jaxsmooth.search.limits import first_df, log_range, most_df
from jaxsmooth.support.checks import require_name
from jaxsmooth.support.programs import compiled

_POINTS = 64


def draw_criterion(fit: Fit, ax: Any, against: str, criterion: Any) -> Any:
    fit._require_single("plot_criterion")
    require_name(against, "against", ("value", "df"))
    fit = fit.whole if isinstance(fit, TermFit) else fit  # the criterion is the whole model's
    problem, smoother, chosen = fit.problem, fit.problem.smoother, np.asarray(fit.choice.value)
    # The path holds the scores of the criterion that chose the fit, even one that the fit does not keep.
    method = fit.method
    own = criterion is None and method.criterion is not None
    found = None if own and not method.key else read_criterion(method.key if own else criterion, smoother)[1]
    name, descended = found.name if found else method.criterion, own and method.descent

    def place(values: Any, j: int = 0) -> np.ndarray:
        if against == "df":
            return np.asarray(read(criteria.df, problem, values))
        return np.reshape(values, (len(values), -1))[:, j]

    ax = one_axes(ax)
    values, scores = map(np.asarray, fit.path)
    if own and not descended and not problem.smoother.value_shape and fit.family is None:
        curves = [(values, scores)]
    elif found:
        lines = np.asarray(on_own_side(_lines, problem, chosen))
        curves = [
            (line, np.asarray(on_own_side(_scores, problem, line, found.current(problem)))) for line in lines
        ]
    else:
        curves, descended = [], True
    for j, (line, heights) in enumerate(curves):
        x = place(line, j)
        order = np.argsort(x)
        label = f"λ[{j}]" if problem.smoother.value_shape else ""
        ax.plot(x[order], heights[order], marker="." * smoother.stepwise, color=f"C{j}", label=label)
    count = 1 if against == "df" else chosen.size
    for j in range(count):
        if descended:
            colour = f"C{j}" if count > 1 else "C3"
            ax.plot(place(values, j), scores, ".:", color=colour, linewidth=0.8, label="descent" * (j == 0))
        at = fit.df if against == "df" else chosen.flat[j]
        label = f"the fit, df {fit.df:.1f}" * (j == 0)
        ax.axvline(float(at), color=f"C{j}" if count > 1 else "0.3", linestyle="--", linewidth=1, label=label)

    if not smoother.whole:
        ax.set_xscale("log")
        if against == "df":
            subs = (1, 2, 5) if ax.get_xlim()[1] < 500 else (1,)  # longer labels would collide
            ax.xaxis.set(major_locator=plt.LogLocator(subs=subs), minor_formatter=plt.NullFormatter())
            ax.xaxis.set_major_formatter("{x:g}")
    _show_dip(ax, [heights for _, heights in curves], scores if descended else np.zeros(0))
    name_axis(ax.xaxis, "df" if against == "df" else smoother.tuned.replace("lam", "λ"))
    name_axis(ax.yaxis, str(name))
    ax.legend(edgecolor="none", framealpha=1)
    return ax


def _show_dip(ax: Any, curves: list[np.ndarray], visited: np.ndarray) -> None:
    """Cut off the highest scores, which would flatten the minimum."""
    curves = [scores[np.isfinite(scores)] for scores in curves if np.isfinite(scores).any()]
    if not curves:
        return
    scores = np.concatenate(curves)
    least, lower_end = scores.min(), max(min(curve[0], curve[-1]) for curve in curves)
    rise = np.quantile(scores, 0.8) - least
    rise = lower_end - least if lower_end - least > 1e-3 * rise else rise
    top = np.max(visited, where=np.isfinite(visited), initial=least + 4 * rise)
    if least < top < scores.max():
        ax.set_ylim(least - 0.05 * (top - least), top + 0.05 * (top - least))


@compiled()
def _lines(problem: Problem, chosen: Array) -> Array:
    """For each tuned value, points along its range, with the others held at the choice."""
    if problem.smoother.stepwise:
        df = jnp.minimum(most_df(problem), problem.df_limits()[1])
        return problem.candidates(jnp.minimum(df, first_df(problem)))[None]
    rough, smooth = log_range(problem)
    values = jnp.exp(jnp.linspace(rough, smooth, _POINTS))
    if not problem.smoother.value_shape:
        return values[None]
    return jnp.where(np.eye(len(chosen), dtype=bool)[:, None], values[None], chosen[None, None])


@compiled()
def _scores(problem: Problem, values: Array, criterion: criteria.Criterion) -> Array:
    return score_all(problem, criterion, values)
