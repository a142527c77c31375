"""The model and the problem of an additive fit, and a view of each of its terms."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis, BasisCurve
from jaxsmooth.engines.bases.stacks import Sum
from jaxsmooth.engines.penalized.joint import JointProblem, SeveralPenalties
from jaxsmooth.engines.penalized.model import error_along
from jaxsmooth.engines.penalized.sums import Gram
from jaxsmooth.seam import Design, Problem, ScanPlan, Totals
from jaxsmooth.seam.problem import SamplingError, rougher
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.support.levels import count_levels
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import fields_of, pytree, static, take


@pytree
class AdditiveModel(SeveralPenalties):
    basis: Sum
    causes: Array  # each term's status
    places: tuple[tuple[int, int], ...] = static()  # each term's stack, and its position there
    unchecked: tuple[int, ...] = static()  # columns whose spline has its own λ, and so is left as it is

    def gram(self, design: Design) -> Gram:
        live = 1.0 * (design.weights > 0)
        columns = None if design.storage.complete else self.basis.project(design.x, live)
        return Gram(self.basis.own_gram(design), columns=columns)

    @property
    def problem_type(self) -> type[JointProblem]:
        return AdditiveProblem

    def columns(self, term: int) -> int | tuple[int, ...]:
        stack, member = self.places[term]
        return self.basis.stacks[stack].columns[member]

    def explain(self, problem: JointProblem, status: Status) -> str:
        faulty = np.flatnonzero(np.asarray(self.causes) == status).tolist()
        collinear = status == Status.UNDETERMINED and np.max(self.causes) < FIRST_FAILURE
        if collinear:
            parts = self.basis.split(jnp.linalg.norm(problem.collinearities()[0], axis=1) > 1e-4)
            faulty = [j for j, (stack, member) in enumerate(self.places) if parts[stack][member].any()]
        if not faulty:
            return ""
        columns = np.concatenate([np.ravel(self.columns(j)) for j in faulty])
        cause = f" The cause lies in `terms[{faulty[0]}]`, on column {self.columns(faulty[0])} of `x`."
        together = f" Columns {columns.tolist()} of `x`, in `terms` {faulty}, are collinear."
        return name_constant_columns(problem.design, columns) or (together if collinear else cause)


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

    def curve(self, value: Array) -> BasisCurve:
        return _SumCurve(basis=self.basis, theta=self.theta(value), problem=self)

    def term(self, index: int) -> "TermProblem":
        """Unlike the other methods, it also takes a batch."""
        stack, member = self.model.places[index]
        design = _of_columns(self.design, np.array(self.model.columns(index)))
        fields = fields_of(self, Problem, design=design, response=None)
        return TermProblem(**fields, whole=self, stack=stack, member=np.full((1,) * self.status.ndim, member))

    def misfits(self) -> Array | None:
        scores = super().misfits()
        return None if scores is None else scores.at[np.array(self.model.unchecked, int)].set(0)


_of_columns = compiled(work=lambda design, _: design.weights.size)(Design.of_columns)


@pytree
class _SumCurve(BasisCurve):
    problem: AdditiveProblem

    @property
    def coef(self) -> Array:
        model, means = self.problem.model, self.problem.means()
        intercept, stacks = self.theta[0], []
        parts = zip(model.basis.stacks, model.basis.split(self.theta), model.basis.split(means), strict=True)
        for stack, thetas, own in parts:
            shifts = jnp.sum(own * thetas, axis=1) * stack.centred
            intercept += jnp.sum(shifts)
            stacks.append(jax.vmap(type(stack.basis).coefficients)(stack.basis, thetas.at[:, 0].set(-shifts)))
        return jnp.concatenate([intercept[None], *(stacks[stack][member] for stack, member in model.places)])


@pytree
class TermProblem(Problem):
    """The curve, its variance and its rows are one term's, on its own columns. The rest is the whole's."""

    whole: AdditiveProblem
    stack: int = static()
    member: Any  # an array, so that like terms share their compiled code

    def _own(self) -> tuple[Basis, Array]:
        """The term's basis, and the matrix from the whole model's unknowns to its own."""
        whole, design = self.whole.model.basis, self.design
        stack = whole.stacks[self.stack]
        basis = take(stack.basis, self.member)
        first = whole.starts[self.stack] + self.member * (basis.size - 1)
        picks = jax.nn.one_hot(first + jnp.arange(basis.size - 1), whole.size)
        if design.storage.complete:  # a pass over this term alone
            means = basis.project(design.x, (design.weights > 0) / design.n)[1:]
        else:
            means = picks @ self.whole.means()
        return basis, jnp.vstack([-(means * stack.centred) @ picks, picks])

    def curve(self, value: Array) -> BasisCurve:
        basis, matrix = self._own()
        return BasisCurve(basis=basis, theta=matrix @ self.whole.theta(value))

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        basis, matrix = self._own()
        return self.whole.with_covariance(lambda _, d, v: basis.squares(x, matrix @ d, v, deriv), value)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        basis, matrix = self._own()
        return error_along(basis, matrix @ self.whole.sampling_root(value, factors))

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        basis, matrix = self._own()
        return self.whole.rows_of(value, basis.rows(x, deriv) @ matrix)

    def curve_df(self, value: Array, total: Array) -> Array:
        return jnp.sum(self._own()[1][1:] @ self.whole.unknown_dfs(value))

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        # A weak term is often shrunk to a line, whose band would pinch where it crosses 0.
        lams = rougher(self.whole, value, 0.03) if value.size else value
        return replace(self, whole=self.whole.with_rougher_given()), lams

    def totals(self, value: Array) -> Totals:
        return self.whole.totals(value)

    def fitted(self, value: Array) -> Array:
        return self.whole.fitted(value)

    def leverage(self, value: Array) -> Array:
        return self.whole.leverage(value)

    def df_limits(self) -> tuple[Array, Array]:
        return self.whole.df_limits()

    def log_span(self) -> tuple[Array, Array]:
        return self.whole.log_span()

    @property
    def scan_plan(self) -> ScanPlan:
        return self.whole.scan_plan
