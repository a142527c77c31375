"""What the smoothers that average over windows or bins need to know of their data."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam import Design


def offset_of(y: Array, weights: Array) -> Array:
    """The point of y's range nearest 0. Taking it out saves the digits of y + 1e9.

    Unlike a mean, it makes no y larger, so a spike cannot spoil the windows that do not hold it.
    """
    y, live = jax.lax.stop_gradient(y), weights > 0
    return jnp.clip(0, jnp.min(y, where=live, initial=jnp.inf), jnp.max(y, where=live, initial=-jnp.inf))


def smallest_gap(design: Design) -> Array:
    gaps = jnp.diff(design.levels)
    return jnp.min(gaps, where=gaps < jnp.inf, initial=jnp.inf)


def width_for_df(design: Design, df: Array) -> Array:
    """The width w at which bins, laid at random, have df = 1 + Σ min(gap/w, 1) occupied on average.

    A long gap counts once, so one far x does not move it.
    """
    gaps = jnp.diff(jax.lax.stop_gradient(design.levels))
    gaps = jnp.where(gaps < jnp.inf, gaps, 0)
    wanted = jnp.clip(df - 1, 1e-3, design.level_count - 1)

    def newton(state: tuple) -> tuple:
        width = state[1]
        return width, jnp.sum(jnp.where(gaps <= width, gaps, 0)) / jnp.maximum(
            wanted - jnp.sum(gaps > width), 1e-3
        )

    start = (jnp.array(jnp.inf), jnp.sum(gaps) / wanted)
    return jax.lax.while_loop(lambda state: state[1] < 0.99 * state[0], newton, start)[1]
