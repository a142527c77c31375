"""The smoothing spline under AR(1) errors, in O(n).

A whitened observation involves the heights at both ends of a gap. So each gap is summarised as
`kalman` summarises a chunk, and the summaries are joined in sequence. The posterior inside a gap then
follows from seven equations in four unknowns: the state at its left end, and the noise over it.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.state_space.kalman import Message, Noise, Summary, filled, step_back
from jaxsmooth.engines.state_space.spline import Frame, StateSpaceProblem, spline_to_scipy
from jaxsmooth.engines.state_space.wiener import POWERS
from jaxsmooth.loops import block_length
from jaxsmooth.numerics import ratio
from jaxsmooth.seam import Curve, Problem
from jaxsmooth.trees import pytree


class Gaps(NamedTuple):
    """Each row's gap from the previous one, with the term weight × (f − share × f₀ − target)² across it."""

    width: Array
    weight: Array
    share: Array
    target: Array


def _sweep(gaps: Gaps, q: Array, reverse: bool) -> tuple[tuple[Message, Array, Array], Message]:
    """The message, penalised RSS and log-determinant of all gaps, and the message entering each."""

    def step(state: tuple, gap: Gaps) -> tuple[tuple, Message]:
        ff, fg, gg, det = Noise().after(gap.width, q)
        growth = 1 + gap.weight * ff
        weight, seen = gap.weight / growth, 1 - gap.share
        noise = Noise(ff / growth, fg / growth, gg / growth + weight * det, det / growth)
        empty = Summary((), (), noise, Message(), 0.0)
        summary, du, dm = empty.add(weight, (seen, gap.width, 0.0), gap.target)

        def mean(on_f: Any, on_g: Any, gain: Array) -> tuple:
            on_f, on_g = on_f - gain * seen, on_g - gain * gap.width
            return on_f, on_g - on_f * du, gain * gap.target + on_f * dm

        summary = summary._replace(f=mean(1, gap.width, weight * ff), g=mean(0, 1, weight * fg))
        stepped, entering = step_back(state, (summary, jnp.log(growth)))
        return jax.tree.map(lambda new, old: jnp.where(gap.width > 0, new, old), stepped, state), entering

    return jax.lax.scan(step, filled((Message(), 0.0, 0.0), q), gaps, reverse=reverse)


