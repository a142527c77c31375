"""The nearest point at which Cθ ≥ 0, in the metric of a positive definite A: an exact quadratic programme."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.support.numerics import ratio

_ROUNDING = 1e-12  # a constraint that fails by less than this share of its terms is met


class Projection(NamedTuple):
    """Its derivatives are those with the active constraints held as equalities."""

    shift: Array  # of θ
    distance: Array  # shiftᵀ A shift
    active: Array
    lost: Array  # E, where those equalities turn A⁻¹ into A⁻¹ − EEᵀ. Its other columns are 0


@jax.jit
def project(theta: Array, constraints: Array, root: Array) -> Projection:
    """For a root S with SSᵀ = A⁻¹. It is NaN if the active set is not found."""
    normals = constraints @ root
    scale = ratio(1.0, jnp.linalg.norm(stop_gradient(normals), axis=1))
    normals, heights = scale[:, None] * normals, scale * (constraints @ theta)
    active, found = _active_set(*stop_gradient((normals, heights)))
    # Nearly parallel constraints are the rule at a large λ, and a QR does not square their condition number.
    axes, upper = linalg.qr(jnp.vstack([normals.T * active[None], jnp.diag(1.0 - active)]))
    lost = root @ axes[: root.shape[1]] * active[None]
    steps = linalg.solve(upper.T, -heights * active) * jnp.where(found, 1, jnp.nan)
    return Projection(lost @ steps, steps @ steps, active, lost)


class _State(NamedTuple):
    steps: Array
    point: Array
    active: Array
    multipliers: Array
    duals: Array  # the pseudo-inverse of the active normals, with a row for each constraint
    entering: Array  # the constraint that is being met, or −1 once all are


def _active_set(normals: Array, heights: Array) -> tuple[Array, Array]:
    """That of the shortest z with heights + normals @ z ≥ 0, by Goldfarb and Idnani's dual method.

    Each step adds or drops one constraint, and updates the pseudo-inverse with no factorisation.
    """
    index = jnp.arange(len(heights))

    def most_violated(point: Array, active: Array) -> Array:
        slack = heights + normals @ point
        fails = ~active & (slack < -_ROUNDING * (jnp.abs(heights) + jnp.linalg.norm(point)))
        return jnp.where(jnp.any(fails), jnp.argmin(jnp.where(fails, slack, 0)), -1)

    def step(state: _State) -> _State:
        steps, point, active, multipliers, duals, entering = state
        direction, shares = normals[entering], jnp.zeros_like(heights)
        for _ in range(2):  # the second sweep removes what rounding left of the first
            more = duals @ direction
            direction, shares = direction - more @ normals, shares + more
        size = jnp.maximum(direction @ direction, 1e-28)
        full = -(heights[entering] + normals[entering] @ point) / size
        room = jnp.where(active & (shares > 0), ratio(multipliers, shares), jnp.inf)
        leaving = jnp.argmin(room)
        enters, length = full <= room[leaving], jnp.minimum(full, room[leaving])

        moves, old = (index == entering) - shares, duals[leaving]
        added = duals + jnp.outer(moves, direction / size)
        dropped = duals - jnp.outer(ratio(duals @ old, old @ old), old)
        point += length * direction
        active = jnp.where(enters, active | (index == entering), active & (index != leaving))
        duals = jnp.where(active[:, None], jnp.where(enters, added, dropped), 0)
        entering = jnp.where(enters, most_violated(point, active), entering)
        return _State(steps + 1, point, active, jnp.maximum(multipliers + length * moves, 0), duals, entering)

    point, none = jnp.zeros(normals.shape[1]), jnp.zeros(len(heights), bool)
    state = _State(jnp.array(0), point, none, 0.0 * none, jnp.zeros_like(normals), most_violated(point, none))
    state = jax.lax.while_loop(lambda s: (s.entering >= 0) & (s.steps < 20 * len(heights)), step, state)
    return state.active, state.entering < 0
