"""The rows of a fit, checked, in the caller's own order and size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.inputs.arrays import (
    as_floats,
    is_opaque,
    is_traced,
    namespace,
    read_rows,
    read_x,
    stays_on_device,
)
from jaxsmooth.seam import Noise, Smoother
from jaxsmooth.seam.scoring import ESTIMATED
from jaxsmooth.support.checks import require, require_x64
from jaxsmooth.support.hardware import following
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import pytree

_LEAVE_OUT = "Use NaN or weight 0 to leave a row out."


@pytree
class Observations:
    x: Any  # (n,) or (n, p)
    y: Any  # (…, n)
    weights: Any = None  # (…, n)
    noise: Noise = ESTIMATED


def read_observations(x: Any, y: Any, smoother: Smoother, weights: Any, sigma: Any) -> Observations:
    require_x64()
    x = read_x(x, smoother)
    y = read_rows(y, "y", len(x))
    x, weights, sigma = following(x, y), following(weights, (y, x)), following(sigma, (y, x))
    if sigma is None:
        weights = None if weights is None else read_rows(weights, "weights", len(x))
        return Observations(x=x, y=y, weights=weights)
    if weights is not None:
        raise ValueError("`sigma` sets the weights, as 1/sigma². Give only one of `sigma` and `weights`.")
    sigma = as_floats(sigma, "sigma")
    require(~(sigma <= 0), sigma, "sigma", "An s.d. must be above 0. Use NaN to leave a row out.")
    xp = namespace(sigma)
    sigma = read_rows(sigma if sigma.ndim else xp.full(len(x), sigma), "sigma", len(x))
    # Under jit, a bad sigma becomes a bad weight.
    return Observations(x=x, y=y, weights=xp.sign(sigma) / sigma**2, noise=Noise(known=True))


def read_table(x: Any, y: Any, smoother: Smoother, weights: Any = None, sigma: Any = None) -> Observations:
    """The rows of one curve, or of one long table."""
    rows = read_observations(x, y, smoother, weights, sigma)
    for name, array in (("y", rows.y), ("weights" if sigma is None else "sigma", rows.weights)):
        if np.ndim(array) > 1:
            raise ValueError(f"`{name}` has shape {array.shape}. Give one column, of shape ({len(rows.x)},).")
    return rows


def check_rows(x: Any, y: Any, weights: Any) -> None:
    """Raise at the first bad value. Those that the host cannot read are left to a status."""
    if stays_on_device((x, y, weights)) and not is_opaque((x, y, weights)):
        if is_traced(suspect := _may_be_bad(x, y, weights)) or not suspect:
            return
        x, y, weights = jax.device_get((x, y, weights))
    refuse_bad_weights(weights)
    refuse_infinite(x, y, weights)


@compiled()
def _may_be_bad(x: Any, y: Any, weights: Any) -> jax.Array:
    bad = jnp.isinf(x).any() | jnp.isinf(y).any()
    return bad if weights is None else bad | jnp.any((weights < 0) | (weights == jnp.inf))


def refuse_bad_weights(weights: Any) -> None:
    if weights is not None and not stays_on_device(weights):
        good = ~(weights < 0) & (weights != np.inf)
        require(good, weights, "weights", f"Weights must be finite and not negative. {_LEAVE_OUT}")


def refuse_infinite(x: Any, y: Any, weights: Any) -> None:
    unused = np.zeros(len(x), bool) if weights is None else ~(weights > 0)
    if not stays_on_device((y, unused)):
        require(~np.isinf(y) | unused, y, "y", _LEAVE_OUT)
    if not stays_on_device((x, unused)):
        unused = unused.reshape(-1, len(x)).all(axis=0).reshape(-1, *[1] * (x.ndim - 1))
        require(~np.isinf(x) | unused, x, "x", _LEAVE_OUT)
