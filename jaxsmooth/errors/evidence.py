"""Signs that errors are shared, and that what looks like shared error is signal. All take O(n), or one FFT.

The gates run in NumPy too, along the last axis, so that data which pass them compile nothing.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.support.numerics import ratio

GAIN = 8.0  # the fall in −2 log REML that a model of shared errors must bring
STRETCH = 4096  # the distinct x on which ρ is chosen
DOUBTS = (
    "",
    "they hold a cycle",
    "their size is uneven",
    "they have sharp peaks",
    "the replicates support the curve",
    "the evidence is thin for so large a change",
)


class Means(NamedTuple):
    """The data at each distinct x, in order. After the `count` of them, the weights are 0."""

    x: Any
    y: Any  # less a constant
    residuals: Any
    weights: Any
    rows: Any  # at each x
    count: Any
    spare: Any  # the rows beyond one at each x
    within: Any  # their sum of squares about the means


def means_of(xp: ModuleType, x: Any, weights: Any, y: Any, residuals: Any) -> Means:
    """From ascending x. The arrays have one shape, and in JAX they are one curve's."""
    live = weights > 0
    y, residuals = y - xp.take_along_axis(y, xp.argmax(live, -1)[..., None], -1), xp.where(live, residuals, 0)

    def total(values: Any, slots: Any) -> Any:
        if xp is jnp:
            return jax.ops.segment_sum(values, slots, len(slots), indices_are_sorted=True)
        starts = np.arange(0, slots.size, slots.shape[-1]).reshape(*slots.shape[:-1], 1)
        return np.bincount((starts + slots).ravel(), values.ravel(), slots.size).reshape(slots.shape)

    ranks = xp.cumsum(xp.diff(x, prepend=x[..., :1]) > 0, axis=-1)
    filled = xp.cumsum(total(weights, ranks) > 0, axis=-1)
    slots = xp.maximum(xp.take_along_axis(filled, ranks, -1) - 1, 0)
    sums, rows, count = total(weights, slots), total(1.0 * live, slots), filled[..., -1]
    shares = weights / xp.take_along_axis(xp.where(sums > 0, sums, 1), slots, -1)
    is_last = live & (xp.cumsum(live, -1) == xp.take_along_axis(xp.cumsum(rows, -1), slots, -1))
    means = total(shares * residuals, slots)
    within = xp.sum(weights * (residuals - xp.take_along_axis(means, slots, -1)) ** 2, axis=-1)
    x, y = total(is_last * x, slots), total(shares * y, slots)
    return Means(x, y, means, sums, rows, count, live.sum(-1) - count, within)


def squares(xp: ModuleType, means: Means) -> tuple[Any, Any]:
    """The RSS and the penalised RSS of a spline fit."""
    weighted = means.weights * means.residuals
    return tuple(xp.vecdot(weighted, other) + means.within for other in (means.residuals, means.y))


def reml_df(xp: ModuleType, means: Means) -> Any:
    """The df of a spline that REML chose: there, the penalty is σ̂²(df − 2)."""
    rss, penalized = squares(xp, means)
    return 2 + (means.count + means.spare - 2) * xp.clip(1 - rss / penalized, 0, 1)


def correlation_score(xp: ModuleType, means: Means, df: Any) -> tuple[Any, Any]:
    """About the score statistic for ρ = 0, and the residuals' own correlation. A fit takes df − 1 from it."""
    errors, count = means.residuals * xp.sqrt(means.weights), means.count
    correlation = xp.vecdot(errors[..., 1:], errors[..., :-1]) / xp.vecdot(errors, errors)
    score = ((count - df) * correlation + df - 1) / xp.sqrt(count)
    return score * xp.sqrt(xp.minimum(STRETCH / count, 1)), correlation


def may_be_correlated(xp: ModuleType, means: Means, rounding: Any) -> Any:
    noisy = squares(xp, means)[0] > rounding
    return noisy & (means.count >= 50) & (correlation_score(xp, means, reml_df(xp, means))[0] > 1.5)


