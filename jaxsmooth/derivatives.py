"""A value from one algorithm, with the derivatives of another."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def with_derivatives(value: T, definition: Callable[..., T], *args: Any) -> T:
    """Return `value`, which differentiates as `definition(*args)` does, to every order.

    Derivatives through `eigh` and `svd` are wrong at a repeated eigenvalue, and a `while_loop` has
    no reverse mode. This lets them supply values alone. `definition` runs only under
    differentiation, and must take every traced array as an argument.
    """
    return _borrow(definition, jax.lax.stop_gradient(value), args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _borrow(definition: Callable[..., Any], value: Any, args: tuple) -> Any:
    return value


@_borrow.defjvp
def _borrow_jvp(definition: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    value, args = primals
    defined, tangent = jax.jvp(definition, args, tangents[1])
    return jax.tree.map(lambda v, d: v + (d - jax.lax.stop_gradient(d)), value, defined), tangent
