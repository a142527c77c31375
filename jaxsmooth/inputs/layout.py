"""How the caller's rows are padded for the core, and how its results return to their order."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.inputs.arrays import namespace, stays_on_device
from jaxsmooth.inputs.halves import in_halves, is_finite
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import per_row, pytree, static


@pytree
class Layout:
    """How the core's rows map to the caller's. Its arrays have the batch's leading axes."""

    size: int = static()
    position: Any = None  # (n,): where each of the caller's rows went, if they were sorted
    known: Any = None  # (n,): whether x is known; None if it always is
    observed: Any = None  # (n,): y as given, if the core's differs from it; None otherwise

    def restore(self, values: Any, axis: int = -1, unknown: float = np.nan) -> jax.Array:
        """The caller's rows along an axis, with `unknown` where x is missing."""
        if self.position is None and self.known is None and values.shape[axis] == self.size:
            return values
        if stays_on_device((self, values)):
            return self.restore_on_device(values, axis, unknown)
        return jax.device_put(self._restore(np, values, axis, unknown))  # jnp.asarray would compile

    def arrange(self, values: Any, size: int) -> Any:
        """The caller's rows, along the last axis, as so many of the core's."""
        xp = namespace((self, values))
        if self.position is not None:
            values = xp.take_along_axis(values, xp.argsort(xp.asarray(self.position)), -1)
        return xp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, size - self.size)])

    @compiled("axis", "unknown")
    def restore_on_device(self, values: Any, axis: int = -1, unknown: float = np.nan) -> jax.Array:
        """The same with no wait for the values, at the price of a program for each size."""
        return self._restore(jnp, values, axis, unknown)

    def _restore(self, xp: ModuleType, values: Any, axis: int, unknown: float) -> Any:
        values = xp.asarray(values)

        def aligned(rows: Any) -> Any:
            shape = [*rows.shape[:-1]] + [1] * (values.ndim - rows.ndim + 1)
            shape[axis] = self.size
            return xp.asarray(rows).reshape(shape)

        if self.position is None:
            values = xp.swapaxes(xp.swapaxes(values, axis, -1)[..., : self.size], axis, -1)
        elif self.position.size == self.size:
            values = xp.take(values, xp.ravel(xp.asarray(self.position)), axis)
        else:
            values = xp.take_along_axis(values, aligned(self.position), axis)
        if self.known is not None:
            values = xp.where(aligned(self.known), values, unknown)
        return values


def padded_size(n: int, curves: int = 1) -> int:
    """Each size compiles afresh, so there are few. The more curves share it, the less it may waste."""
    size = next((size for size in (256, 1024, 2048, 4096) if n <= size), -(-n // 8192) * 8192)
    if (size - n) * curves <= 2**16:
        return size
    # Eight sizes to each doubling, until cutting the results back to size would be a large part of the work.
    step = 1 << max(n.bit_length() - 4, 0) if n * curves <= 2**22 else 1
    return min(-(-n // step) * step, size)


def aligned_empty(shape: Any) -> np.ndarray:
    """An array aligned to 64 bytes, so that JAX can use it where it lies."""
    if math.prod(shape) <= 4096:  # a copy is then quicker than asking for the address
        return np.empty(shape)
    spare = np.empty(math.prod(shape) + 8)
    start = -spare.__array_interface__["data"][0] % 64 // 8
    return spare[start : start + len(spare) - 8].reshape(shape)


def padded_copy(values: np.ndarray, size: int, fill: Any, axis: int, order: Any = None) -> Any:
    """An aligned copy, with `fill` up to `size` along an axis, and any `order` applied."""
    shape = list(values.shape)
    count, shape[axis] = shape[axis], size
    copy = aligned_empty(shape)
    rows = np.swapaxes(copy, axis, 0)
    in_halves(
        np.copyto,
        np.swapaxes(rows[:count], axis, 0),
        values if order is None else np.take(values, order, axis),
    )
    rows[count:] = fill
    return copy


def known_rows(xp: ModuleType, x: Any) -> tuple[Any, Any]:
    """x with a known row in place of each unknown one, and which were known."""
    known = is_finite(x) if xp is np else xp.isfinite(x)
    if not len(x) or (xp is np and known.all()):
        return x, np.ones(len(x), bool)
    known = known if x.ndim == 1 else known.all(axis=1)
    stand_in = xp.nan_to_num(x[xp.argmax(known)], posinf=0, neginf=0)
    return xp.where(per_row(known, x), x, stand_in[None]), known
