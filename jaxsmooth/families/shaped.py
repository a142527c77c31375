"""The mode under the constraints of a shape, at the λ and the parameters that were chosen without them."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.systems.shaped import ShapedSystem
from jaxsmooth.engines.systems.system import System
from jaxsmooth.families.implicit import Solved, following
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.status import FIRST_FAILURE, Status, flag
from jaxsmooth.trees import fields_of, pytree


@pytree
class _Confined(LaplaceProblem):
    def _system(self, scale: Array) -> System:
        return ShapedSystem(self.base, scale, self.has_one_design)


def confined(curve: LaplaceProblem, solved: Solved, value: Array) -> tuple[Solved, Array]:
    """In place of the unconstrained mode, with a status."""
    if not curve.is_shaped:
        return solved, flag(False, Status.OK)
    curve = _Confined(**fields_of(curve, LaplaceProblem))
    fixed, (family, lam) = curve.frozen(), stop_gradient((curve.family._with_logs(solved.logs), value))
    flat, enough = fixed.system.zeros(), 1e-12 * (curve.status < FIRST_FAILURE)
    mode = fixed.posterior.mode(family, lam, flat, flat, jnp.array(True), enough)
    failed = flag(~jnp.isfinite(mode.decrement), Status.NO_MODE)
    return following(curve, mode.unknowns + mode.step, value, solved.logs), failed
