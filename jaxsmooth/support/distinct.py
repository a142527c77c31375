"""Count distinct rows by hashing them, which takes one sort of integers."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.support.loops import only_if
from jaxsmooth.trees import with_axes


def row_keys(xp: ModuleType, x: Any, y: Any = None) -> Any:
    """A 64-bit hash of each row."""

    def mix(values: Any, salt: Any) -> Any:
        values = values if xp is np else stop_gradient(values)
        bits = xp.where(values == 0, 0.0, values).view(np.uint64) + salt
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
            bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(multiplier)
        return bits

    columns = x.reshape(len(x), -1)
    keys = mix(columns, np.arange(1, columns.shape[1] + 1, dtype=np.uint64)[None] << np.uint64(40))
    keys = keys.sum(axis=1)
    return keys if y is None else with_axes(keys, y.ndim - 1) + mix(y, np.uint64(0))


def count_distinct(xp: ModuleType, keys: Any, live: Any) -> Any:
    keys = with_axes(keys, live.ndim - keys.ndim) | np.uint64(1)  # so that 0 can mark the other rows
    keys = xp.sort(xp.where(live, keys, np.uint64(0)), axis=-1)
    return xp.sum(keys[..., 1:] != keys[..., :-1], axis=-1) + (keys[..., 0] != 0)


def count_rows(x: Array, y: Array, live: Array, distinct_x: Array) -> Array:
    """The number of distinct live rows (x, y), with no sort unless some x are tied."""
    count = jnp.sum(live, axis=-1)
    return only_if(jnp.any(distinct_x < count), lambda: count_distinct(jnp, row_keys(jnp, x, y), live), count)
