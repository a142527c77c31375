"""The result of a fit of quantiles, whose levels are sorted wherever they are read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.core.read import at_rows, read
from jaxsmooth.engines.penalized.views import SomeTerms
from jaxsmooth.errors.model import Findings
from jaxsmooth.errors.quantiles import QuantileFindings
from jaxsmooth.families.quantile import Quantile
from jaxsmooth.inference import bands
from jaxsmooth.results.fit import Fit, lacking, lazy
from jaxsmooth.seam import Problem
from jaxsmooth.support.loops import map_batch
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.text import in_curves, value_range
from jaxsmooth.trees import fields_of, pytree, take

_WHY = "A quantile is not linear in y, and has no likelihood"

_DERIV = {bands.predict: -1, bands.band: -2, bands.draws: -2}  # its place among their arguments


class _Chart(NamedTuple):
    """Every level of a curve, along an axis that follows the batch's. The levels share it."""

    problem: Any
    value: Array
    place: Array  # in the batch, which keys the draws


@compiled("has_levels", work=lambda problem, *_: problem.y.size)
def _chart(problem: Problem, value: Array, level: Array, has_levels: bool) -> tuple[_Chart, Array]:
    """With the rank of each level."""
    ndim, shape = problem.status.ndim, problem.status.shape
    chart = _Chart(problem, value, jnp.arange(problem.status.size).reshape(shape))
    if not has_levels:
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, ndim), chart), jnp.zeros((1,) * ndim, int)
    ranks = jnp.argsort(jnp.argsort(jnp.broadcast_to(level, (shape[0], *level.shape[1:])), axis=0), axis=0)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, ndim - 1)[None], chart), ranks


@pytree
class QuantileFit(Fit):
    """A `Fit` of quantiles. Its curves, errors, bands and draws are sorted by level at each x.

    `df`, `coef`, `terms` and `summary()` are those of each level as it was fitted.
    """

    findings: QuantileFindings = None  # type: ignore[assignment]
    chart: _Chart
    rank: Array

    @classmethod
    def of(cls, **fields: Any) -> Self:
        findings = fields["findings"]
        chart, rank = _chart(fields["problem"], fields["choice"].value, findings.level, findings.has_levels)
        return cls(**fields, chart=chart, rank=rank)

    @property
    def family(self) -> Any:
        """A `Quantile` with each curve's level."""
        return Quantile(level=self._broadcast(self.findings.level))

    @property
    def _starts_with_levels(self) -> bool:
        """Whether the first axis of the batch runs over the levels."""
        return bool(self.rank.ndim and np.ptp(np.asarray(self.rank), axis=0).any())

    _is_chart = property(lambda self: self._starts_with_levels and self.status.ndim == 1)

    @property
    def _given(self) -> tuple[Array, Array]:
        return self.findings.y, self.findings.weights

    @lazy
    def _linear(self) -> Fit:
        return Fit(**fields_of(self, Fit, layout=replace(self.layout, observed=None), findings=Findings()))

    def _read_sorted(
        self, function: Callable, *arrays: Array, options: tuple = (), own: tuple = (), **more: Any
    ) -> Any:
        """Each level finds its `own` arguments for itself."""
        own, options = (self.chart, self.rank), (*options, function, len(own))
        return read(_sorted, self.problem, self.choice.value, *arrays, options=options, own=own, **more)

    def _at(self, function: Callable, x_new: Any, deriv: int, *rest: Any, **more: Any) -> Any:
        points, layout, shape = self._points(x_new, deriv)
        function = _standard_error if function is bands.standard_error else function
        return self._at_points(self._read_sorted(function, points, *rest, **more), layout, shape)

    def _without(self, exclude: Any) -> Any:
        if exclude is None:
            return self
        kept, labels = self._excluding(exclude)
        part = SomeTerms.of(self.chart.problem, kept[None])
        return replace(self, chart=self.chart._replace(problem=part), labels=labels)

    def _with_band(self, x_new: Any, deriv: int, level: float, kind: str, *rest: Any) -> Any:
        if kind == "prediction":
            raise ValueError("A quantile has no prediction band. For one, fit Quantile([0.025, 0.975]).")
        return super()._with_band(x_new, deriv, level, kind, *rest)

    @lazy
    def fitted(self) -> Array:
        """The quantile at each row, in the caller's row order."""
        return self.layout.restore(self._read_sorted(at_rows, options=("fitted",)))

    @lazy
    def _losses(self) -> tuple[Array, ...]:
        return self._read(_losses, own=(self.findings, self._read_sorted(at_rows, options=("fitted",))))

    @property
    def deviance(self) -> Array:
        """Twice the pinball loss."""
        return self._losses[0]

    @property
    def share_below(self) -> Array:
        """The share of the rows' weight that lies under the curve, with half of any that lies on it."""
        return self._losses[1]

    @lazy
    def _null_deviance(self) -> Array:
        y, weights = (np.asarray(own) for own in self._given)
        best = np.quantile(y, float(self.findings.level), weights=weights, method="inverted_cdf")
        return np.sum(self.family.deviance(y, best, weights))

    dispersion = property(lambda self: self.deviance * np.nan)

    @property
    def aic(self) -> Array:
        """That of asymmetric Laplace errors with one scale. It compares models of one level."""
        level = self.family.level
        return 2 * (self.n * (1 + jnp.log(self.deviance / (2 * self.n * level * (1 - level)))) + self.df + 1)

    def _scale_lines(self) -> list[str]:
        level, below = np.asarray(self.family.level), value_range(self.share_below, ".3g")
        lines = [f"deviance  {value_range(self.deviance)}", f"below it  {below}"]
        is_far = np.minimum(level, 1 - level) * np.asarray(self.n) < np.asarray(self.df)
        said = "fewer rows lie beyond the level than the curve has df, so it follows single rows"
        return lines + [f"level     {in_curves(is_far)}{said}"] * bool(is_far.any())

    def to_frame(self, *args: Any, **options: Any) -> Any:
        """As for any `Fit`. A list of levels adds the column `level`."""
        frame, shape = super().to_frame(*args, **options), self.status.shape
        if not self._starts_with_levels:
            return frame
        points, names = len(frame) // self.status.size, self.labels.y
        frame.insert(0, "level", np.repeat(self.family.level, points))
        if len(shape) == 1:
            return frame.drop(columns="curve")
        curves = np.arange(len(frame)) // points % np.prod(shape[1:])
        return frame.assign(curve=np.take(names, curves) if len(names) > 1 else curves)

    rss, cv, gcv, aicc, reml = (
        lacking(_WHY, name, "Compare fits by `aic`.") for name in ("rss", "cv", "gcv", "aicc", "reml")
    )
    matrix = lacking(_WHY, "matrix", "Use jax.jacobian for the effect of each y.")
    noise = lacking(_WHY, "noise", "Take the distance between two levels.")


