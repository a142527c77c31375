"""Weights that set outliers aside, found by refitting in a compiled loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.derivatives import with_derivatives

_FULL, _NONE = 2.5, 5.0  # the robust s.d. up to which a row keeps its weight, and from which it has none
_MAD_TO_SD = 1.482602218505602
_FREE_STEPS, _MAX_STEPS = 8, 100
_TOLERANCE, _SETTLED = 1e-7, 1e-3  # the change in a share that ends the loop, and that is too small to matter
UNSETTLED = (
    "The weights of Robust() did not settle, so some rows are neither clearly outliers nor clearly not. "
    "Give `df` to hold the smoothing still, or set the doubtful rows to NaN and leave `errors` out."
)


def kept_shares(
    refit: Callable[..., tuple[Array, Array]], weights: Array, least_scale: float, *args: Any
) -> tuple[Array, Array]:
    """The share of its weight that each row keeps, of shape (…, n), and whether each curve's settled.

    refit(weights, *args) gives a tuned fit's residuals and leverages. Because the shares are exactly 1
    for nearly all Gaussian errors, σ̂, the criteria and the bands keep their meaning.
    """

    def step(shares: Array, weights: Array, *args: Any) -> Array:
        residuals, leverage = refit(weights * shares, *args)
        live = weights > 0
        # A fit chases an outlier of high leverage, which hides it unless its residual is standardised.
        errors = jnp.where(
            live, residuals * jnp.sqrt(jnp.where(live, weights, 1) / (1 + 1e-9 - leverage)), jnp.nan
        )
        known = jnp.isfinite(errors)
        errors = jnp.where(known, errors, jnp.nan)
        sizes = jnp.abs(errors - jnp.nanmedian(errors, axis=-1, keepdims=True))
        # Where most rows fit exactly, the median is 0. The floor then spares them their rounding error.
        floor = jnp.maximum(1e-8 * jnp.nanmax(sizes, axis=-1, keepdims=True), least_scale + 1e-300)
        scale = jnp.maximum(_MAD_TO_SD * jnp.nanmedian(sizes, axis=-1, keepdims=True), floor)
        excess = jnp.clip((jnp.where(known, sizes, 0) / scale - _FULL) / (_NONE - _FULL), 0, 1)
        return jnp.where(known, (1 - excess**2) ** 2, shares)

    fixed = jax.lax.stop_gradient((weights, *args))

    def iterate(state: tuple) -> tuple:
        count, shares, last, rate = state
        move = step(shares, *fixed) - shares
        # Steps that undo over half of the last would swing about the fixed point, so they shorten.
        turned = jnp.sum((2 * move + last) * last, axis=-1, keepdims=True) < 0
        rate = jnp.where(turned & (count >= _FREE_STEPS), jnp.maximum(rate / 2, 1 / 8), rate)
        active = _size(last) > _TOLERANCE
        return count + 1, shares + active * rate * move, jnp.where(active, move, last), rate

    start = (0, jnp.ones_like(weights), jnp.ones_like(weights), jnp.ones((*weights.shape[:-1], 1)))
    _, shares, last, _ = jax.lax.while_loop(
        lambda state: jnp.any(_size(state[2]) > _TOLERANCE) & (state[0] < _MAX_STEPS), iterate, start
    )

    def settled(shares: Array, *args: Any) -> Array:
        """More steps from the fixed point. It attracts, so their derivative tends to its own."""
        return jax.lax.scan(lambda shares, _: (step(shares, *args), None), shares, length=12)[0]

    return with_derivatives(shares, settled, shares, weights, *args), ~(_size(last)[..., 0] > _SETTLED)


def _size(move: Array) -> Array:
    return jnp.max(jnp.abs(move), axis=-1, keepdims=True)
