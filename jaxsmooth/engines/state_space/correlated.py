"""The smoothing spline under AR(1) errors, in O(n).

A whitened observation involves the heights at both ends of a gap. So each gap is summarised as
`kalman` summarises a chunk, and the summaries are joined in sequence. The posterior inside a gap then
follows from seven equations in four unknowns: the state at its left end, and the noise over it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.state_space.kalman import Covariance, Message, Summary, filled, step_back
from jaxsmooth.engines.state_space.spline import NaturalSpline, StateSpaceProblem
from jaxsmooth.engines.state_space.wiener import POWERS
from jaxsmooth.seam import ScanPlan
from jaxsmooth.seam.correlation import Correlation
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, select, take


class Gaps(NamedTuple):
    """Each row's gap from the previous one, with the term weight × (f − rho × f₀ − target)² across it."""

    width: Array
    weight: Array
    rho: Array
    target: Array


def _sweep(gaps: Gaps, q: Array, reverse: bool) -> tuple[tuple[Message, Array, Array], Message]:
    """The message, penalised RSS and log-determinant of all gaps, and the message entering each."""

    def step(state: tuple, gap: Gaps) -> tuple[tuple, Message]:
        ff, fg, gg, det = Covariance().after(gap.width, q)
        growth = 1 + gap.weight * ff
        weight, seen = gap.weight / growth, 1 - gap.rho
        noise = Covariance(ff / growth, fg / growth, gg / growth + weight * det, det / growth)
        empty = Summary((), (), noise, Message(), 0.0)
        summary, du, dm = empty.add(weight, (seen, gap.width, 0.0), gap.target)

        def mean(on_f: Any, on_g: Any, gain: Array) -> tuple:
            on_f, on_g = on_f - gain * seen, on_g - gain * gap.width
            return on_f, on_g - on_f * du, gain * gap.target + on_f * dm

        summary = summary._replace(f=mean(1, gap.width, weight * ff), g=mean(0, 1, weight * fg))
        stepped, entering = step_back(state, (summary, jnp.log(growth)))
        return select(gap.width > 0, stepped, state), entering

    return jax.lax.scan(step, filled((Message(), 0.0, 0.0), q), gaps, reverse=reverse)


@pytree
class CorrelatedCurve(NaturalSpline):
    gaps: Gaps
    left: Message  # about the state at each gap's left end, from the rows up to there
    right: Message  # about the state at its right end, from the later gaps

    def solve(self, index: Array, functionals: list[list]) -> tuple[Array, Array]:
        """The means and covariances of combinations of a gap's unknowns, by modified Gram–Schmidt."""
        (width, weight, rho, target), left, right = take((self.gaps, self.left, self.right), index)
        zero, one = jnp.zeros_like(width), jnp.ones_like(width)
        height, slope = (jnp.stack(self.terms(width, width, deriv)) for deriv in (0, 1))
        start = jnp.stack([one, zero, zero, zero])
        equations = jnp.stack(
            [
                jnp.stack([one, left.u, zero, zero, left.m]),
                jnp.stack([zero, one, zero, zero, left.v]),
                jnp.stack([zero, zero, one, zero, zero]),
                jnp.stack([zero, zero, zero, one, zero]),
                jnp.vstack([height - rho[None] * start, target]),
                jnp.vstack([height + right.u[None] * slope, right.m]),
                jnp.vstack([slope, right.v]),
            ]
        )
        weights = jnp.stack([left.a, left.c, one, one, weight, right.a, right.c])
        rest = jnp.stack([jnp.stack([*terms, zero]) for terms in functionals])
        covariance: Any = 0
        for _ in range(4):
            products = jnp.sum((weights * equations[:, 0])[:, None] * equations, axis=0)
            shares = (products[1:] / products[:1])[None]
            covariance += rest[:, None, 0] * rest[None, :, 0] / products[None, :1]
            equations, rest = (part[:, 1:] - part[:, :1] * shares for part in (equations, rest))
        return -rest[:, 0], covariance

    def terms(self, width: Array, offset: Array, deriv: int) -> list[Array]:
        """A derivative inside a gap, as a combination of its unknowns."""
        start: Any = [[1, offset], [0, 1], [0, 0]][deriv]
        size = jnp.sqrt(self.q) * width ** (1.5 - deriv)
        noise = [size * jnp.polyval(powers[3::-1], offset / width) for powers in POWERS[2 - deriv, :2]]
        return [term + jnp.zeros_like(width) for term in (*start, *noise)]

    def posterior(self, x: Array, deriv: int) -> tuple[Array, Array]:
        """The mean and variance of a derivative of the residual curve, in the engine's units."""
        frame, inside = self.frame, self.frame.inside(x)
        first = jnp.searchsorted(self.x, frame.lower, side="right")
        index = jnp.maximum(jnp.searchsorted(self.x, inside), first)
        width, beyond = self.gaps.width[index], (x - inside) / frame.width
        offset = (inside - self.x[index - 1]) / frame.width
        terms = self.terms(width, offset, deriv)
        if deriv == 0:
            terms = [a + beyond * b for a, b in zip(terms, self.terms(width, offset, 1), strict=True)]
        mean, covariance = self.solve(index, [terms])
        # The variance of the bridge: what the states at the two ends of the gap leave open.
        both = offset * (width - offset) / width
        bridge = self.q * (both**3 / 3 if deriv == 0 else both * (1 - 3 * both / width))
        return jnp.where((deriv < 2) | (x == inside), mean[0], 0), covariance[0, 0] + bridge

    def __call__(self, x: Array, deriv: int) -> Array:
        line: Any = [self.line[0] + self.line[1] * self.frame.centred(x), self.line[1], 0.0][deriv]
        return (line + self.posterior(x, deriv)[0]) / self.frame.width**deriv


