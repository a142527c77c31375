"""Rows as the core takes them: finite, padded, perhaps sorted, with weight 0 where anything is missing."""

import math
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth.checks import require
from jaxsmooth.inputs.arrays import as_batch, as_floats, namespace, stays_on_device
from jaxsmooth.levels import sorted_levels
from jaxsmooth.loops import when
from jaxsmooth.seam import Design, Smoother
from jaxsmooth.status import Status, flag
from jaxsmooth.trees import pytree, static, with_axes

_LEAVE_OUT = "Use NaN or weight 0 to leave a row out."


class Data(NamedTuple):
    design: Design
    y: Any
    distinct_rows: Any
    status: Any


@pytree
class Layout:
    """How the core's rows map to the caller's. Its arrays have the batch's leading axes."""

    size: int = static()
    position: Any = None  # (n,): where each of the caller's rows went, if they were sorted
    known: Any = None  # (n,): whether x is known; None if it always is
    observed: Any = None  # (n,): y as given, if the core's differs from it; None otherwise

    def restore(self, values: Any, axis: int = -1, unknown: float = np.nan) -> jax.Array:
        """The caller's rows along an axis, with `unknown` where x is missing."""
        xp = namespace((self, values))
        if self.position is None and self.known is None and values.shape[axis] == self.size:
            return values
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
        return jax.device_put(values)  # jnp.asarray would compile for each new size


