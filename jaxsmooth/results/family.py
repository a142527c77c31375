"""The result of a fit under a family."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.read import map_curves
from jaxsmooth.errors.model import Findings
from jaxsmooth.families import statistics
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.families.readings import on_scale
from jaxsmooth.inference.bands import Spread
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.arrays import namespace
from jaxsmooth.inputs.points import read_new_offset
from jaxsmooth.results.fit import Fit, lacking, lazy
from jaxsmooth.seam import Problem
from jaxsmooth.seam.scoring import search_work
from jaxsmooth.support import checks
from jaxsmooth.support.hardware import beside
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import value_range
from jaxsmooth.trees import fields_of, pytree, static

_gaussian_only = partial(lacking, "A fit under a family is not linear in y")


@pytree
class FamilyFit(Fit):
    """A `Fit` under a family. Its curve is the mean of y, and its `coef` and `terms` are on the link's scale.

    `df`, `leverage`, `cov` and `se` use the expected information.
    """

    problem: LaplaceProblem  # type: ignore[assignment]

    def _read_solved(self, function: Callable[..., Any], *arrays: Array, **more: Any) -> Any:
        return super()._read(function, *arrays, **more)

    def _read(self, function: Callable[..., Any], *arrays: Array, options: tuple = (), **more: Any) -> Any:
        """From the working problem, which is built a block at a time, and not kept."""
        return self._read_solved(_of_working, *arrays, options=(*options, function), **more)

    @property
    def _linear_problem(self) -> Problem:
        return self.problem.base

    @lazy
    def _linear(self) -> Fit:
        family = self.problem.family
        names = tuple(f"{family.link} {name}" for name in self.labels.y or ("y",))
        problem = replace(_working(self.problem), status=self.problem.status)
        layout, labels = replace(self.layout, observed=None), replace(self.labels, y=names)
        return Fit(**fields_of(self, Fit, problem=problem, layout=layout, labels=labels, findings=Findings()))

    @property
    def family(self) -> Any:
        """The family with its parameters filled in, such as `theta`. Pass it to `fit` to use them again."""
        family, logs = self.problem.family, self.problem.solved.logs
        xp = namespace((logs, self.status))
        logs = xp.where(
            xp.isnan(xp.asarray(self.choice.value).reshape(*logs.shape[:-1], -1).sum(-1, keepdims=True)),
            np.nan,
            logs,
        )
        found = {name: xp.exp(logs[..., j]) for j, name in enumerate(family._open)}
        return jax.tree.map(self._broadcast, replace(family, **found))  # type: ignore[type-var]

    @lazy
    def _statistics(self) -> statistics.Statistics:
        return self._read_solved(statistics.statistics_of)

    @property
    def _spread(self) -> Spread:
        return self._statistics.spread

    def _times_phi(self, values: Array) -> Array:
        return beside(namespace(values).multiply(values, self._statistics.phi), self.status)

    @property
    def rss(self) -> Array:
        """Pearson's χ²."""
        return self._times_phi(self._spread.rss)

    @property
    def sigma2(self) -> Array:
        """The scale that `se` uses: Pearson's for the gamma, and else 1."""
        return self._times_phi(self._spread.sigma2)

    @property
    def dispersion(self) -> Array:
        """Pearson's χ² / (n − df). It is about 1 if counts or proportions vary as their family says."""
        return self._statistics.dispersion

    @property
    def deviance(self) -> Array:
        """Twice the log-likelihood that the fit loses beside a perfect one. For the gamma, at φ = 1."""
        return self._statistics.deviance

    @property
    def aic(self) -> Array:
        """−2 × the log-likelihood + 2 × (df + the family's estimated parameters)."""
        return self._statistics.aic

    @lazy
    def reml(self) -> Array:
        """−2 × the Laplace approximation to the log marginal likelihood."""
        return self._read_solved(statistics.marginal_score)

    @property
    def _null_deviance(self) -> Array:
        return self._read_solved(statistics.null_deviance)

    @lazy
    def _test(self) -> tuple[Array, Array]:
        return self._read_solved(statistics.test_against_constant, own=(self._statistics.excess,))

    @property
    def likelihood_ratio(self) -> Array:
        """The statistic of `p_value`, which still ranks the curves where that underflows."""
        return self._test[0]

    @property
    def p_value(self) -> Array:
        """Of the test against a constant curve, beside any offset. It allows for the choice of λ."""
        return self._test[1]

    @lazy
    def fitted(self) -> Array:
        """The mean of each row, with its offset, in the caller's row order."""
        return self.layout.restore(self._read_solved(_mean))

    @lazy
    def coef(self) -> Array:
        return self._read_solved(_coef)

    @lazy
    def _term_dfs(self) -> Array:
        return self._linear._term_dfs

    cv, gcv, aicc = (_gaussian_only(name, "Compare fits by `aic`.") for name in ("cv", "gcv", "aicc"))
    matrix = _gaussian_only("matrix", "Use `leverage`, or jax.jacobian for the effect of each y.")
    to_scipy = _gaussian_only("to_scipy", "Use fit.predict(x_new).")

    def _scale_lines(self) -> list[str]:
        lines = [f"deviance  {value_range(self.deviance)}"]
        return lines + [f"χ²/(n−df) {value_range(self.dispersion)}"] * bool(
            np.isfinite(self.dispersion).any()
        )

    def _asked(self, exclude: Any = None, scale: str = "response", offset: Any = None) -> "FamilyFit":
        checks.require_name(scale, "scale", ("response", "link"))
        kept, labels = (None, self.labels) if exclude is None else self._excluding(exclude)
        fields = fields_of(self, Fit, labels=labels)
        return _Asked(**fields, whole=self, kept=kept, scale=scale, offset=offset)

    def _at(self, *args: Any, **more: Any) -> Any:
        return self._asked()._at(*args, **more)

    @property
    def _shown(self) -> tuple[np.ndarray, str]:
        return self._asked()._shown

    def _plotted_band(self, x_new: Any, deriv: int, level: float, kind: str) -> tuple:
        """A prediction is for the median weight and offset, and is moved to offset 0 like the data."""
        if kind != "prediction":
            return self._with_band(x_new, deriv, level, kind)
        weights, family = np.asarray(self.problem.design.weights), self.family
        offset = (
            0.0 if self.problem.offset is None else np.median(np.asarray(self.problem.offset)[weights > 0])
        )
        weight = np.quantile(weights[weights > 0], 0.5, method="lower")
        found = replace(self._asked(), offset=offset)._with_band(x_new, deriv, level, kind, weights=weight)  # type: ignore[call-arg]
        return tuple(family.mean(family.predictor(np.array(found)) - offset))


