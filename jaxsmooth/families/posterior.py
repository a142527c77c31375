"""One curve's penalised likelihood: its mode by Newton's method, and the Laplace approximation about it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from jaxsmooth.engines.systems.system import Factor, System
from jaxsmooth.families.family import Family
from jaxsmooth.families.rows import Rows, Start
from jaxsmooth.support.derivatives import slopes
from jaxsmooth.support.loops import only_if
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import zeros_like

T = TypeVar("T")
_MAX_STEPS = 100
_ROUNDING = 1e-13  # of a sum of log-densities, beside the sum of their sizes


class Mode(NamedTuple):
    unknowns: Array
    step: Array  # Newton's next
    decrement: Array  # what that step would take from −2 × the log posterior
    sums: Any
    force: Array  # the gradient of the log-likelihood
    total: Array  # of the kernel
    slack: Array  # its rounding error


class Posterior:
    def __init__(self, system: System, rows: Rows, start: Start, on_bins: Any = False) -> None:
        """`on_bins` says whether its sums are over the start's `bins`, if it has any."""
        self.system, self.rows, self.start, self.on_bins, design = system, rows, start, on_bins, rows.design
        # Each row pulls faintly toward the flat curve. That moves no mean by 1e-9, but no working weight
        # can underflow, and a predictor that the data would send to infinity stops at about ±25.
        information = start.scale * design.mean_weight
        faint = 1e-11 * jnp.minimum(information, 1) + 1e-14 * information
        self.tether = jax.lax.stop_gradient(faint / design.mean_weight * design.weights)

    def summed(self, function: Callable[["Posterior"], T]) -> T:
        """function(self), which gives sums over the rows."""
        if not self.system.is_light:
            return function(self)

        def of_rows(rows: Rows) -> T:
            return function(Posterior(self.system.part(rows.design.x), rows, self.start))

        whole = partial(self.rows.summed, of_rows)
        if self.start.bins is None:
            return whole()
        binned = partial(of_rows, self.rows.others(*self.start.bins))
        return only_if(~self.on_bins, whole, only_if(self.on_bins, binned, zeros_like(binned)))

    def eta(self, unknowns: Array) -> Array:
        return self.system.evaluate(unknowns) + self.rows.offset

    def terms(self, method: Callable[..., Array], eta: Array) -> Array:
        """Each row's part of the log-likelihood, by the family's `kernel` or its `log_density`."""
        distance = jnp.where(self.rows.live, eta - self.rows.offset - self.start.level, 0)
        return self.rows.each(method, eta) - self.tether / 2 * distance**2

    def derivatives(self, family: Family, eta: Array, order: int) -> list[Array]:
        return slopes(lambda eta: self.terms(family.kernel, eta), eta, order)

    def working(self, family: Family, unknowns: Array) -> tuple[Array, Array]:
        """The weights and residuals of a Gaussian problem with the same mode, by the expected information."""
        rows, eta = self.rows, self.eta(unknowns)
        _, score, bend = self.derivatives(family, eta, 2)
        expected = family.information(jnp.where(rows.live, eta, 0), rows.weights)
        if expected is None:  # a weight must be positive, and the observed information need not be
            weights = jnp.where(bend < 0, -bend, -1e-3 * bend.mean(where=rows.live))
        else:
            weights = expected + self.tether
        weights = jnp.where(rows.live, weights, 0)
        return weights, ratio(score, weights)

    def near_data(self, family: Family) -> Array:
        """A predictor from which the first step cannot overshoot: y, moved up to half a count inward."""
        rows, level = self.rows, self.start.level
        spacing, inward = family.spacing(rows.weights), family.mean(level + rows.offset) - rows.y
        shift = 0 if spacing is None else jnp.clip(inward, -spacing, spacing) / 2
        found = family.predictor(rows.y + shift) - rows.offset
        return jnp.where(jnp.isfinite(found) & rows.live, found, level)

    def newton_step(self, family: Family, value: Array, unknowns: Array) -> Array:
        _, score, bend = self.derivatives(family, self.eta(unknowns), 2)
        return self.system.factor(value, self.system.sums(-bend)).step(unknowns, self.system.project(score))

    def score(self, family: Family, value: Array, unknowns: Array) -> tuple[Array, Array]:
        """At the mode: −2 × the penalised log-likelihood, and the log-determinant."""
        system, eta = self.system, self.eta(unknowns)
        log_det = system.factor(value, system.sums(-self.derivatives(family, eta, 2)[2])).log_det()
        return system.penalty(value, unknowns) - 2 * jnp.sum(self.terms(family.log_density, eta)), log_det

    def _newton_sums(self, family: Family, unknowns: Array, is_cold: Array, guarded: Array) -> tuple:
        eta = self.eta(unknowns)
        lift = only_if(is_cold, lambda: self.near_data(family), jnp.zeros_like(eta))
        terms, score, bend = self.derivatives(family, eta + lift, 2)
        weights = jnp.where(guarded, jnp.abs(bend), -bend)
        sums, force = self.system.sums(weights), self.system.project(score + weights * lift)
        return sums, force, jnp.sum(terms), jnp.sum(jnp.abs(terms))

    def mode(
        self, family: Family, value: Array, guess: Array, safe: Array, is_cold: Array, enough: Array
    ) -> Mode:
        """Newton's method from a guess, until the decrement is small enough. It has no derivative.

        A step that loses is halved, at first toward the `safe` unknowns. A cold guess is 0, and its step is
        taken from near the data instead.
        """
        system = self.system

        def iterate(state: _Iterate) -> _Iterate:
            trial, lifted = state.trial, (state.steps == 0) & is_cold
            sums, force, total, size = self.summed(
                lambda part: part._newton_sums(family, trial, lifted, state.guarded)
            )
            step, pull = system.factor(value, sums).step(trial, force), system.pull(value, trial)
            loss, decrement = system.dot(pull, trial) - 2 * total, system.dot(force - pull, step)

            slack = 1e-9 + _ROUNDING * size
            # Where the density is not log-concave, the step is tried again with positive weights.
            indefinite = ~(decrement >= -slack) | ~jnp.isfinite(decrement)
            lost = ~(loss <= state.least + slack) | ~jnp.isfinite(loss) | (indefinite & state.guarded)
            taken = ~lost & ~indefinite
            # Slow progress is that of a predictor on its way to infinity, whose weights have not settled.
            settled = (decrement < state.mode.decrement / 5) | (decrement < 1e-12 + 1e-6 * slack**2)
            return _Iterate(
                steps=state.steps + 1,
                done=taken & ~lifted & (decrement < enough + 1e-3 * slack) & (settled | state.guarded),
                guarded=~lost & indefinite,
                trial=jnp.where(lost, (trial + state.safe) / 2, jnp.where(taken, trial + step, trial)),
                safe=jnp.where(taken, trial, state.safe),
                least=jnp.where(taken & ~lifted, loss, state.least),
                mode=Mode(
                    trial, step, jnp.where(taken, jnp.abs(decrement), jnp.inf), sums, force, total, slack
                ),
            )

        no, infinite = jnp.array(False), jnp.array(jnp.inf)
        zeros = zeros_like(lambda: (system.sums(self.tether), system.project(self.tether)))
        blank = Mode(guess, guess, infinite, *zeros, infinite, infinite)
        state = _Iterate(jnp.array(0), ~(enough > 0), no, guess, safe, infinite, blank)
        state = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), iterate, state)
        return state.mode._replace(decrement=jnp.where(state.done, state.mode.decrement, jnp.nan))

    def _expansion_sums(self, family: Family, logs: Array, unknowns: Array, factor: Factor) -> "_Sums":
        eta, variances, own = self.eta(unknowns), factor.variances(self.system), range(len(logs))

        def in_eta(logs: Array) -> list[Array]:
            return self.derivatives(family._with_logs(logs), eta, 3)[1:]

        def density(logs: Array) -> Array:
            return self.rows.each(family._with_logs(logs)._varying, eta)

        def along(function: Callable[[Array], Any], j: int) -> Callable[[Array], Any]:
            return lambda logs: jax.jvp(function, (logs,), (jnp.eye(len(logs))[j],))[1]

        (_, bend, third), crossed = in_eta(logs), [along(in_eta, j)(logs) for j in own]
        second = [[jnp.sum(along(along(density, i), j)(logs)) for j in own] for i in own]
        columns = [*(changes[0] for changes in crossed), -third * variances]
        return _Sums(
            forces=jnp.stack([self.system.project(column) for column in columns]),
            total=jnp.sum(self.terms(family._with_logs(logs)._varying, eta)) if own else None,
            first=jnp.array([jnp.sum(along(density, j)(logs)) for j in own]),
            second=jnp.array(second).reshape(len(logs), len(logs)),
            growth=jnp.array([-variances @ changes[1] for changes in crossed]),
            df=-variances @ bend,
            information=jnp.sum(jnp.abs(bend)),
            tethered=variances @ self.tether,
            faint=jnp.sum(1.0 * (jnp.abs(bend) < 2 * self.tether)),
        )

    def expand(self, family: Family, logs: Array, value: Array, mode: Mode) -> "Expansion":
        """The Laplace score near a mode, in the logs of the tuned λ and of the family's open parameters.

        The gradient is exact at the mode. The Hessian takes the weights to change only in scale.
        """
        system, factor = self.system, self.system.factor(value, mode.sums)
        log_det, log_det_slope, log_det_bend = factor.log_det_series()
        sums = self.summed(lambda part: part._expansion_sums(family, logs, mode.unknowns, factor))
        count, unknowns = len(log_det_slope), mode.unknowns + mode.step

        pulls, tilt = system.pulls(value, unknowns), sums.forces[-1]
        forces = jnp.vstack([-pulls, sums.forces[:-1]])
        solved = factor.divide(jnp.vstack([forces, tilt]))
        moves, tilted = solved[:-1], system.dot(forces, solved[-1])
        penalties = system.dot(pulls, unknowns)
        direct = sums.growth - 2 * sums.first - 2 * system.dot(forces[count:], mode.step)

        turned = jnp.pad(system.dot(system.pulls(value, solved[-1]), moves), ((0, len(logs)), (0, 0)))
        chain = jnp.hstack([jnp.eye(count), -jnp.tile(ratio(sums.growth, sums.df), (count, 1))])
        hessian = block_diag(jnp.diag(penalties + tilted[:count]), -2 * sums.second)
        hessian += chain.T @ log_det_bend @ chain - 2 * system.dot(forces, moves) - turned - turned.T
        drift = system.dot(tilt, mode.step)
        total = self.start.constant + (mode.total if sums.total is None else sums.total)
        return Expansion(
            score=system.penalty(value, mode.unknowns) - 2 * total - mode.decrement + log_det + drift,
            slope=jnp.concatenate([penalties + log_det_slope, direct]) + tilted,
            hessian=hessian,
            error=mode.decrement + jnp.abs(drift) / 4 + mode.slack,
            moves=moves,
            tilt=tilt,
            scale=sums.information / (self.rows.design.mean_weight * self.rows.design.n),
            tethered=sums.tethered,
            faint=sums.faint,
        )


class _Iterate(NamedTuple):
    steps: Array
    done: Array
    guarded: Array
    trial: Array
    safe: Array
    least: Array  # the loss at the safe unknowns, once it is known
    mode: Mode


class _Sums(NamedTuple):
    forces: Array  # the change in the likelihood's gradient with each log parameter, and then the tilt
    total: Array | None  # the log-likelihood, if the kernel's will not do
    first: Array  # its derivatives in those logs
    second: Array
    growth: Array  # that of the log-determinant, at a fixed η
    df: Array
    information: Array
    tethered: Array
    faint: Array


class Expansion(NamedTuple):
    score: Array
    slope: Array
    hessian: Array
    error: Array  # about the most by which the score can be off
    moves: Array  # of the mode with each log
    tilt: Array  # the gradient of the log-determinant in the unknowns
    scale: Array  # the information at weight 1
    tethered: Array  # the df that the tether takes, which is next to none unless the data are separated
    faint: Array  # the number of rows that weigh less than their tether
