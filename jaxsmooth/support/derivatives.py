"""A value from one algorithm, with the derivatives of another."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

from jaxsmooth.support.hardware import on_cpu

T = TypeVar("T")
OfScalar = Callable[[Array, Any], T]  # a function of a scalar and some data


def with_derivatives(value: T, definition: Callable[..., T], *args: Any) -> T:
    """Return `value`, which differentiates as `definition(*args)` does, to every order.

    Derivatives through `eigh` and `svd` are wrong at a repeated eigenvalue, and a `while_loop` has
    no reverse mode. This lets them supply values alone. `definition` runs only under
    differentiation, and must take every traced array as an argument. Under `vmap`, each leaf of the
    value must be mapped if the definition's is: a constant fails when the map is differentiated.
    """
    return _borrow(definition, stop_gradient(value), args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _borrow(definition: Callable[..., Any], value: Any, args: tuple) -> Any:
    return value


@partial(_borrow.defjvp, symbolic_zeros=True)
def _borrow_jvp(definition: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    value, args = primals
    defined, tangent = jvp_of_moving(definition, args, tangents[1])
    return jax.tree.map(lambda v, d: v + (d - stop_gradient(d)), value, defined), tangent


def jvp_of_moving(function: Callable[..., T], primals: tuple, tangents: tuple) -> tuple[T, T]:
    """`jax.jvp` in only the leaves whose tangent is not a `SymbolicZero`.

    XLA keeps products with arrays of zeros, so a gradient in y would pay for those in x and the weights.
    """
    leaves, structure = jax.tree.flatten(primals)
    moving = _moving(tangents)

    def of_moved(moved: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moved, ({i: leaves[i] for i in moving},), (moving,))


def _moving(tangents: Any) -> dict[int, Array]:
    return {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not isinstance(leaf, SymbolicZero)}


def with_fast_value(fast: OfScalar[T], definition: OfScalar[T]) -> OfScalar[T]:
    """One function of a scalar and some data, from an algorithm with data-dependent loops and its definition.

    Derivatives in the scalar alone, of any order and in either mode, run `fast` in forward mode. Those
    in the data take the definition. On a CPU, `vmap` runs `fast` on one item at a time: side by side,
    every loop would last as long as the longest, and every `cond` would run both branches.
    """

    def with_slope(function: OfScalar[T]) -> OfScalar[tuple[T, T]]:
        return lambda scalar, data: jax.jvp(lambda s: function(s, data), (scalar,), (jnp.ones_like(scalar),))

    @jax.custom_jvp
    def call(scalar: Array, data: Any) -> T:
        return (sequential_vmap(fast) if on_cpu() else fast)(scalar, data)

    @partial(call.defjvp, symbolic_zeros=True)
    def call_jvp(primals: tuple, tangents: tuple) -> tuple:
        if list(_moving(tangents)) != [0]:
            return jvp_of_moving(definition, primals, tangents)
        value, slope = with_fast_value(with_slope(fast), with_slope(definition))(*primals)
        return value, jax.tree.map(lambda leaf: leaf * tangents[0], slope)

    return call


def slopes(function: Callable[[Array], Any], x: Array, order: int) -> list:
    """A function of each entry on its own, and its derivatives up to that order."""
    if order == 0:
        return [function(x)]
    lower, higher = jax.jvp(lambda x: slopes(function, x, order - 1), (x,), (jnp.ones_like(x),))
    return [*lower, higher[-1]]