def within_variance(xp: ModuleType, means: Means) -> Any:
    """That of tied rows. Exact copies have none, and it must have a logarithm."""
    return means.within / means.spare + 1e-24 * xp.vecdot(means.weights, means.y**2) / means.count + 1e-300


def tied_share(xp: ModuleType, means: Means, copied: Any) -> Any:
    """The share of their variance that tied rows have in common, or 0 unless that is worth a fit.

    It compares each mean's distance from its neighbours' chord with what the replicates explain.
    """
    x, y, weights, count, spare = means.x, means.y, means.weights, means.count, means.spare
    inner = weights[..., 2:] > 0
    left = (x[..., 2:] - x[..., 1:-1]) / (x[..., 2:] - x[..., :-2])

    def chord(values: Any, power: int) -> Any:
        return left**power * values[..., :-2] + (1 - left) ** power * values[..., 2:]

    def mean(values: Any) -> Any:
        return xp.sum(xp.where(inner, values, 0), axis=-1) / (count - 2)

    own, common = (chord(part, 2) + part[..., 1:-1] for part in (1 / weights, means.rows / weights))
    excess = mean((chord(y, 1) - y[..., 1:-1]) ** 2 / own) / within_variance(xp, means)
    odds = (excess - 1) / mean(common / own)
    gain = (count + spare) * xp.log((count * excess + spare) / (count + spare)) - count * xp.log(excess)
    worth = (spare > 0) & (count >= xp.where(copied, 5, 20)) & (excess > 1.5) & (gain > GAIN / 2)
    return xp.where(worth, xp.round(odds / (1 + odds), 3), 0)


def doubt(means: Means, before: Array, rho: Array, gain: Array, replicated: Array) -> Array:
    """An index into `DOUBTS`, for a fit that leaves these means' residuals where the last left `before`."""
    count, weights, places = means.count, means.weights, jnp.arange(len(means.x))
    errors, removed = jnp.sqrt(weights) * means.residuals, jnp.sqrt(weights) * (means.residuals - before)
    live = weights[1:] > 0
    # If the model is right, these are white, Gaussian and of one size.
    new = jnp.where(live, errors[1:] - rho * errors[:-1], 0)

    t = jnp.where(weights > 0, (means.x - means.x[0]) / (means.x[count - 1] - means.x[0]), 0)
    along, y = (values - weights @ values / jnp.sum(weights) for values in (t, means.y))
    total = weights @ y**2
    curved = weights @ (y - along * (weights * along @ y) / (weights @ along**2)) ** 2

    # Binned by x, so that gaps do not blur a cycle. The size is the same however the rows are padded.
    size = max(4096, 4 << (len(t) - 1).bit_length())
    binned = jax.ops.segment_sum(new, jnp.rint(t[1:] * (2 * count - 2) + 1e-6).astype(int), size)
    peak = jnp.max(jnp.abs(jnp.fft.rfft(binned)[: size // 4 + 1]) ** 2) / (new @ new)

    sums, counts = jax.ops.segment_sum(jnp.column_stack([new**2, live]), 8 * places[:-1] // (count - 1), 8).T
    bartlett = count * (jnp.log(new @ new / (count - 1)) - jnp.mean(jnp.log(sums / counts)))
    kurtosis = [count * jnp.sum(ratio(values**2, values @ values) ** 2) for values in (errors, removed)]
    # One bump that the fit has missed can account for much of the gain.
    running = jnp.cumsum(new)
    bump = jnp.max(jnp.stack([jnp.max((running[w:] - running[:-w]) ** 2, initial=0) / w for w in (6, 12)]))
    bumped = bump * count / (new @ new) >= jnp.maximum(2 * jnp.log(count) + 5, gain / 2)
    doubts = [
        peak >= 2 * jnp.log(count),
        bartlett >= jnp.maximum(20, 0.05 * count),
        (jnp.maximum(*kurtosis) >= 4.5) | bumped,
        replicated & (removed @ removed >= 0.15 * total),
        gain <= GAIN + 50 * (removed @ removed) / curved,
    ]
    return jnp.argmax(jnp.stack([~jnp.any(jnp.stack(doubts)), *doubts]))
