"""Levels: the distinct x of positive weight, ascending and then +inf, so that their shape is static."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.programs import in_haste


def distinct_levels(x: Array, live: Array) -> tuple[Array, Array]:
    """The levels of the live rows of any x, and their count."""
    levels = jnp.unique(jnp.where(live, x, jnp.inf), size=len(x), fill_value=jnp.inf)
    return levels, jnp.sum(levels < jnp.inf)


def opens_level(x: Array, live: Array) -> Array:
    """Along an ascending x, whether each row is the first live one at its value."""
    reached = jax.lax.cummax(jnp.where(live, stop_gradient(x), -jnp.inf))
    return reached > jnp.append(-jnp.inf, reached[:-1])


def level_of_rows(x: Array, live: Array) -> Array:
    """Along an ascending x, the index of the last level that each row has reached."""
    return jnp.maximum(jnp.cumsum(opens_level(x, live), dtype="int32") - 1, 0)


def sorted_levels(x: Array, live: Array) -> tuple[Array, Array]:
    """`distinct_levels` of an ascending x, which takes no sort."""
    new = opens_level(x, live)
    slots, count = jnp.where(new, jnp.cumsum(new) - 1, len(x)), jnp.sum(new)
    levels = jnp.zeros(len(x)).at[slots].add(x, mode="drop")
    return jnp.where(jnp.arange(len(x)) < count, levels, jnp.inf), count


def live_levels(x: Array, levels: Array, live: Array) -> Array:
    """Those of x's levels that a live row holds, which takes no sort either."""
    held = jnp.zeros(len(levels), bool).at[jnp.searchsorted(levels, x)].max(live, mode="drop")
    return sorted_levels(levels, held)[0]


def levels_inside(levels: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The levels from `lower` to `upper`, and their count."""
    first = jnp.sum(levels < lower)
    count = jnp.sum(levels <= upper) - first
    return jnp.where(jnp.arange(len(levels)) < count, jnp.roll(levels, -first), jnp.inf), count


def count_levels(levels: Array) -> Array:
    """The finite entries along the last axis, which is sorted."""
    if in_haste() or not on_cpu() or levels.shape[-1] <= 8192:
        return jnp.sum(levels < jnp.inf, axis=-1)
    counts = jax.vmap(lambda row: jnp.searchsorted(row, jnp.inf))(levels.reshape(-1, levels.shape[-1]))
    return counts.astype(int).reshape(levels.shape[:-1])


def level_quantiles(levels: Array, level_count: Array, count: Any, size: int | None = None) -> Array:
    """The type-7 quantiles j/(count + 1) of the levels.

    A traced count needs the `size` of the result, whose further entries repeat the last level.
    """
    steps = jnp.minimum(np.arange(1, (count if size is None else size) + 1), count + 1)
    # Whole-number arithmetic puts a knot exactly on a level wherever it belongs there.
    places = (steps * jnp.maximum(level_count - 1, 0)).astype("uint64")  # signs would compile far more
    below, remainder = jnp.divmod(places, jnp.uint64(count + 1))
    left, right = levels[below], levels[below + (remainder > 0)]
    return left + (right - left) * (remainder / (count + 1))
