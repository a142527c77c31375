"""New points, at which to read a fit."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsmooth.inputs.arrays import as_floats, as_setting, is_opaque, namespace, stays_on_device
from jaxsmooth.inputs.layout import Layout, known_rows, padded_copy, padded_size
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother, Coding
from jaxsmooth.support.checks import require, require_count
from jaxsmooth.trees import per_row


def read_points(values: Any, smoother: Smoother) -> tuple[Any, Layout, tuple[int, ...]]:
    """Points to predict at, as finite and padded rows, with the shape that they came in."""
    x = as_floats(values, "x_new")
    if x.ndim < smoother.x_ndim - 1:
        raise ValueError("`x_new` is a single number. Give a row of the matrix for each point.")
    if smoother.x_ndim == 2:
        smoother.check_columns(x.shape[-1])
    require(~namespace(x).isinf(x), x, "x_new", "Give finite points, or NaN to get NaN.")
    shape = x.shape[: x.ndim - smoother.x_ndim + 1]
    x = x.reshape(-1, *x.shape[len(shape) :])
    for j, coding in smoother.codings.items() if isinstance(smoother, BasisSmoother) else ():
        if coding.levels is not None:
            x = _with_valid_codes(x, j, coding)
    x, known = known_rows(namespace(x), x)
    if stays_on_device(x):
        spare = 0 if is_opaque(x) or not len(x) else padded_size(len(x)) - len(x)
        padded = jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), mode="edge") if spare else x
        return padded, Layout(size=len(x), known=known), shape
    layout = Layout(size=len(x), known=None if known.all() else known)
    return padded_copy(x, padded_size(len(x)), x[0] if len(x) else 0, 0), layout, shape


def _with_valid_codes(x: Any, column: int, coding: Coding) -> Any:
    """The points, with NaN for any that a transformation hides and whose code is not a level."""
    xp, codes = namespace(x), x if x.ndim == 1 else x[:, column]
    valid = (codes % 1 == 0 if coding.is_open else coding.admits(codes)) | xp.isnan(codes)
    require(
        valid, codes, "x_new", f"Column {column} holds a factor. Give codes from 0 to {coding.levels} − 1."
    )
    return xp.where(per_row(valid, x), x, np.nan) if is_opaque(x) else x


def check_deriv(deriv: Any, smoother: Smoother) -> None:
    partial = isinstance(smoother.max_deriv, tuple) and deriv != 0
    if partial and not (isinstance(deriv, tuple) and np.shape(deriv) == np.shape(smoother.max_deriv)):
        raise ValueError(f"`deriv` is {deriv}. Give a surface a tuple, with an order for each variable.")
    for order in deriv if partial else [deriv]:
        require_count(order, "deriv", 0)
    if np.any(np.greater(deriv, smoother.max_deriv)):
        raise ValueError(
            f"`deriv` is {deriv}, but this {type(smoother).__name__} has derivatives up to order "
            f"{smoother.max_deriv}. Lower `deriv`, or use a smoother of higher degree."
        )


def read_new_weights(weights: Any, sigma: Any, known: bool, shape: tuple[int, ...], size: int) -> Any:
    """The weights of new observations at points of this shape, laid out as `read_points` lays those out."""
    name, given, other = ("sigma", sigma, weights) if known else ("weights", weights, sigma)
    if other is not None:
        raise ValueError(f"This fit takes only `{name}` for new observations. The other would be ignored.")
    if known and sigma is None:
        raise ValueError(
            "The errors were given as `sigma`, so call band(…, sigma=) with that of the new rows."
        )
    array = as_setting(1.0 if given is None else given, name)
    require((array > 0) & (array < np.inf), array, name, "It must be finite and above 0.")
    if array.shape not in ((), shape):
        raise ValueError(f"`{name}` has shape {array.shape}. Give one number, or one per point: {shape}.")
    xp = namespace(array)
    array = xp.broadcast_to(xp.where(array > 0, array, np.nan), shape).ravel()
    return xp.pad(array**-2 if known else array, (0, size - len(array)), constant_values=1)


def read_new_offset(offset: Any, batch: tuple[int, ...], shape: tuple[int, ...], size: int) -> Any:
    """The offset at points of this shape, with the batch's axes, laid out as `read_points` lays those out."""
    array = as_setting(0.0 if offset is None else offset, "offset")
    array = array[:, None] if (*array.shape, 1) == shape and array.ndim else array  # x came as a column
    xp, own = namespace(array), array.shape[: max(array.ndim - len(shape), 0)]
    require(~xp.isinf(array), array, "offset", "It must be finite.")
    if array.shape not in ((), shape, batch + shape):
        raise ValueError(f"`offset` has shape {array.shape}. Give one number, or one per point: {shape}.")
    array = xp.broadcast_to(array, own + shape).reshape(*(own or (1,) * len(batch)), math.prod(shape))
    return xp.pad(array, [(0, 0)] * len(batch) + [(0, size - array.shape[-1])])