def _losses(problem: Problem, value: Array, rows: QuantileFindings, fitted: Array) -> tuple[Array, Array]:
    fitted = jnp.where(rows.weights > 0, fitted, 0)
    below = rows.weights @ (1 + jnp.sign(fitted - rows.y)) / (2 * jnp.sum(rows.weights))
    return jnp.sum(Quantile(level=rows.level).deviance(rows.y, fitted, rows.weights)), below


def _standard_error(problem: Problem, value: Array, spread: bands.Spread, x: Array, deriv: int) -> Array:
    """That of the band. The textbook's would not follow the noise."""
    return jnp.sqrt(bands.error_of(problem, value, spread, x, deriv, True).variance)


def _sorted(_: Problem, __: Array, chart: _Chart, rank: Array, *rest: Any) -> Any:
    """A function of `bands` for the level of this rank."""
    *rest, function, own = rest  # type: ignore[assignment]

    def each(arguments: Any) -> Any:
        def one(problem: Problem, value: Array, place: Array) -> Any:
            return function(problem, value, *(bands.spread_of(problem, value), place)[:own], *arguments)

        return map_batch(one, 1, *chart, block=len(chart.place))

    found, deriv = each(rest), _DERIV.get(function, 0)
    if len(chart.place) == 1:
        return take(found, 0)
    if function is not _standard_error and not (deriv and rest[deriv]):
        return jax.tree.map(lambda own: jnp.sort(own, axis=0)[rank], found)  # limits keep their coverage
    # Slopes and errors follow the curve that has this rank at each point.
    if function is bands.draws:
        heights = each([*rest[:deriv], 0, *rest[deriv + 1 :]])
    else:
        heights = map_batch(partial(bands.predict, x=rest[0], deriv=0), 1, *chart[:2], block=len(chart.place))
    order = jnp.argsort(heights, axis=0)[rank][None]
    return jax.tree.map(lambda own: jnp.take_along_axis(own, order, axis=0)[0], found)