@pytree
class _Asked(FamilyFit):
    """The same fit, with the options of one call."""

    whole: FamilyFit
    kept: Any
    offset: Any
    scale: str = static()

    _statistics = property(lambda self: self.whole._statistics)

    def _asked(self, exclude: Any = None, scale: str = "response", offset: Any = None) -> FamilyFit:
        """Its own methods pass their defaults, which must not undo those options."""
        return self

    def _at(self, function: Callable, x_new: Any, deriv: int, *rest: Any, **more: Any) -> Any:
        require_aligned(x_new=x_new, offset=self.offset)
        points, layout, shape = self._points(x_new, deriv)
        offset = read_new_offset(self.offset, self.status.shape, shape, len(points))
        more["own"] = self.kept, offset, *more.get("own", ())
        more["options"] = *more.get("options", ()), function, self.scale
        return self._at_points(self._read_solved(on_scale, points, *rest, **more), layout, shape)

    @property
    def _shown(self) -> tuple[np.ndarray, str]:
        problem, name = self.problem, self.labels.y_name
        if self.scale == "link":
            return np.asarray(self._read_solved(_on_link_scale)), f"{problem.family.link} {name}"
        if problem.offset is None:
            return np.asarray(problem.y), name
        return np.asarray(self._read_solved(_without_offset)), f"{name}, at offset 0"


def _of_working(problem: LaplaceProblem, value: Array, *rest: Any) -> Any:
    return rest[-1](problem.working(), value, *rest[:-1])


@compiled(work=lambda problem: search_work(problem) / 8)
def _working(problem: LaplaceProblem) -> Problem:
    return map_curves(LaplaceProblem.working, problem)


def _mean(problem: LaplaceProblem, value: Array) -> Array:
    return problem.fitted_family.mean(problem.eta())


def _coef(problem: LaplaceProblem, value: Array) -> Array:
    return problem.curve(value).coef


def _on_link_scale(problem: LaplaceProblem, value: Array) -> Array:
    """A y with no finite image, such as a count of 0, is left out."""
    found = problem.family.predictor(problem.y) - problem.whole_offset
    return jnp.where(jnp.isfinite(found), found, jnp.nan)


def _without_offset(problem: LaplaceProblem, value: Array) -> Array:
    return problem.family.mean(problem.family.predictor(problem.y) - problem.whole_offset)
