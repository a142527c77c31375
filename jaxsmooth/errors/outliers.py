"""Which rows of a sequence disagree with their neighbours. The live rows come first, in order.

A residual must be large on a local scale, and its row must lie in a run with a jump at each end. Signal
that a fit has missed rises and falls by steps, so it is kept, and the next fit follows it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import cummax, cummin, stop_gradient

from jaxsmooth.support.numerics import ratio, roots_of

_FULL, _NONE = 2.5, 5.0  # the s.d. up to which a row keeps its weight, and from which it has none
MAD_TO_SD, _MEAN_TO_SD = 1.482602218505602, 1.2533141373155
_WINDOW = 12  # the neighbours on each side that give a row its scale
_BLOCK = 16  # rows to a median, in the first guess at the curve


class Series(NamedTuple):
    y: Array
    roots: Array  # √w, and 0 after the live rows
    floor: Array  # of the scale, at weight 1
    fill: Array  # a repeated y that stands apart from the rest, or NaN


def order_by(key: Array, y: Array, live: Array) -> Array:
    """Ties are scattered by their rank in y, so that they look random but do not follow the table's order."""
    order = jnp.lexsort(stop_gradient(jnp.stack([y, key, ~live])))
    scatter = jnp.arange(len(y)) * 0.6180339887498949 % 1
    return order[jnp.lexsort((scatter, stop_gradient(key)[order], ~live[order]))]


