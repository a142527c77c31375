"""Loops of short steps, laid out so that the values and curves of nested `vmap`s fill a CPU's vectors."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.lax import stop_gradient

from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.programs import in_haste

_FEW = 32  # XLA runs a loop on single numbers as one kernel, which beats fewer lanes than this


def in_lanes(function: Callable[..., Any], *args: Any, singly: Callable[..., Any] | None = None) -> Any:
    """function(*args), where the longest mapped axis comes last. `vmap` would put nine values there.

    `singly` gives the same result, and serves where there are few lanes.
    """
    if in_haste() or not on_cpu():
        return function(*args)
    return with_derivatives(_mapped(function, singly, ())(*stop_gradient(args)), function, *args)


def _mapped(function: Callable, singly: Callable | None, levels: tuple[tuple[int, Any], ...]) -> Callable:
    """`levels` has each axis's size and which leaves have it, in the order of the axes."""

    @custom_vmap
    def call(*args: Any) -> Any:
        sizes = [size for size, _ in levels]
        order = np.argsort(sizes, kind="stable").tolist()

        def arranged(leaf: Array, *has: bool) -> Array:
            places = np.cumsum(has, dtype=int) - 1
            return jnp.moveaxis(leaf, [places[i] for i in order if has[i]], range(sum(has)))

        run = sequential_vmap(singly) if singly and math.prod(sizes) < _FEW else function
        for i in order[::-1]:
            run = jax.vmap(run, jax.tree.map(lambda has: 0 if has else None, levels[i][1]))
        result = run(*jax.tree.map(arranged, args, *(has for _, has in levels)))
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, range(len(order)), order), result)

    @call.def_vmap
    def rule(size: int, has: list, *args: Any) -> tuple:
        result = _mapped(function, singly, ((size, tuple(has)), *levels))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return call
