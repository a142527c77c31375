"""The problem of a local polynomial: by its definition for small data, and from a tree for large."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.dense.kernels import Kernel
from jaxsmooth.engines.local import cells, exact, proxies, sweep, walk
from jaxsmooth.engines.local.cells import Cells
from jaxsmooth.engines.local.exact import AtRows, Widths
from jaxsmooth.engines.spacing import detail_df, offset_of, smallest_gap, width_for_df
from jaxsmooth.seam import Curve, Design, Problem, ScanPlan, Smoother, Totals
from jaxsmooth.seam.problem import SamplingError, live_squares, with_y
from jaxsmooth.seam.scoring import DF_MARGIN
from jaxsmooth.status import Status, flag
from jaxsmooth.support.derivatives import with_fast_value
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.levels import level_of_rows
from jaxsmooth.support.loops import block_length, only_if
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, static

MAX_EXACT_ROWS = 256
_FEW_PAIRS = 2**20  # of targets and rows: the definition takes milliseconds, and compiles seconds sooner


class Response(NamedTuple):
    offset: Array  # taken out of y
    tree: proxies.Tree | None = None  # for large data
    resolution: Array | None = None  # the RSS that the tree's own error would leave
    cells: Cells | None = None  # for a search


@pytree
class LocalProblem(Problem):
    kernel: Kernel = static()
    degree: int = static()
    level: Array  # (n,): each row's index in `design.levels`
    tied: Array  # (n,): whether another row of positive weight has its x
    common_weight: Array  # the weight of every row that has any, or 0 if they differ

    @property
    def is_small(self) -> bool:
        return self.level.shape[-1] <= MAX_EXACT_ROWS

    @property
    def centred(self) -> Array:
        return self.y - self.response.offset

    def widths(self, value: Array) -> Widths:
        return lambda x: value

    def respond(self, y: Array) -> Response:
        offset = offset_of(y, self.design.weights)
        if self.is_small:
            return Response(offset)
        squares = stop_gradient(self.design.weights @ (y - offset) ** 2)
        return Response(offset, self._tree(y - offset, variance=False), 1e-24 * squares)

    def totals(self, value: Array) -> Totals:
        return Totals(*self._either(_fast_totals, _exact_totals, value))

    def leverage(self, value: Array) -> Array:
        leverage = self._either(_fast_at_rows, exact_at_rows, value).leverage
        return jnp.where(self.design.weights > 0, leverage, 0)

    def left_out_squares(self, value: Array) -> Array:
        return self._either(_fast_cv, lambda problem, h: _squares(problem, exact_at_rows(problem, h)), value)

    def fitted(self, value: Array) -> Array:
        def defined(problem: LocalProblem, h: Array) -> Array:
            return _exact_points(problem, h, problem.design.x, None, 0)

        if len(self.level) ** 2 <= _FEW_PAIRS:
            return defined(self, value) + self.response.offset
        return self._either(_fast_fitted, defined, value) + self.response.offset

    def curve(self, value: Array) -> "LocalCurve":
        return LocalCurve(problem=self, bandwidth=value)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        fit = self.kernel, self.degree, self.widths(value)
        return exact.at_points(self.design, fit, x, deriv, lambda rows: rows)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self.sampling_error(value, None).variance(x, deriv)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        scale = jnp.ones_like(self.design.weights) if factors is None else factors
        return super().sampling_error(value, factors)._replace(variance=partial(self.at_points, value, scale))

    def debiased(self, value: Array, deriv: int) -> tuple[Problem, Array]:
        """The next degree that removes the leading bias, at the wider bandwidth that it can afford."""
        higher = replace(self, degree=self.degree + 2 - (self.degree - deriv) % 2)
        return with_y(higher, self.y), 1.2 * value

    def at_points(self, value: Array, factors: Array | None, x: Array, deriv: int) -> Array:
        """The centred fit at x. Or, given factors on the rows' variances, its variance."""
        variance = factors is not None

        def fast(problem: LocalProblem, h: Array, x: Array, factors: Any) -> Array:
            # The square of a kernel needs more proxies than the kernel.
            tree = problem._tree(factors, variance) if variance else problem.response.tree
            fitted, gain = walk.at_points(tree, problem.widths(h), x, jnp.asarray(len(x)), deriv, variance)
            return gain if variance else fitted

        defined = partial(_exact_points, deriv=deriv)
        if len(x) * len(self.level) <= _FEW_PAIRS:
            return defined(self, value, x, factors)
        return self._either(fast, defined, value, x, factors)

    def df_limits(self) -> tuple[Array, Array]:
        most = self.design.level_count.astype(float)
        return jnp.minimum(self.degree + 1, most), most

    def log_span(self) -> tuple[Array, Array]:
        design, kernel = self.design, self.kernel
        extent = design.levels[design.level_count - 1] - design.levels[0]
        rough = smallest_gap(design) * (0.99 if kernel.compact else 1 / 7)
        # The excess df is about the kernel's fall across the data.
        fall = (kernel.exponent if kernel.compact else 0.5) * (self.degree + 1) / 2
        return jnp.log(rough), jnp.log(extent * max(1.01, (fall / DF_MARGIN) ** (1 / kernel.power)))

    def log_guess(self, df: Array) -> Array:
        return jnp.log(width_for_df(self.design, df)) + math.log(self.kernel.peak(self.degree))

    def _detail_df(self) -> Array:
        return detail_df(self.design.x, self.centred, self.design.weights)

    def for_scan(self) -> Self:
        """On very large data, cells or wider nodes: the scan is far faster, and good to six digits."""
        if self._takes_cells:
            return self._with_cells(cells.cells_of(self.response.tree, self.design))
        if len(self.level) <= 2**16:
            return self
        tree = replace(self.response.tree, max_width=1.7 * self.response.tree.max_width)
        return replace(self, response=self.response._replace(tree=tree))

    @property
    def _takes_cells(self) -> bool:
        """Two points cannot stand in for a lone cluster under a higher degree."""
        return (
            on_cpu()  # fewer rows would save an accelerator no steps
            and self.kernel.compact
            and self.kernel.continuous
            and self.degree <= 1
            and self.level.shape[-1] > 2**15
        )

    def _with_cells(self, cells: Cells) -> Self:
        return replace(self, response=self.response._replace(cells=cells))

    def _for_refining(self, value: Array) -> Self:
        """The cells' error is then far below that which a search among kinks allows itself."""
        tree, least = self.response.cells
        serves = value >= least * (cells.REFINING / cells.SCANNING)
        return self._with_cells(Cells(tree, jnp.where(serves, least, jnp.inf)))

    @property
    def scan_plan(self) -> ScanPlan:
        """The criteria of large samples have fewer dips, and a Gaussian's have no kinks."""
        compact = (256, 128, 48) if self.kernel.continuous else (256, 256, 64)
        small, medium, large = compact if self.kernel.compact else (64, 24, 24)
        rows = self.level.shape[-1]
        exact_block = block_length(2 * exact.TILE * rows)
        plan = ScanPlan(small, kinked=self.kernel.exponent == 1, block=exact_block)
        if self.is_small:
            return plan._replace(row_cost=5 * small)
        if not on_cpu():  # a scan's bandwidths go side by side, where the trees' own work leaves room
            plan = plan._replace(
                block=max(exact_block, min(large, block_length(rows * (6 if self.kernel.compact else 1))))
            )
        size, cost = large, 8 if self._takes_cells else large / 2
        if rows <= 4096:
            size, cost = medium, medium if self.kernel.exponent > 1 else 2 * medium
        if plan.kinked and self.response is not None and self.response.cells is not None:
            plan = plan._replace(for_refining=self._for_refining)
        return plan._replace(size=size, row_cost=cost, first_df=500, detail_df=self._detail_df)

    def _tree(self, y: Array, variance: bool) -> proxies.Tree:
        design, y = stop_gradient((self.design, y))
        points = walk.points_needed(self.kernel, self.degree, variance)
        return proxies.build(design, self.level, y, self.kernel, self.degree, points)

    def _either(self, fast: Callable, defined: Callable, value: Array, *arrays: Any) -> Any:
        """The function of (problem, bandwidth, *arrays) that suits the size of the data."""
        if self.is_small:
            return defined(self, value, *arrays)
        # A fit that has failed is NaN in the end. On the way it must not take quadratic time.
        value = jnp.where(value > 0, value, jnp.inf)
        call = with_fast_value(lambda h, a: fast(a[0], h, *a[1:]), lambda h, a: defined(a[0], h, *a[1:]))
        return call(value, (self, *arrays))