def series_of(y: Array, weights: Array, known: bool) -> Series:
    """Where many y are equal, as in counts and rain, the distance of the others sets a floor on the scale."""
    live, roots = weights > 0, roots_of(weights)
    count, ascending = jnp.sum(live), jnp.sort(jnp.where(live, y, jnp.nan))
    first, last = _runs(ascending[1:] == ascending[:-1])
    mode, repeats, middle = ascending[jnp.argmax(last - first)], jnp.max(last - first), ascending[count // 2]
    distances = jnp.sort(jnp.where(live & (y != mode), roots * jnp.abs(y - mode), jnp.nan))
    others = count - repeats - 1
    nearest, near = distances[0], jnp.nan_to_num(distances[others * 2 // 5])
    following = jnp.fmax(jnp.min(distances, where=distances > nearest, initial=jnp.inf), distances[:3][-1])
    stands_apart = nearest > jnp.maximum(3 * (following - nearest), near / 5)  # unlike a dry day
    is_fill, odds = (mode != middle) & stands_apart, ratio(repeats, others)
    # Values that pile up at a limit have a long tail away from it, which the steps between rows show.
    steps = roots[1:] * jnp.abs(jnp.diff(y))
    tail = jnp.nan_to_num(jnp.nanquantile(jnp.where(steps > 0, steps, jnp.nan), 0.75))
    tail *= (mode <= ascending[count // 20]) | (mode >= ascending[count - 1 - count // 20])
    floor = ~is_fill * jnp.maximum(2.5 * jnp.minimum(odds, 2) * near, jnp.minimum(16 * odds, 2) * tail)
    fill = jnp.where(is_fill & (repeats > 1), mode, jnp.nan)
    rounding = 1e-14 * jnp.max(roots) * (jnp.abs(middle) + jnp.abs(ascending[count // 4])) + 1e-140
    return Series(y, roots, stop_gradient(jnp.maximum(floor, known) + rounding), fill)


def centred(errors: Array, kept: Any = True) -> tuple[Array, Array]:
    """Standardised residuals less the median of those kept, and their robust s.d. NaN stays so."""
    errors = errors - jnp.nanmedian(jnp.where(kept, errors, jnp.nan))
    return errors, MAD_TO_SD * jnp.nanmedian(jnp.where(kept, jnp.abs(errors), jnp.nan))


def shares_of(sizes: Array) -> Array:
    return (1 - jnp.clip((sizes - _FULL) / (_NONE - _FULL), 0, 1) ** 2) ** 2


def _beside(values: Array) -> Array:
    """The sums over the window to the left of each row, and over that to its right."""
    sums = jax.lax.reduce_window(values, 0.0, jax.lax.add, (_WINDOW,), (1,), [(_WINDOW, _WINDOW)])
    return jnp.stack([sums[: len(values)], sums[_WINDOW + 1 :]])


def sizes_of(series: Series, errors: Array, scale: Array, widens: Any) -> Array:
    """Each error in local s.d., which are at least `scale`, and follow the errors nearby if it `widens`."""
    known, live = jnp.isfinite(errors), series.roots > 0
    errors, scale = jnp.abs(jnp.where(known, errors, 0)), jnp.maximum(jnp.nan_to_num(scale), series.floor)
    # A row within about a step of the curve has not jumped. In a harmonic mean, outliers hardly count.
    steps = jnp.maximum(jnp.abs(jnp.diff(series.y, prepend=series.y[:1])) * series.roots, scale)
    real = live & (series.y != series.fill)
    linked = real & jnp.append(False, real[:-1])
    counts, inverses = _beside(1.0 * linked), _beside(linked * scale / steps)
    one_side = jnp.max(ratio(counts, inverses) * (counts == _WINDOW), axis=0)
    least = scale * jnp.maximum(1, jnp.maximum(ratio(counts.sum(0), inverses.sum(0)) / 4, one_side / 8))

    def widen(_: int, local: Array) -> Array:
        """It grows from below, so it takes in a noisy stretch, but not outliers beyond a clear gap."""
        shares = known * shares_of(errors / local)
        sides = (_MEAN_TO_SD * _beside(shares * errors) + 2 * least[None]) / (_beside(shares) + 2)
        return jnp.maximum(least, jnp.max(sides, axis=0) - scale / 3)

    return errors / jnp.where(widens, jax.lax.fori_loop(0, 10, widen, least), least)


def is_apart(series: Series, residuals: Array, sizes: Array) -> Array:
    """Whether each row lies in a run of large residuals with a jump at each end, as a fault would.

    A long run is a level of the signal, unless it repeats one value. So is a shorter one at either end.
    """
    y, places, count = series.y, jnp.arange(len(sizes)), jnp.sum(series.roots > 0)
    large, heights = sizes > _FULL, jnp.abs(residuals)
    steps = jnp.fmin(jnp.abs(jnp.diff(y)), jnp.abs(jnp.diff(residuals)))
    gentle = (2 * steps < jnp.maximum(heights[1:], heights[:-1])) | _on_ramp(jnp.diff(y))
    first, last = _runs(large[1:] & large[:-1] & gentle)
    jumps = jnp.pad(jnp.where(places[1:] < count, steps * ~gentle, jnp.inf), 1, constant_values=jnp.inf)
    sides = jnp.pad(jnp.where(large, jnp.sign(residuals), 0), 1)
    returns = (sides[first] != sides[1:-1]) & (sides[last + 2] != sides[1:-1])  # else it is part of a wave
    at_end, changes = (first == 0) | (last >= count - 1), jnp.cumsum(jnp.diff(y, prepend=y[:1]) != 0)
    short = last - first < jnp.where(returns, jnp.maximum(3, count / jnp.where(at_end, 40, 10)), 2)
    is_fault = short | (changes[first] == changes[last])
    return is_fault & (4 * jnp.minimum(jumps[first], jumps[last + 1]) > heights)


def _on_ramp(steps: Array) -> Array:
    """Whether each step is one of four or more that go one way, each within a factor of 4 of the next."""
    growth = steps[1:] / steps[:-1]
    return _in_run((growth > 1 / 4) & (growth < 4), 4)


def _in_run(joined: Array, length: int) -> Array:
    first, last = _runs(joined)
    return last - first + 1 >= length


def _runs(joined: Array) -> tuple[Array, Array]:
    """The first and last row of each row's run, from whether each is joined to the next."""
    places = jnp.arange(len(joined) + 1)
    first = cummax(jnp.where(jnp.append(False, joined), 0, places))
    return first, cummin(jnp.where(jnp.append(joined, False), len(joined), places), reverse=True)


def first_shares(series: Series, along_x: bool) -> Array:
    """From medians alone, since a fit would follow gross errors, and above all a run of them."""
    y, roots, *_ = series
    live, count = roots > 0, jnp.sum(roots > 0)
    known = jnp.where(live, y, jnp.nan)

    def against(curve: Array) -> Array:
        sizes = sizes_of(series, *centred(roots * (known - curve)), widens=False)
        return jnp.where(is_apart(series, y - curve, sizes), shares_of(sizes), 1)

    level = jnp.full_like(y, jnp.nanmedian(known))
    if not along_x:
        return against(level)
    starts = jnp.clip(jnp.arange(0, len(y), _BLOCK), 0, jnp.maximum(count - _BLOCK, 0))
    medians = jnp.nanmedian(known.at[starts[:, None] + jnp.arange(_BLOCK)[None]].get(mode="fill"), axis=1)
    # Outliers may be most of one block, but seldom of two.
    near = jnp.clip(jnp.arange(len(starts)) - 1, 0, jnp.maximum((count - 1) // _BLOCK - 2, 0))
    medians = jnp.median(medians.at[near[:, None] + jnp.arange(3)[None]].get(mode="clip"), axis=1)
    local = jnp.interp(jnp.arange(len(y)) - (_BLOCK - 1) / 2, starts, medians)
    overall, nearby = jax.lax.map(against, jnp.stack([level, local]))
    # A fit judges single rows better than these medians do.
    nearby = jnp.where(_in_run(jnp.maximum(nearby[1:], nearby[:-1]) < 0.5, 5), nearby, 1)
    stuck = _in_run(known[1:] == known[:-1], 3)  # a fill value may lie within the range of the data
    return jnp.minimum(overall, nearby) * ~(stuck & (2 * jnp.sum(stuck) < count))