@pytree
class LinkedCurve(Curve):
    frame: Frame
    line: Array
    q: Array
    x: Array  # of the last live row up to each row
    gaps: Gaps
    left: Message  # about the state at each gap's left end, from the rows up to there
    right: Message  # about the state at its right end, from the later gaps

    def solve(self, index: Array, functionals: list[list]) -> tuple[Array, Array]:
        """The means and covariances of combinations of a gap's unknowns, by modified Gram–Schmidt."""
        (width, weight, share, target), left, right = jax.tree.map(
            lambda part: part[index], (self.gaps, self.left, self.right)
        )
        zero, one = jnp.zeros_like(width), jnp.ones_like(width)
        height, slope = (jnp.stack(self.terms(width, width, deriv)) for deriv in (0, 1))
        start = jnp.stack([one, zero, zero, zero])
        equations = jnp.stack(
            [
                jnp.stack([one, left.u, zero, zero, left.m]),
                jnp.stack([zero, one, zero, zero, left.v]),
                jnp.stack([zero, zero, one, zero, zero]),
                jnp.stack([zero, zero, zero, one, zero]),
                jnp.vstack([height - share[None] * start, target]),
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
        index = jnp.maximum(
            jnp.searchsorted(self.x, inside), jnp.searchsorted(self.x, frame.lower, side="right")
        )
        width, beyond = self.gaps.width[index], (x - inside) / frame.width
        offset = (inside - self.x[index - 1]) / frame.width
        terms = self.terms(width, offset, deriv)
        if deriv == 0:
            terms = [
                term + beyond * slope for term, slope in zip(terms, self.terms(width, offset, 1), strict=True)
            ]
        mean, covariance = self.solve(index, [terms])
        # What the ends of the gap leave open.
        both = offset * (width - offset) / width
        bridge = self.q * (both**3 / 3 if deriv == 0 else both * (1 - 3 * both / width))
        return jnp.where((deriv < 2) | (x == inside), mean[0], 0), covariance[0, 0] + bridge

    def __call__(self, x: Array, deriv: int) -> Array:
        line: Any = [self.line[0] + self.line[1] * self.frame.centred(x), self.line[1], 0.0][deriv]
        return (line + self.posterior(x, deriv)[0]) / self.frame.width**deriv

    def to_scipy(self) -> Any:
        return spline_to_scipy(self, self.x)


@pytree
class LinkedSplineProblem(StateSpaceProblem):
    @classmethod
    def like(cls, problem: Problem, **changes: Any) -> Self:
        return cls(
            **{field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)} | changes
        )

    def _q(self, lam: Array) -> Array:
        return super()._q(lam + 1e-6 * jnp.exp(self.span[0]))  # df is then within 1e-9 of its limit

    def _parts(self, mirrored: bool = False) -> tuple[Gaps, Array, Array]:
        """The gaps, each row's weight and its residual."""
        previous, share, fresh, roots = self.design.links
        x, y = self.frame.inside(self.design.x), self._unfold(self.response.residuals)
        near, far = (previous, ...) if mirrored else (..., previous)
        share = share * ratio(roots[far], roots[near])
        weights = self.design.weights / self.frame.weight
        gaps = Gaps(
            (x - x[previous]) / self.frame.width, weights[near] / fresh, share, y[near] - share * y[far]
        )
        return gaps, weights, y

    def _likelihood(self, q: Array) -> tuple[Array, Array]:
        gaps, weights, y = self._parts()
        (message, squares, log_det), _ = _sweep(gaps, q, reverse=True)
        first = jnp.argmax(weights > 0)
        message, rest = message.observe(weights[first], y[first])
        log_det += jnp.log(message.a * message.c) - jnp.log(jnp.sum(weights) * self.spread)
        return (squares + rest) * self.frame.weight, log_det

    def curve(self, value: Array) -> LinkedCurve:  # type: ignore[override]
        q, previous = self._q(value), self.design.links.previous
        gaps, weights, y = self._parts()
        left = _sweep(self._parts(mirrored=True)[0], q, reverse=False)[1].observe(
            weights[previous], y[previous]
        )[0]
        x = self.design.x[jax.lax.cummax(jnp.where(weights > 0, jnp.arange(len(y)), jnp.argmax(weights > 0)))]
        right = _sweep(gaps, q, reverse=True)[1]
        return LinkedCurve(
            frame=self.frame, line=self.response.line, q=q, x=x, gaps=gaps, left=left.mirrored(), right=right
        )

    def fitted(self, value: Array) -> Array:
        return self.curve(value)(self.design.x, 0)

    def leverage(self, value: Array) -> Array:
        curve = self.curve(value)
        linked = curve.gaps.width > 0
        index = jnp.where(linked, jnp.arange(len(linked)), jnp.argmax(linked))
        width = curve.gaps.width[index]
        _, covariance = curve.solve(index, [curve.terms(width, offset, 0) for offset in (0 * width, width)])
        own = jnp.where(linked, covariance[1, 1], covariance[0, 0])
        return self.design.links.leverage(own, covariance[0, 1]) / self.frame.weight

    def _variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self.curve(value).posterior(x, deriv)[1]

    def _draw_noise(self, key: Array) -> Array:
        links = self.design.links
        live = links.roots > 0
        steps = (
            jnp.where(live, links.share, 1),
            live * jnp.sqrt(links.fresh) * jax.random.normal(key, live.shape),
        )
        _, errors = jax.lax.scan(lambda last, step: (step[0] * last + step[1],) * 2, 0.0, steps)
        return ratio(errors, links.roots)

    def for_scan(self) -> Self:
        return self

    @property
    def totals_block_size(self) -> int:
        return block_length(self.design.weights.shape[-1] // 4 + 1)