@pytree
class LocalCurve(Curve):
    problem: LocalProblem
    bandwidth: Array

    def __call__(self, x: Array, deriv: int) -> Array:
        centred = self.problem.at_points(self.bandwidth, None, x, deriv)
        return centred if deriv else centred + self.problem.response.offset


def prepare(smoother: Smoother, design: Design, kernel: Kernel, degree: int) -> LocalProblem:
    weights, live = stop_gradient(design.weights), design.weights > 0

    def with_ties() -> tuple[Array, Array]:
        level = level_of_rows(design.x, live)
        rows = jax.ops.segment_sum(live.astype("int32"), level, len(level), indices_are_sorted=True)
        return level, live & (rows[level] > 1)

    own = jnp.arange(len(live))
    plain = (design.level_count == design.n) & jnp.all(live == (own < design.n))
    in_turn = jnp.clip(own, 0, jnp.maximum(design.n - 1, 0)).astype("int32"), jnp.zeros_like(live)
    level, tied = only_if(~plain, with_ties, in_turn)
    return LocalProblem(
        smoother=smoother,
        design=design,
        status=flag(design.level_count < 2, Status.TOO_FEW_X),
        kernel=kernel,
        degree=degree,
        level=level,
        tied=tied,
        common_weight=jnp.where(jnp.all(~live | (weights == weights.max())), weights.max(), 0),
    )


