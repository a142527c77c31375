"""The shapes that a spline can be held to, as signs of the B-spline coefficients of its derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.bases.pieces import Pieces
from jaxsmooth.support.checks import require_name

_SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}


def names_of(shape: Any) -> tuple:
    return () if shape is None else tuple(shape) if isinstance(shape, list | tuple) else (shape,)


def signs_of(shape: Any) -> dict[int, int]:
    """The sign that each derivative must keep, by its order."""
    return dict(_SHAPES[name] for name in names_of(shape))


def check(shape: Any, degree: int, is_periodic: bool) -> None:
    names = names_of(shape)
    for name in names:
        require_name(name, "shape", _SHAPES)
    if len(signs_of(shape)) < len(set(names)):
        raise ValueError(
            f"`shape` {shape!r} contradicts itself. "
            'Keep one of "increasing" and "decreasing", and one of "convex" and "concave".'
        )
    if names and is_periodic:
        raise ValueError(f"A periodic curve that is {names[0]} is a constant. Leave out `period` or `shape`.")
    if 2 in signs_of(shape) and degree == 0:
        raise ValueError("A step function cannot have the `shape` convex or concave. Raise `degree`.")


def constraints(shape: Any, pieces: Pieces) -> Array:
    """Independent rows C, so that the spline has the shape where Cθ ≥ 0."""
    signs = signs_of(shape)
    rows = {order: sign * pieces.to_bspline(order) for order, sign in signs.items()}
    if len(rows) == 2:  # the slope then moves one way, so only its flattest end can change sign
        rows[1] = rows[1][:1] if signs[1] == signs[2] else rows[1][-1:]
    return jnp.vstack(list(rows.values()))