@pytree
class CorrelatedProblem(StateSpaceProblem):
    @property
    def _correlation(self) -> Correlation:
        assert self.design.correlation is not None
        return self.design.correlation

    def _q(self, lam: Array) -> Array:
        return super()._q(lam + 1e-6 * jnp.exp(self.span[0]))  # df is then within 1e-9 of its limit

    def _parts(self, mirrored: bool = False) -> tuple[Gaps, Array, Array]:
        """The gaps, each row's weight and its residual."""
        previous, rho, variance, roots = self._correlation
        x, y = self.frame.inside(self.design.x), self._unfold(self.response.residuals)
        near, far = (previous, ...) if mirrored else (..., previous)
        rho = rho * ratio(roots[far], roots[near])
        weights = self.design.weights / self.frame.weight
        widths = (x - x[previous]) / self.frame.width
        gaps = Gaps(widths, weights[near] / variance, rho, y[near] - rho * y[far])
        return gaps, weights, y

    def _filter(self, q: Array) -> tuple[Array, Array]:
        gaps, weights, y = self._parts()
        (message, squares, log_det), _ = _sweep(gaps, q, reverse=True)
        first = jnp.argmax(weights > 0)
        message, rest = message.observe(weights[first], y[first])
        return squares + rest, log_det + jnp.log(message.a * message.c)

    def curve(self, value: Array) -> CorrelatedCurve:
        q, previous = self._q(value), self._correlation.previous
        gaps, weights, y = self._parts()
        earlier = _sweep(self._parts(mirrored=True)[0], q, reverse=False)[1]
        left = earlier.observe(weights[previous], y[previous])[0].mirrored()
        # Each row has the x of the last live row up to it.
        x = self.design.x[jax.lax.cummax(jnp.where(weights > 0, jnp.arange(len(y)), jnp.argmax(weights > 0)))]
        right = _sweep(gaps, q, reverse=True)[1]
        line = self.response.line
        return CorrelatedCurve(frame=self.frame, line=line, q=q, x=x, gaps=gaps, left=left, right=right)

    def leverage(self, value: Array) -> Array:
        curve = self.curve(value)
        wide = curve.gaps.width > 0
        index = jnp.where(wide, jnp.arange(len(wide)), jnp.argmax(wide))
        width = curve.gaps.width[index]
        _, covariance = curve.solve(index, [curve.terms(width, offset, 0) for offset in (0 * width, width)])
        own = jnp.where(wide, covariance[1, 1], covariance[0, 0])
        return self._correlation.leverage(own, covariance[0, 1]) / self.frame.weight

    def _variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self.curve(value).posterior(x, deriv)[1]

    @property
    def scan_plan(self) -> ScanPlan:
        return super().scan_plan._replace(totals_block=block_length(self.design.weights.shape[-1] // 4 + 1))
