"""The model and the problem of an additive fit."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import BasisCurve
from jaxsmooth.engines.bases.stacks import Sum
from jaxsmooth.engines.penalized.joint import JointProblem, SeveralPenalties
from jaxsmooth.engines.penalized.sums import Gram, Residuals
from jaxsmooth.seam import Design
from jaxsmooth.seam.problem import ROUGHER, rougher
from jaxsmooth.status import FIRST_FAILURE, Status, flag, worst
from jaxsmooth.support.levels import count_levels
from jaxsmooth.trees import pytree, static

# A search goes 10⁵ times lower. Below that, rounding would decide between the intercept and the effects.
_LEAST_RANDOM_LAM = 1e-5  # of a level's mean information


@pytree
class AdditiveModel(SeveralPenalties):
    basis: Sum
    causes: Array  # each term's status
    places: tuple[tuple[int, int], ...] = static()  # each term's stack, and its position there
    unchecked: tuple[int, ...] = static()  # columns whose spline has its own λ, and so is left as it is
    random: tuple[bool, ...] = static()  # whether each penalty is that of random effects
    offset: bool = static()  # whether the last column of x adds to the curve as it is

    def gram(self, design: Design) -> Gram:
        live = 1.0 * (design.weights > 0)
        columns = None if design.storage.complete else self.basis.project(design.x, live)
        return Gram(self.basis.own_gram(design), columns=columns)

    def gram_from(self, design: Design, own: list[Array]) -> Gram:
        """The sums, given each term's own."""
        return Gram(self.basis.gram_from(design, own))

    @property
    def problem_type(self) -> type[JointProblem]:
        return AdditiveProblem

    def columns(self, term: int) -> int | tuple[int, ...]:
        stack, member = self.places[term]
        return self.basis.stacks[stack].columns[member]

    def unknowns(self, term: int) -> slice:
        stack, member = self.places[term]
        size = self.basis.stacks[stack].basis.size - 1
        first = int(self.basis.starts[stack]) + member * size
        return slice(first, first + size)

    @property
    def owners(self) -> np.ndarray:
        """The term of each unknown. The intercept comes after the last."""
        owners = np.full(self.basis.size, len(self.places))
        for term in range(len(self.places)):
            owners[self.unknowns(term)] = term
        return owners

    def culprits(self, problem: JointProblem, status: Status) -> tuple[list[int], np.ndarray]:
        """The terms that caused a status, and any unknowns that are collinear."""
        if status == Status.UNKNOWN_VARIANCE:
            held = problem.unknown_variances() @ problem.penalties.diagonals() > 0  # type: ignore[attr-defined]
            return np.unique(self.owners[held]).tolist(), np.zeros(0, int)
        if status != Status.UNDETERMINED or np.max(self.causes) >= FIRST_FAILURE:
            return np.flatnonzero(np.asarray(self.causes) == status).tolist(), np.zeros(0, int)
        unknowns = 1 + np.flatnonzero(np.linalg.norm(problem.collinearities()[0][1:], axis=1) > 1e-4)
        return np.unique(self.owners[unknowns]).tolist(), unknowns

    def explain(self, problem: JointProblem, status: Status) -> str:
        faulty, collinear = self.culprits(problem, status)
        if not faulty:
            return ""
        columns = np.concatenate([np.ravel(self.columns(j)) for j in faulty])
        cause = f" The cause lies in `terms[{faulty[0]}]`, on column {self.columns(faulty[0])} of `x`."
        together = f" Columns {columns.tolist()} of `x`, in `terms` {faulty}, are collinear."
        return name_constant_columns(problem.design, columns) or (together if len(collinear) else cause)


def name_constant_columns(design: Design, columns: Iterable[int]) -> str:
    constant = [j for j in columns if count_levels(design.levels[j]) == 1]
    return "".join(f" Column {j} of `x` is constant: drop it." for j in constant)


