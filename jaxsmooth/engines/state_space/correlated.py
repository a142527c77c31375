"""The smoothing spline under AR(1) errors, in O(n), from the filters in `pairs`. Its x has no ties.

The posterior inside a gap follows from seven equations in four unknowns: the state at its left end, and
the noise over it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.state_space import pairs
from jaxsmooth.engines.state_space.kalman import Message, flip
from jaxsmooth.engines.state_space.pairs import Gaps
from jaxsmooth.engines.state_space.spline import NaturalSpline, StateSpaceProblem
from jaxsmooth.engines.state_space.wiener import POWERS
from jaxsmooth.seam.correlation import Correlation
from jaxsmooth.seam.problem import SamplingError
from jaxsmooth.support.loops import block_length, map_chunks
from jaxsmooth.support.numerics import ratio
from jaxsmooth.trees import pytree, take


class Whitened(NamedTuple):
    line: Array  # as in `Response`
    residuals: Array
    gaps: Gaps  # folded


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
        mean = map_chunks(lambda x: self.posterior(x, deriv)[0], x, block_length(64))
        return (line + mean) / self.frame.width**deriv


@pytree
class CorrelatedProblem(StateSpaceProblem):
    @property
    def _correlation(self) -> Correlation:
        assert self.design.correlation is not None
        return self.design.correlation

    def _q(self, lam: Array) -> Array:
        return super()._q(lam + 1e-6 * jnp.exp(self.span[0]))  # df is then within 1e-9 of its limit

    def respond(self, y: Array) -> Any:
        line, residuals = super().respond(y)
        return Whitened(line, residuals, self._gaps(self._unfold(residuals), mirrored=False))

    def _gaps(self, y: Array, mirrored: bool) -> Gaps:
        """The first row has a term of its own, across no width. In a mirror, that is the last row's."""
        previous, rho, variance, roots = self._correlation
        x = self.frame.inside(self.design.x)
        near, far = (previous, ...) if mirrored else (..., previous)
        rho, widths = rho * ratio(roots[far], roots[near]), (x - x[previous]) / self.frame.width
        weights = self.design.weights[near] / self.frame.weight / variance
        weights = jnp.where(widths > 0, weights, 0) if mirrored else weights
        return Gaps(*map(self._fold, (widths, weights, rho, y[near] - rho * y[far])))

    def _filter(self, q: Array) -> tuple[Array, Array]:
        return pairs.likelihood(self.response.gaps, q)

    def curve(self, value: Array) -> CorrelatedCurve:
        q, previous, (line, y, gaps) = self._q(value), self._correlation.previous, self.response
        y, weights = self._unfold(y), self.design.weights / self.frame.weight
        # One loop serves both directions, so that the filter compiles once.
        both = jax.tree.map(lambda *sides: jnp.stack(sides), gaps, flip(self._gaps(y, mirrored=True)))
        messages = jax.lax.map(lambda gaps: pairs.from_the_right(gaps, q), both)
        gaps, right, earlier = jax.tree.map(self._unfold, (gaps, take(messages, 0), flip(take(messages, 1))))
        left = earlier.observe(weights[previous], y[previous])[0].mirrored()
        # Each row has the x of the last live row up to it.
        x = self.design.x[jax.lax.cummax(jnp.where(weights > 0, jnp.arange(len(y)), jnp.argmax(weights > 0)))]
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

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        def variance(x: Array, deriv: int) -> Array:  # it is the slope in λ of λ × the Bayesian variance
            bayesian, slope = jax.jvp(lambda lam: self.variance(lam, x, deriv), (value,), (value,))
            return jnp.maximum(bayesian + slope, 1e-12 * bayesian)

        return super().sampling_error(value, factors)._replace(variance=variance)
