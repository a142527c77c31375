"""Whether a basis is too coarse: the correlation of its least-squares residuals along each variable.

With no penalty in them, the residuals show what no λ could repair. They are summed in equal parts of
each knot interval, which takes no sort. Wider bins then show a faint, slow misfit that single rows hide.

On large data any misfit is significant, so the score is the one that a sample would give on average.
A real sample of twice that size clears most fits. The rest get the exact score, which no order of the
rows can change.
"""

from functools import reduce
from itertools import starmap
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxsmooth.engines.bases.basis import BasisCurve
from jaxsmooth.engines.bases.pieces import sum_by
from jaxsmooth.seam import Problem
from jaxsmooth.support.levels import count_levels
from jaxsmooth.support.numerics import ratio, sum_each
from jaxsmooth.support.programs import in_haste

CLEAR_MISFIT = 4.5  # a standard normal score passes it in 3 of a million
_FEWEST_PAIRS = 16  # of neighbouring bins: fewer cannot show a clear correlation
_WIDENING = 8
_SPARE = 3  # empty bins at the end, as neighbours for the last
_NEGLIGIBLE = 1e-10  # of the squares that the spline explains
_SAMPLE = 2**14  # rows in that sample. It is never under 1/26 of the data, half of the longest stride's share
_STRIDES = (1, 3, 7, 13)  # primes, which seldom divide the period of a table's layout
_SUSPECT = 3.0