def padded_size(n: int) -> int:
    """Each size compiles afresh, so there are few. A large one grows by less than a chunk."""
    return next((size for size in (256, 1024, 2048, 4096) if n <= size), -(-n // 8192) * 8192)


def aligned_empty(shape: Any) -> np.ndarray:
    """An array aligned to 64 bytes, so that JAX can use it where it lies."""
    spare = np.empty(math.prod(shape) + 8)
    start = -spare.__array_interface__["data"][0] % 64 // 8
    return spare[start : start + len(spare) - 8].reshape(shape)


def _copy(values: np.ndarray, size: int, fill: Any, axis: int, order: Any = None) -> Any:
    """A padded and aligned copy."""
    shape = list(values.shape)
    count, shape[axis] = shape[axis], size
    copy = aligned_empty(shape)
    rows = np.swapaxes(copy, axis, 0)
    rows[:count] = np.swapaxes(values if order is None else np.take(values, order, axis), axis, 0)
    rows[count:] = fill
    return copy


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
    x, known = _known(namespace(x), x)
    if stays_on_device(x):
        return x, Layout(size=len(x), known=known), shape
    layout = Layout(size=len(x), known=None if known.all() else known)
    return _copy(x, padded_size(len(x)), x[0] if len(x) else 0, 0), layout, shape


def read_point_weights(values: Any, name: str, shape: tuple[int, ...], size: int) -> Any:
    """Positive numbers for points of this shape, laid out as `read_points` lays out the points."""
    array = as_floats(values, name)
    require((array > 0) & (array < np.inf), array, name, "It must be finite and above 0.")
    if array.shape not in ((), shape):
        raise ValueError(
            f"`{name}` has shape {array.shape}. Give one number, or one for each point: {shape}."
        )
    xp = namespace(array)
    array = xp.broadcast_to(xp.where(array > 0, array, np.nan), shape).ravel()
    return xp.pad(array, (0, size - len(array)), constant_values=1)


def _known(xp: ModuleType, x: Any) -> tuple[Any, Any]:
    """x with a known row in place of each unknown one, and which were known."""
    known = xp.isfinite(x)
    if xp is np and known.all():
        return x, np.ones(len(x), bool)
    known = known if x.ndim == 1 else known.all(axis=1)
    stand_in = xp.nan_to_num(x[xp.argmax(known)], posinf=0, neginf=0)
    return xp.where(known if x.ndim == 1 else known[:, None], x, stand_in[None]), known


def arrange(x: Any, y: Any, weights: Any, smoother: Smoother, batch_ndim: int) -> tuple[Data, Layout]:
    """The core's data, in which every array has `batch_ndim` leading axes."""
    if stays_on_device((x, y, weights)):
        check_rows(x, y, weights)
        return arrange_traced(x, y, weights, smoother.sorts, smoother.by_column, batch_ndim)
    _refuse_bad_weights(weights)
    return _arrange_on_host(x, y, weights, smoother.sorts, smoother.by_column, batch_ndim)


def check_rows(x: Any, y: Any, weights: Any) -> None:
    """Raise at the first bad value on the host. Values on devices are left to a status."""
    _refuse_bad_weights(weights)
    _refuse_infinite(x, y, np.broadcast_to(False, len(x)) if weights is None else ~(weights > 0))


def _refuse_bad_weights(weights: Any) -> None:
    if weights is not None and not stays_on_device(weights):
        good = ~(weights < 0) & (weights != np.inf)
        require(good, weights, "weights", f"Weights must be finite and not negative. {_LEAVE_OUT}")


def _refuse_infinite(x: Any, y: Any, unused: Any) -> None:
    if not stays_on_device((y, unused)):
        require(~np.isinf(y) | unused, y, "y", _LEAVE_OUT)
    if not stays_on_device((x, unused)):
        unused = unused.reshape(-1, len(x)).all(axis=0).reshape(-1, *[1] * (x.ndim - 1))
        require(~np.isinf(x) | unused, x, "x", _LEAVE_OUT)


def _arrange_on_host(
    x: Any, y: Any, weights: Any, sort: bool, by_column: bool, batch_ndim: int
) -> tuple[Data, Layout]:
    n, given_x, observed = len(x), x, None
    x, known = _known(np, x)
    weighted, finite = weights is not None, np.isfinite(y)
    live = known if weights is None else known & (weights > 0)
    if not (finite.all() and live.all()):
        _refuse_infinite(given_x, y, np.zeros(n, bool) if weights is None else ~(weights > 0))
        live, observed = live & finite, y[(None,) * (batch_ndim + 1 - y.ndim)].copy()
        y, weights = np.where(live, y, 0), weights if weights is None else np.where(live, weights, 0)
    weights = as_batch(live if weights is None else weights, 1, batch_ndim)
    live = weights > 0 if weighted else weights

    size = n if batch_ndim else padded_size(n)
    order = position = None
    if sort and np.any(x[1:] < x[:-1]):
        order, position = np.argsort(x), np.empty(n, np.int32)
        position[order] = np.arange(n, dtype=np.int32)
        if not live.all() or weighted:
            live, weights = np.take(live, order, -1), np.take(weights, order, -1)
    x = _copy(x, size, x[-1 if order is None else order[-1]], 0, order)
    y = _copy(y[(None,) * (batch_ndim + 1 - y.ndim)], size, 0, -1, order)
    weights = _copy(weights, size, 0, -1)

    count: Any = np.count_nonzero(live, axis=-1)
    if x.ndim == 1:
        levels, level_count = _host_levels(x[:n], live, size, sort)
    else:
        levels, level_count = np.zeros((*live.shape[:-1], 0)), 0
        if by_column:
            levels, counts = _host_levels(x[:n].T, live[..., None, :], size, False)
            level_count = counts.max(axis=-1)
        if not (by_column and np.all(level_count == count)):  # one column without ties spares the hashing
            level_count = _count_distinct(np, _keys(np, x), weights > 0)
    tied = np.any(level_count < count)
    distinct_rows = _count_distinct(np, _keys(np, x, y), weights > 0) if tied else count

    mean_weight, log_weights = (
        _weight_sums(np, weights, count) if weighted else (count * 0.0 + 1, count * 0.0)
    )
    design = Design(
        x=with_axes(x, batch_ndim),
        weights=weights,
        levels=levels,
        level_count=level_count,
        n=count,
        mean_weight=mean_weight,
        log_weights=log_weights,
    )
    status = np.zeros((1,) * batch_ndim, np.int32)
    data = Data(design, y, as_batch(np.asarray(distinct_rows), 0, batch_ndim), status)
    position, known = with_axes((position, None if known.all() else known), batch_ndim)
    return data, Layout(size=n, position=position, known=known, observed=observed)


def _host_levels(x: Any, live: Any, size: int, ascending: bool) -> tuple[Any, Any]:
    """Along the last axis, the distinct live values in order, then +inf, and their count."""
    n, shape = x.shape[-1], np.broadcast_shapes(x.shape, live.shape)
    levels = _copy(np.broadcast_to(x, shape) if live.all() else np.where(live, x, np.inf), size, np.inf, -1)
    if not (ascending and live.all()):
        levels.sort()
    repeated = levels[..., 1:n] == levels[..., : n - 1]
    if repeated.any():
        levels[..., 1:n][repeated] = np.inf
        levels.sort()
    return levels, np.count_nonzero(levels < np.inf, axis=-1)


def screen(x: Any, y: Any, weights: Any, batch_ndim: int) -> tuple:
    """On devices: y as given, y and the weights with 0 where missing, which x are known, and a status."""
    n = len(x)
    weights = jnp.ones(n) if weights is None else weights
    y, weights = (a[(None,) * (batch_ndim + 1 - a.ndim)] for a in (y, weights))
    observed = y
    bad_x = with_axes(jnp.isinf(x).reshape(n, -1).any(axis=1), batch_ndim)
    status = jnp.maximum(
        flag(jnp.any((weights < 0) | (weights == jnp.inf), axis=-1), Status.BAD_WEIGHTS),
        flag(jnp.any((jnp.isinf(y) | bad_x) & (weights > 0), axis=-1), Status.INFINITE_DATA),
    )
    known = jnp.isfinite(x).reshape(n, -1).all(axis=1)
    live = with_axes(known, batch_ndim) & jnp.isfinite(y) & (weights > 0) & (weights < jnp.inf)
    return observed, jnp.where(live, y, 0), jnp.where(live, weights, 0), known, status


@partial(jax.jit, static_argnames=("sort", "by_column", "batch_ndim"))
def arrange_traced(
    x: Any, y: Any, weights: Any, sort: bool, by_column: bool, batch_ndim: int
) -> tuple[Data, Layout]:
    """`arrange` as pure JAX."""
    observed, y, weights, known, status = screen(x, y, weights, batch_ndim)
    n, x, live, position = len(x), _known(jnp, x)[0], weights > 0, None
    count = jnp.sum(live, axis=-1)

    if x.ndim == 1:
        # One sort serves every curve, because it does not depend on which rows are missing.
        order = jnp.argsort(jax.lax.stop_gradient(x))
        levels, level_count = jnp.vectorize(sorted_levels, signature="(n),(n)->(n),()")(
            with_axes(x[order], batch_ndim), live[..., order]
        )
        if sort:
            x, y, weights, live = x[order], y[..., order], weights[..., order], live[..., order]
            position = jnp.zeros(n, jnp.int32).at[order].set(jnp.arange(n, dtype=jnp.int32))
    else:
        levels, level_count = jnp.zeros((*live.shape[:-1], 0)), _count_distinct(jnp, _keys(jnp, x), live)
        if by_column:
            order = jnp.argsort(jax.lax.stop_gradient(x.T))
            levels, _ = jnp.vectorize(sorted_levels, signature="(n),(n)->(n),()")(
                with_axes(jnp.take_along_axis(x.T, order, 1), batch_ndim), live[..., order]
            )

    # Adding the running count to the keys keeps the sort from being hoisted out of the skipped loop.
    keys = _keys(jnp, x, y)
    distinct_rows = when(
        jnp.any(level_count < count),
        lambda rows: _count_distinct(jnp, keys + rows[..., None].astype(jnp.uint64), live),
        count,
    )
    mean_weight, log_weights = _weight_sums(jnp, weights, count)
    design = Design(
        x=with_axes(x, batch_ndim),
        weights=weights,
        levels=levels,
        level_count=level_count,
        n=count,
        mean_weight=mean_weight,
        log_weights=log_weights,
    )
    position, known = with_axes((position, known), batch_ndim)
    return Data(design, y, distinct_rows, status), Layout(
        size=n, position=position, known=known, observed=observed
    )


def _weight_sums(xp: ModuleType, weights: Any, count: Any) -> tuple[Any, Any]:
    return weights.sum(axis=-1) / xp.maximum(count, 1), xp.log(xp.where(weights > 0, weights, 1)).sum(axis=-1)


def _keys(xp: ModuleType, x: Any, y: Any = None) -> Any:
    """A 64-bit hash of each row: one sort of integers then counts the distinct rows."""

    def mix(values: Any, salt: Any) -> Any:
        values = values if xp is np else jax.lax.stop_gradient(values)
        bits = xp.where(values == 0, 0.0, values).view(np.uint64) + salt
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
            bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(multiplier)
        return bits

    columns = x.reshape(len(x), -1)
    keys = mix(columns, np.arange(1, columns.shape[1] + 1, dtype=np.uint64)[None] << np.uint64(40))
    keys = keys.sum(axis=1)
    return keys if y is None else with_axes(keys, y.ndim - 1) + mix(y, np.uint64(0))


def _count_distinct(xp: ModuleType, keys: Any, live: Any) -> Any:
    keys = xp.sort(
        xp.where(live, with_axes(keys, live.ndim - keys.ndim) | np.uint64(1), np.uint64(0)), axis=-1
    )
    return xp.sum(keys[..., 1:] != keys[..., :-1], axis=-1) + (keys[..., 0] != 0)