@pytree
class AdditiveProblem(JointProblem):
    model: AdditiveModel

    def means(self) -> Array:
        """Each basis function's mean over the data."""
        if self.sums.columns is not None:
            return self.sums.columns / self.design.n
        return self.basis.project(self.design.x, (self.design.weights > 0) / self.design.n)

    def anchors(self) -> Array:
        """What to take from each function, so that the terms sum to zero or are 0 where they should be."""
        basis = self.model.basis
        means = basis.split(self.means())
        return (
            basis.join([stack.anchor(own) for stack, own in zip(basis.stacks, means, strict=True)])
            .at[0]
            .set(0)
        )

    def offset(self, x: Array) -> Array | float:
        return x[:, -1] if self.model.offset else 0.0

    def curve_of(self, theta: Array) -> BasisCurve:
        return _SumCurve(basis=self.basis, theta=theta, problem=self)

    def _sums(self, y: Array, pilot: Array | None) -> Residuals:
        return super()._sums(y - self.design.x[:, -1] if self.model.offset else y, pilot)

    def estimates(self, value: Array, whitener: Array) -> tuple[Array, Array]:
        """θ and `unknown_dfs`, given the `exact_whitener`."""
        return self._solve(whitener)[0], 1 - self._shrinkage(self.lams(value), whitener)

    def term_dfs(self, value: Array) -> Array:
        return jax.ops.segment_sum(self.unknown_dfs(value), self.model.owners, len(self.model.places))

    def misfits(self) -> Array | None:
        scores = super().misfits()
        return None if scores is None else scores.at[np.array(self.model.unchecked, int)].set(0)

    # Random effects are a part of the noise, where a smooth's penalty is a source of bias.

    def _find_span(self) -> Array:
        span, random = super()._find_span(), np.array(self.model.random)
        if not random.any():
            return span
        weights = self.penalties.diagonals()
        least = jnp.log(_LEAST_RANDOM_LAM * (weights @ self.sums.diagonal) / jnp.sum(weights, axis=1))
        return span.at[0].max(jnp.where(random, least, -jnp.inf))

    @property
    def _estimated(self) -> np.ndarray:
        """Which penalties are those of random effects whose variance is tuned."""
        return np.array(self.model.random, bool) & np.isin(
            np.arange(len(self.model.random)), self.model.tuned
        )

    def unknown_variances(self) -> Array:
        """The penalties in which REML is flat: the free unknowns hold their effects, or those are noise."""
        free = self._free_directions()
        explained = self.sums.product(jnp.pad(free, ((0, self.basis.size - len(free)), (0, 0))))
        weights, sizes = self.penalties.diagonals(), self.sums.diagonal
        is_held = weights @ jnp.sum(explained**2, axis=1) > (1 - 1e-9) * (weights @ sizes)
        count, largest = weights @ (sizes > 0), jnp.max(weights * sizes[None], axis=1)
        is_noise = (count == self.design.n) & (weights @ sizes > (1 - 1e-9) * count * largest)
        return self._estimated & (is_held | (is_noise & (not self.noise.known)))

    def advice(self, value: Array) -> Array:
        if not self._estimated.any():
            return super().advice(value)
        at_limit = self._estimated & (self.lams(value) < 1e-4 * jnp.exp(self.span[0]))
        return worst(
            flag(at_limit.any(), Status.NO_NOISE),
            flag(self.unknown_variances().any(), Status.UNKNOWN_VARIANCE),
        )

    def _idle(self) -> Array:
        """A level with no rows has a column of exact zeros, and keeps its variance."""
        return super()._idle() & (np.array(self.model.random, float) @ self.penalties.diagonals() == 0)

    def _bias_lams(self, value: Array) -> Array:
        """The λ of the penalty that the sampling error lacks, beside the posterior.

        A variance that rests on ν effects calls for Student's t, which widens it by about 1 + 3/ν.
        """
        lam, random = self.lams(value), np.array(self.model.random)
        if not random.any():
            return lam
        freedom = jnp.maximum(self.penalties.diagonals() @ self.unknown_dfs(value), 1)
        return lam * jnp.where(random, -3 * self._estimated / freedom, 1)

    def _bias_times(self, value: Array, thetas: Array) -> Array:
        return self.penalties.times(self._bias_lams(value), thetas)

    def roughened(self, value: Array, share: float) -> tuple[Self, Array]:
        """`debiased`, with that share for `rougher`."""
        random = np.array(self.model.random, bool)
        model = replace(self.model, given=self.model.given * np.where(random, 1, ROUGHER))
        stays = random[np.array(self.model.tuned, int)]
        lams = value if stays.all() else jnp.where(stays, value, rougher(self, value, share))
        return replace(self, model=model), lams

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        return self.roughened(value, 0.35)


@pytree
class _SumCurve(BasisCurve):
    problem: AdditiveProblem

    def __call__(self, x: Array, deriv: int) -> Array:
        return super().__call__(x, deriv) + self.problem.offset(x)

    @property
    def coef(self) -> Array:
        model, anchors = self.problem.model, self.problem.anchors()
        basis, stacks = model.basis, []
        for stack, thetas, own in zip(
            basis.stacks, basis.split(self.theta), basis.split(anchors), strict=True
        ):
            thetas = thetas.at[:, 0].set(-jnp.sum(own * thetas, axis=1))
            stacks.append(jax.vmap(type(stack.basis).coefficients)(stack.basis, thetas))
        intercept = self.theta[0] + anchors @ self.theta
        return jnp.concatenate([intercept[None], *(stacks[stack][member] for stack, member in model.places)])
