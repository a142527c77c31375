"""What the smoothers that average over windows or bins need to know of their data."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.seam import Design
from jaxsmooth.support.loops import block_length, map_blocks
from jaxsmooth.support.numerics import extremes, ratio

_FEWEST_RUNS = 128  # coarser detail is within any first scan
_CHUNK = 8192  # rows


def offset_of(y: Array, weights: Array) -> Array:
    """The point of y's range nearest 0. Taking it out saves the digits of y + 1e9.

    Unlike a mean, it makes no y larger, so a spike cannot spoil the windows that do not hold it.
    """
    return jnp.clip(0, *extremes(stop_gradient(y), weights > 0))


def smallest_gap(design: Design) -> Array:
    gaps = jnp.diff(design.levels)
    return jnp.min(gaps, where=gaps < jnp.inf, initial=jnp.inf)


def width_for_df(design: Design, df: Array) -> Array:
    """The width w at which bins, laid at random, have df = 1 + Σ min(gap/w, 1) occupied on average.

    A long gap counts once, so one far x does not move it.
    """
    gaps = jnp.diff(stop_gradient(design.levels))
    gaps = jnp.where(gaps < jnp.inf, gaps, 0)
    wanted = jnp.clip(df - 1, 1e-3, design.level_count - 1)

    def newton(state: tuple) -> tuple:
        width = state[1]
        shorter, longer = jnp.sum(jnp.where(gaps <= width, gaps, 0)), jnp.sum(gaps > width)
        return width, shorter / jnp.maximum(wanted - longer, 1e-3)

    start = (jnp.array(jnp.inf), jnp.sum(gaps) / wanted)
    return jax.lax.while_loop(lambda state: state[1] < 0.99 * state[0], newton, start)[1]


def detail_df(x: Array, y: Array, weights: Array) -> Array:
    """A df that would resolve the finest detail in y along an ascending x, or 0 if there is only noise.

    For runs of 1, 2, 4, … rows, it measures how far each run's mean lies from the chord between its
    neighbours. Independent noise gives every length of run the same mean square, and detail raises it.
    """

    def runs_of(x: Array, y: Array, weights: Array) -> Array:
        return jnp.stack([weights, weights * (x - origin), weights * y])

    origin = x[0]
    if len(x) <= 4 * _CHUNK:
        (squares, counts), _ = _misses(runs_of(x, y, weights), 2 * _FEWEST_RUNS)
    else:  # short runs are compared within chunks, which stay in the cache
        chunks = [jnp.pad(part, (0, -len(x) % _CHUNK)).reshape(-1, _CHUNK) for part in (x, y, weights)]
        fine, longer = map_blocks(
            lambda rows: _misses(runs_of(*rows), _CHUNK // 8), chunks, block_length(32 * _CHUNK)
        )
        squares, counts = jnp.hstack(
            [fine.sum(axis=0), _misses(jnp.moveaxis(longer, 0, 1).reshape(3, -1), 2 * _FEWEST_RUNS)[0]]
        )
    # Four standard errors of the log of a mean square, whose terms overlap.
    means, margin = ratio(squares, counts), jnp.exp(ratio(8.0, jnp.sqrt(counts)))
    noise = jnp.min(means * margin, where=counts > 0, initial=jnp.inf)
    runs = jnp.sum(weights > 0) / 2.0 ** np.arange(len(counts))
    return jnp.max(8 * runs, where=means > noise * margin, initial=0)


def _misses(runs: Array, fewest: int) -> tuple[Array, Array]:
    """The squared misses and their count as the runs are paired down to so few, and the next runs after."""

    def paired(runs: Array) -> Array:
        even = jnp.pad(runs, ((0, 0), (0, runs.shape[1] % 2)))
        return even[:, ::2] + even[:, 1::2]

    scales = [runs]
    while scales[-1].shape[1] >= fewest:
        scales.append(paired(scales[-1]))

    def chords(runs: Array) -> tuple[Array, Array]:
        parts = runs[0], ratio(runs[1], runs[0]), ratio(runs[2], runs[0])
        w, x, y = ([part[:-2], part[1:-1], part[2:]] for part in parts)
        share = jnp.where(x[2] > x[0], jnp.clip(ratio(x[2] - x[1], x[2] - x[0]), 0, 1), 0.5)
        miss = share * y[0] + (1 - share) * y[2] - y[1]
        variance = ratio(share**2, w[0]) + ratio(1.0, w[1]) + ratio((1 - share) ** 2, w[2])
        full = (w[0] > 0) & (w[1] > 0) & (w[2] > 0)
        return jnp.where(full, ratio(miss**2, variance), 0), full * 1.0

    # One pass serves all the scales, with an empty run between each and the next.
    joined = jnp.hstack([jnp.pad(runs, ((0, 0), (1, 1))) for runs in scales])
    starts = np.cumsum([runs.shape[1] + 2 for runs in scales])[:-1]
    terms = jnp.stack(chords(joined))
    sums = jnp.stack([part.sum(axis=1) for part in jnp.split(terms, starts, axis=1)], axis=1)
    return sums, paired(scales[-1])
