"""The smoothed pinball loss of Fasiolo and others (JASA 116, 2021), and its penalised minimum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.engines.penalized.shaped import Shaped
from jaxsmooth.engines.systems.basis import BasisSystem
from jaxsmooth.engines.systems.shaped import ShapedSystem
from jaxsmooth.engines.systems.spline import SplineSystem
from jaxsmooth.engines.systems.system import System
from jaxsmooth.seam import Problem
from jaxsmooth.support.derivatives import with_derivatives

_MAX_STEPS, _LEAST_DAMPING = 300, 1e-7


class Pinball(NamedTuple):
    """Σ rates × (log(1 + exp(−u)) + level × u), where u is a row's residual over its width."""

    level: Array
    rates: Array  # 0 for a row that is left out
    widths: Array
    bend: Array  # the mean curvature in u

    def pulls(self, residuals: Array) -> Array:
        """Minus its slope in each fitted value."""
        return self.rates / self.widths * (self.level - jax.nn.sigmoid(-residuals / self.widths))

    def curvatures(self, residuals: Array, damping: Any) -> Array:
        """They vanish far from the curve. Damping adds a share of those of a parabola above the loss."""
        u = jnp.abs(residuals / self.widths)
        beyond = jax.nn.sigmoid(-u)
        return self.rates / self.widths**2 * (beyond * (1 - beyond) + damping / jnp.minimum(4 + 2 * u, 1e5))

    @property
    def information(self) -> Array:
        return self.rates * self.bend / self.widths**2


def _system(problem: Any) -> System:
    if not isinstance(problem, BasisProblem):
        return SplineSystem(problem, jnp.ones(()))
    return (ShapedSystem if isinstance(problem, Shaped) else BasisSystem)(problem, jnp.ones(()), False)


def minimize(problem: Problem, value: Array, loss: Pinball, y: Array, guess: Array) -> tuple[Array, Array]:
    """The curve at the rows, and whether it settled. The problem's weights are the loss's information."""

    def stepped(problem: Problem, value: Array, loss: Pinball, y: Array, unknowns: Array) -> Array:
        """At the minimum, where Newton's step ends does not depend on where it starts."""
        system = _system(problem)
        return unknowns + _step(system, value, loss, y - system.evaluate(unknowns), unknowns, _LEAST_DAMPING)

    unknowns, settled = _descend(_system(problem.frozen()), *stop_gradient((value, loss, y, guess)))
    unknowns = with_derivatives(unknowns, stepped, problem, value, loss, y, unknowns)
    return _system(problem).evaluate(unknowns), settled


def _step(
    system: System, value: Array, loss: Pinball, residuals: Array, unknowns: Array, damping: Any
) -> Array:
    factor = system.factor(value, system.sums(loss.curvatures(residuals, damping)))
    return factor.step(unknowns, system.project(loss.pulls(residuals)))


def _descend(system: System, value: Array, loss: Pinball, y: Array, guess: Array) -> tuple[Array, Array]:
    """Damped Newton's steps, each cut back to where the loss stops falling. The first is from the guess."""

    def iterate(state: tuple) -> tuple:
        count, unknowns, damping, _ = state
        is_first, fitted = count == 0, system.evaluate(unknowns)
        residuals = y - jnp.where(is_first, guess, fitted)
        weights = jnp.where(is_first, loss.information, loss.curvatures(residuals, damping))
        force = system.project(loss.pulls(residuals) + is_first * weights * guess)
        step = system.factor(value, system.sums(weights)).step(unknowns, force)
        move, pull = system.evaluate(step), system.dot(system.pull(value, unknowns), step)
        bend = system.penalty(value, step)

        def slope(length: Array) -> Array:
            return pull + length * bend - loss.pulls(residuals - length * move) @ move

        def halve(state: tuple) -> tuple:
            power, change = state
            return power + jnp.where(slope(jnp.exp(power)) > 0, -change, change), change / 2

        # The loss is convex, so these two slopes bound its change over the whole step.
        is_whole = is_first | (jnp.sum(jax.vmap(slope)(jnp.array([0.5, 1]))) <= 0)
        power = jax.lax.while_loop(lambda s: ~is_whole & (s[1] > 0.03), halve, (-8.0, 4.0))[0]
        decrement = jnp.where(is_first | (damping > 1e-3), jnp.inf, weights @ move**2 + bend)
        damping = jnp.clip(damping * jnp.where(is_whole, 0.1, 4), _LEAST_DAMPING, 1)
        damping = jnp.where(decrement < 1e-4, _LEAST_DAMPING, damping)
        return count + 1, unknowns + jnp.where(is_whole, 1, jnp.exp(power - 0.06)) * step, damping, decrement

    # Rounding in the curve, beside a narrow width, sets a floor.
    enough = 1e-11 + 1e-24 * (loss.information @ guess**2)
    state = 0, system.zeros(), jnp.array(0.1), jnp.array(jnp.inf)
    _, unknowns, _, decrement = jax.lax.while_loop(
        lambda s: (s[0] < _MAX_STEPS) & (s[3] > enough), iterate, state
    )
    return unknowns, decrement < 1e-2 + enough