def _bin_count(xp: ModuleType, distinct: Array | int) -> Any:
    """About one distinct x to a bin, and more on large data, where the bins must stay in the cache."""
    return xp.minimum(distinct, xp.minimum(4096 + distinct // 64, 2**14))


def misfits(problem: Problem, curve: BasisCurve, df: Array, explained: Array) -> Array | None:
    """For each column of x, a score that is about N(0, 1) if the least-squares curve leaves only noise.

    The curve has this df, and its penalised part explains this sum of squares.
    """
    design, variables = problem.design, curve.basis.variables
    if not variables or design.correlation is not None or len(design.x) <= _FEWEST_PAIRS:
        return None
    columns, intervals, degrees = np.transpose(variables)
    if design.storage.complete:
        rows, distinct = design.n, count_levels(jnp.atleast_2d(design.levels))[columns]
    else:
        rows = distinct = jnp.sum(design.weights > 0)
    splits = jnp.maximum(_bin_count(jnp, distinct) // intervals, 1)
    size = max(_bin_count(np, len(design.x)), max(intervals)) + _SPARE
    size += -size % _WIDENING  # which spares a copy
    stride = max(stride for stride in _STRIDES if stride == 1 or 2 * _SAMPLE * stride <= len(design.x))
    floor = _NEGLIGIBLE * explained + 1e4 * problem.rounding

    def bin_sums(shared: tuple, own: tuple) -> list[Array]:
        """Σ w and Σ w × residual in each bin, over the rows that a stride reaches from a start."""
        (curve, splits, start), (x, y, weights) = shared, own
        if stride > 1:
            taken = start + np.arange(0, len(x), stride)
            x, y, weights = x[taken], y[taken], weights.at[taken].get(mode="fill", fill_value=0)
        bins = curve.basis.bins(x, splits) + size * np.arange(len(variables), dtype="int32")[:, None]
        count = len(variables) * size
        totals = sum_by(bins, weights[None], count), _sum_residuals(bins, count, weights, y, curve(x, 0))
        return [total.reshape(-1, size) for total in totals]

    def sums_from(start: Array | int) -> list[Array]:
        return design.storage.sum(bin_sums, (curve, splits, start), (design.x, problem.y, design.weights))

    def scores(totals: list[Array], seen: Array, share: Array) -> Array:
        occupied = jnp.minimum(intervals, 1.5 * jnp.sum(totals[0] > 0, axis=1) / splits)
        own, part = jnp.minimum(occupied + degrees, df), seen / design.n
        best = _serial_score(_at_each_width(*totals), (own * part)[None], floor * part, share).max(axis=0)
        # Any other terms use up rows, which leaves the correlation less certain.
        return best * jnp.sqrt(jnp.maximum(design.n - df, 0) / jnp.maximum(design.n - own, 1))

    share = jnp.clip(_SAMPLE / rows, 0.5 / _STRIDES[-1], 1)

    def add_rows(state: tuple) -> tuple:
        start, totals, _ = state
        totals = jax.tree.map(jnp.add, totals, sums_from(start))
        return start + 1, totals, scores(totals, rows * (start + 1) / stride, jnp.where(start, share, 1))

    def unsure(state: tuple) -> Array:
        start, _, found = state
        return (start < stride) & ((start != 1) | jnp.any(found > _SUSPECT))

    if stride == 1:
        found = scores(sums_from(0), rows, share)
    else:
        blank = [jnp.zeros((len(variables), size))] * 2
        found = jax.lax.while_loop(unsure, add_rows, (0, blank, jnp.zeros(len(variables))))[2]
    return jnp.zeros(design.x.size // len(design.x)).at[columns].set(found)


def _sum_residuals(bins: Array, count: int, *columns: Array) -> Array:
    """Σ w(y − fit) in each variable's bins. Curves that share their bins go last, and add as vectors."""

    @custom_vmap
    def add(bins: Array, weights: Array, y: Array, fitted: Array) -> Array:
        return sum_by(bins, (weights * (y - fitted))[None], count)

    @add.def_vmap
    def rule(_: int, mapped: list[bool], bins: Array, *columns: Array) -> tuple[Array, bool]:
        if mapped[0]:
            return jax.vmap(add.fun, [0 if own else None for own in mapped])(bins, *columns), True
        last = (
            jnp.moveaxis(c, 0, -1) if own else c[..., None]
            for c, own in zip(columns, mapped[1:], strict=True)
        )
        return jnp.moveaxis(add(bins, *last), -1, 0), True

    return add(bins, *columns)


def _at_each_width(weights: Array, sums: Array) -> tuple[Array, ...]:
    """`_serial_sums` as neighbouring bins are merged into ever wider ones, of shape (widths, variables)."""
    widths = [[weights, sums]]
    while (count := widths[-1][0].shape[1]) > _WIDENING * _FEWEST_PAIRS:
        groups = (_padded(part, -count % _WIDENING).reshape(len(sums), -1, _WIDENING) for part in widths[-1])
        widths.append([_padded(reduce(jnp.add, jnp.unstack(group, axis=2)), _SPARE) for group in groups])
    if not in_haste():
        return tuple(map(jnp.stack, zip(*starmap(_serial_sums, widths), strict=True)))
    alike = [[_padded(part, sums.shape[1] - part.shape[1]) for part in width] for width in widths]
    return _serial_sums(*map(jnp.stack, zip(*alike, strict=True)))


def _padded(bins: Array, count: int) -> Array:
    return jax.lax.pad(bins, 0.0, [(0, 0, 0)] * (bins.ndim - 1) + [(0, count, 0)])


def _serial_sums(weights: Array, sums: Array) -> tuple[Array, ...]:
    errors, full = sums * ratio(1.0, jnp.sqrt(weights)), 1.0 * (weights > 0)
    a, b, c, d = (errors[..., k : k + sums.shape[-1] - _SPARE] for k in range(4))
    counts = sum_each(full[..., :-1], full[..., :-1] * full[..., 1:], axis=sums.ndim - 1)
    return *counts, *sum_each(a * a, a * b, ((a - b) * (c - d)) ** 2 / 4, axis=sums.ndim - 1)


def _serial_score(sums: tuple, df: Array, floor: Array, share: Array) -> Array:
    """The score statistic for correlation between neighbouring bins, as a share of the rows would show it."""
    count, pairs, squares, products, local = sums
    variance = ratio(squares, count - df)
    # Projecting out df frequencies gives each pair of neighbours this negative covariance.
    excess = products + pairs * variance * jnp.sin(jnp.pi * df / count) / jnp.pi
    # Where the noise changes along x, the products vary more. Differences measure that, and ignore a misfit.
    sd = jnp.sqrt(jnp.maximum(pairs * variance**2, local))
    # The misfit's part of the sums grows with the rows, and the noise's does not.
    sd -= (1 - share) * jnp.clip(ratio(excess, jnp.sqrt(pairs)), 0, sd)
    correlation = jnp.clip(ratio(share * excess, sd * jnp.sqrt(pairs)), 0, 0.99)
    clear = (pairs >= _FEWEST_PAIRS) & (count > df) & (squares > floor)
    return jnp.where(clear, jnp.sqrt(pairs) * jnp.arctanh(correlation), 0)  # Fisher's z
