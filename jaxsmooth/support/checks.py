"""Errors for arguments that can be inspected."""

import math
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.support.programs import compiled

P = ParamSpec("P")
MAX_MATRIX_ENTRIES = 10**8
MAX_RESULT_ENTRIES = 10**9
MAX_BASIS_SIZE = 2048
MAX_DEGREE = 20  # of a spline or a local fit, and so of a derivative
MAX_REPEATS = 10**6  # the steps of a descent, and random draws


def require(good: ArrayLike, values: ArrayLike, name: str, remedy: str) -> None:
    """Raise at the first value that is not `good`. Traced values are left to a status."""
    if isinstance(good, jax.core.Tracer) or np.all(good):
        return
    good, values = np.broadcast_arrays(good, values)
    position = np.unravel_index(np.argmin(good), good.shape)
    index = f"[{', '.join(map(str, position))}]" if position else ""
    raise ValueError(f"{name}{index} is {values[position]}. {remedy}")


def require_x64() -> None:
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise ValueError(
            "jaxsmooth needs float64, which importing it turns on, but jax_enable_x64 is now off. "
            'Call jax.config.update("jax_enable_x64", True).'
        )


def require_count(value: object, name: str, least: int, most: float = math.inf, remedy: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be a whole number, static under jit, not {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}.")
    if value > most:
        raise ValueError(f"`{name}` is {value:,}, and the limit is {most:,}. {remedy or 'Lower it.'}")


def require_result_size(remedy: str, **sizes: int) -> None:
    """Raise if a result with these axes is too large."""
    entries = math.prod(map(int, sizes.values()))
    if entries > MAX_RESULT_ENTRIES:
        axes = " × ".join(f"{size:,} {name}" for name, size in sizes.items() if size > 1)
        raise ValueError(
            f"{axes} take {entries * 8 / 1e9:,.0f} GB, and the limit is {MAX_RESULT_ENTRIES:,} entries. "
            + remedy
        )


def require_level(level: Any) -> None:
    if np.ndim(level):
        raise ValueError(f"`level` has shape {np.shape(level)}. Give one number, such as 0.95.")
    require((level > 0) & (level < 1), level, "level", "Give a share between 0 and 1, such as 0.95.")


def require_name(value: object, name: str, known: Collection[str]) -> None:
    if value not in list(known):
        raise ValueError(f"Unknown `{name}` {value!r}. Use one of {', '.join(map(repr, known))}.")


def definition(*static: str) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """`jit` a public function of arrays, with the named arguments static, and insist on float64."""

    def decorate(function: Callable[P, Array]) -> Callable[P, Array]:
        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Array:
            require_x64()
            return function(*args, **kwargs)

        return compiled(*static)(checked)

    return decorate


_FEWER_ROWS = (
    "Ask for fewer rows with fit.matrix(x_new), or read fit.fitted and fit.leverage, which need no matrix."
)


def require_matrix_size(rows: int, columns: int, remedy: str = _FEWER_ROWS) -> None:
    if rows * columns > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"A dense {rows:,} × {columns:,} matrix takes {rows * columns * 8 / 1e9:,.1f} GB, and the "
            f"limit is {MAX_MATRIX_ENTRIES:,} entries. {remedy}"
        )


def require_pair(bounds: Any) -> None:
    if bounds is not None and bounds.shape != (2,):
        raise ValueError(f"`bounds` has shape {bounds.shape}. Give (lower, upper).")


def require_basis_size(size: int, remedy: str) -> None:
    if size > MAX_BASIS_SIZE:
        raise ValueError(f"The basis has {size:,} functions, and the limit is {MAX_BASIS_SIZE:,}. {remedy}")