def exact_at_rows(problem: LocalProblem, h: Array) -> AtRows:
    fit = problem.kernel, problem.degree, problem.widths(h)
    return exact.at_rows(problem.design, *fit, problem.centred, problem.tied)


def _exact_totals(problem: LocalProblem, h: Array) -> Array:
    fit, weights = exact_at_rows(problem, h), problem.design.weights
    residuals = jnp.where(weights > 0, problem.centred - fit.fitted, 0)
    return jnp.stack([weights @ residuals**2, jnp.sum(jnp.where(weights > 0, fit.leverage, 0))])


def _exact_points(problem: LocalProblem, h: Array, x: Array, factors: Array | None, deriv: int) -> Array:
    def use(rows: Array) -> Array:
        return rows @ problem.centred if factors is None else rows**2 @ ratio(factors, problem.design.weights)

    return exact.at_points(problem.design, (problem.kernel, problem.degree, problem.widths(h)), x, deriv, use)


def _resolved(problem: LocalProblem, squares: Array) -> Array:
    """An exact fit has no residuals, so that the tree's error never chooses the bandwidth."""
    return jnp.where(squares < problem.response.resolution, 0, squares)


def _fast_totals(problem: LocalProblem, h: Array) -> Array:
    rss, df = _on_cells(sweep.rss_and_df, partial(sweep.rss_and_df, problem.response.tree), problem, h, True)
    return jnp.stack([_resolved(problem, rss), df])


def _fast_at_rows(problem: LocalProblem, h: Array) -> AtRows:
    return _to_rows(problem, sweep.by_level(problem.response.tree, h))


def _to_rows(problem: LocalProblem, by_level: tuple) -> AtRows:
    tree, level = problem.response.tree, problem.level
    residual, slack = (array.ravel()[level] for array in by_level)
    w, wy = (column[tree.leaves :].ravel()[level] for column in tree.sums[:2])
    share, level_mean = ratio(problem.design.weights, w), ratio(wy, w)
    leverage = share * (1 - slack)
    # The other rows at the same x keep their part of the level's leverage.
    slack += jnp.where(problem.tied, (1 - share) * (1 - slack), 0)
    own_residual = residual + jnp.where(problem.tied, problem.centred - level_mean, 0)
    left_out = jnp.where(slack > 0, ratio(own_residual, slack), jnp.inf)
    return AtRows(level_mean - residual, leverage, left_out)


def _fast_cv(problem: LocalProblem, h: Array) -> Array:
    weight = problem.common_weight

    def on_rows(h: Array) -> Array:
        total, by_level = sweep.cv(problem.response.tree, h, weight)
        return jax.lax.cond(weight > 0, lambda: total, lambda: _squares(problem, _to_rows(problem, by_level)))

    total = _on_cells(lambda tree, h: sweep.cv(tree, h, weight)[0], on_rows, problem, h, weight > 0)
    return _resolved(problem, total)


def _on_cells(score: Callable, otherwise: Callable, problem: LocalProblem, h: Array, allowed: Any) -> Array:
    """score(their tree, h) where the problem has cells that serve."""
    if problem.response.cells is None:
        return otherwise(h)
    tree, least = problem.response.cells
    return jax.lax.cond(allowed & (h >= least), partial(score, tree), otherwise, h)


def _fast_fitted(problem: LocalProblem, h: Array) -> Array:
    x, fitted = problem.design.x, _fast_at_rows(problem, h).fitted
    apart = x != problem.design.levels[problem.level]  # rows of weight 0, at an x of their own

    def with_predictions() -> Array:
        predictions, _ = walk.at_some(problem.response.tree, problem.widths(h), x, apart)
        return jnp.where(apart, predictions, fitted)

    return jax.lax.cond(jnp.any(apart), with_predictions, lambda: fitted)


def _squares(problem: LocalProblem, fit: AtRows) -> Array:
    return live_squares(problem.design.weights, fit.left_out)
