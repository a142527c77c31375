"""The covariance that noise in y gives to the means of the filter's messages.

The two sides of a point hold different rows, so the variance of the fit there is a sum over the two. The
derivative of the posterior variance gives the same, but cancels where a gap is wide beside λ.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.state_space.kalman import Message, Rows, filled
from jaxsmooth.support.loops import suffix_scan

Linear = tuple[Any, Any]  # the coefficients of a message's m and v
Covariance = tuple[Any, Any, Any]  # mm, mv and vv
Step = tuple[Linear, Linear, Covariance]  # the maps of m and v, and an independent part that is added


def covariance(left: Linear, of: Covariance, right: Linear) -> Array:
    return left[0] * (of[0] * right[0] + of[1] * right[1]) + left[1] * (of[1] * right[0] + of[2] * right[1])


def _carry(of: Covariance, step: Step) -> Covariance:
    m, v, added = step
    return covariance(m, of, m) + added[0], covariance(m, of, v) + added[1], covariance(v, of, v) + added[2]


def _compose(step: Step, later: Step) -> Step:
    """One step that does the work of both, from right to left."""
    m, v, added = later
    on_m, on_v = ((a * m[0] + b * v[0], a * m[1] + b * v[1]) for a, b in step[:2])
    return on_m, on_v, _carry(added, step)


def from_the_right(rows: Rows, q: Array, after: Message) -> Covariance:
    """For the message of the rows after each row. In place of y, the rows hold its variance."""

    def step_of(row: Rows, message: Message) -> Step:
        def means(m: Any, v: Any, y: Any) -> Message:
            return message._replace(m=m, v=v).observe(row.weights, y)[0].back(row.gaps, q)[0]

        of_m, of_v, of_y = means(1, 0, 0), means(0, 1, 0), means(0, 0, 1)
        added = row.y * of_y.m**2, row.y * of_y.m * of_y.v, row.y * of_y.v**2
        return (of_m.m, of_v.m), (of_m.v, of_v.v), added

    entering = filled((0.0, 0.0, 0.0), rows.y[0])
    if rows.y.shape[1] > 1:  # as in `kalman`, each chunk is summarised, and the summaries are joined
        identity = filled(((1.0, 0.0), (0.0, 1.0), (0.0, 0.0, 0.0)), rows.y[0])
        chunks = jax.lax.scan(
            lambda later, item: (_compose(step_of(*item), later), None), identity, (rows, after), reverse=True
        )[0]
        entering = tuple(jnp.append(part[1:], 0) for part in suffix_scan(_compose, chunks)[2])
    return jax.lax.scan(
        lambda of, item: (_carry(of, step_of(*item)), of), entering, (rows, after), reverse=True
    )[1]
