"""Count distinct rows by hashing them, which takes one sort of integers."""

from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxsmooth.trees import with_axes


def row_keys(xp: ModuleType, x: Any, y: Any = None) -> Any:
    """A 64-bit hash of each row."""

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


def count_distinct(xp: ModuleType, keys: Any, live: Any) -> Any:
    keys = xp.sort(
        xp.where(live, with_axes(keys, live.ndim - keys.ndim) | np.uint64(1), np.uint64(0)), axis=-1
    )
    return xp.sum(keys[..., 1:] != keys[..., :-1], axis=-1) + (keys[..., 0] != 0)
