"""The problem of an additive model, and a view of each of its terms."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.bases import BasisCurve
from jaxsmooth.engines.penalized.joint import JointProblem
from jaxsmooth.engines.penalized.stacks import Sum
from jaxsmooth.levels import count_levels
from jaxsmooth.seam import Design, Problem, Totals
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.trees import pytree, static


@pytree
class AdditiveProblem(JointProblem):
    basis: Sum
    causes: Array  # each term's status
    places: tuple[tuple[int, int], ...] = static()  # each term's stack, and its position there
    centres: Any = None  # the `means`, if they were summed beforehand

    def means(self) -> Array:
        """Each basis function's mean over the data."""
        if self.centres is not None:
            return self.centres
        return self.basis.project(self.design.x, (self.design.weights > 0) / self.design.n)

    def curve(self, value: Array) -> BasisCurve:
        return _SumCurve(basis=self.basis, theta=self.theta(value), problem=self)

    def _columns(self, j: Any) -> Any:
        stack, member = self.places[j]
        return self.basis.stacks[stack].columns[member]

    def terms(self) -> tuple[Problem, ...]:
        x, levels = self.design.x, self.design.levels

        def view(j: int, stack: int, member: int) -> TermProblem:
            columns = np.array(self._columns(j))
            design = self.design.of_column(x[..., columns], levels[..., columns, :])
            if columns.ndim:
                design = dataclasses.replace(design, level_count=self.design.level_count)
            return TermProblem(
                smoother=self.smoother.terms[j],  # type: ignore[attr-defined]
                design=design,
                whole=self,
                stack=stack,
                member=np.full((1,) * self.status.ndim, member),
                status=self.status,
                y=self.y,
            ).in_place_of(self)

        return tuple(view(j, *place) for j, place in enumerate(self.places))

    def misfits(self) -> Array | None:
        """A spline with its own λ is as the user wants it."""
        columns = sorted(variable.column for variable in self.basis.variables)
        given = [j for j, lam in zip(columns, self.smoother.lams, strict=True) if lam is not None]  # type: ignore[attr-defined]
        scores = super().misfits()
        return None if scores is None else scores.at[np.array(given, int)].set(0)

    def explain(self, status: Status) -> str:
        faulty = np.flatnonzero(np.asarray(self.causes) == status)
        collinear = status == Status.UNDETERMINED and np.max(self.causes) < FIRST_FAILURE
        if collinear:
            parts = self.basis.split(jnp.linalg.norm(self.collinearities()[0], axis=1) > 1e-4)
            faulty = np.flatnonzero([parts[stack][member].any() for stack, member in self.places])
        if not len(faulty):
            return ""
        columns = np.concatenate([np.ravel(self._columns(j)) for j in faulty])
        return name_constant_columns(self.design, columns) or (
            f" Columns {columns.tolist()} of `x`, in `terms` {faulty.tolist()}, are collinear."
            if collinear
            else f" The cause lies in `terms[{faulty[0]}]`, on column {self._columns(faulty[0])} of `x`."
        )


def name_constant_columns(design: Design, columns: Any) -> str:
    constant = [j for j in columns if count_levels(design.levels[j]) == 1]
    return "".join(f" Column {j} of `x` is constant: drop it." for j in constant)


@pytree
class _SumCurve(BasisCurve):
    problem: AdditiveProblem

    @property
    def coef(self) -> Array:
        basis, means = self.problem.basis, self.problem.means()

        def centred(term: Any, theta: Array, means: Array) -> Array:
            return term.coefficients(theta.at[0].set(-means @ theta))

        parts = zip(basis.stacks, basis.split(self.theta), basis.split(means), strict=True)
        stacks = [jax.vmap(centred)(stack.basis, thetas, means) for stack, thetas, means in parts]
        terms = [stacks[stack][member] for stack, member in self.problem.places]
        return jnp.concatenate([(means @ self.theta)[None], *terms])


@pytree
class TermProblem(Problem):
    """The curve, its variance and its rows are one centred term's. The rest is the whole model's."""

    whole: AdditiveProblem
    stack: int = static()
    member: Any  # an array, so that like terms share their compiled code

    def _own(self) -> tuple[Any, Array]:
        """The term's basis, and the matrix from the whole model's unknowns to its own."""
        basis = self.whole.basis.stacks[self.stack].member(self.member)
        first = self.whole.basis.starts[self.stack] + self.member * (basis.size - 1)
        picks = jax.nn.one_hot(first + jnp.arange(basis.size - 1), self.whole.basis.size)
        if self.whole.centres is not None:
            return basis, jnp.vstack([-(picks @ self.whole.centres) @ picks, picks])
        means = basis.project(self.design.x, (self.design.weights > 0) / self.design.n)
        return basis, jnp.vstack([-means[1:] @ picks, picks])

    def curve(self, value: Array) -> BasisCurve:
        basis, matrix = self._own()
        return BasisCurve(basis=basis, theta=matrix @ self.whole.theta(value))

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        basis, matrix = self._own()
        directions = matrix @ self.whole.exact_whitener(value)
        return basis.squares(x, directions, jnp.ones(directions.shape[1]), deriv)

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        basis, matrix = self._own()
        return basis.evaluate(x, matrix @ self.whole.draw_theta(key, value), deriv)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        basis, matrix = self._own()
        return self.whole.rows_of(value, basis.rows(x, deriv) @ matrix)

    def curve_df(self, value: Array) -> Array:
        return jnp.sum(self._own()[1][1:] @ self.whole.unknown_dfs(value))

    def twiced(self, value: Array) -> Self:
        whole = self.whole.twiced(value)
        return dataclasses.replace(self, y=whole.y, whole=whole)

    def with_y(self, y: Array) -> Self:
        return dataclasses.replace(self, y=y, whole=self.whole.with_y(y))

    def frozen(self) -> Self:
        return dataclasses.replace(jax.lax.stop_gradient(self), whole=self.whole.frozen())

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
    def value_shape(self) -> tuple[int, ...]:
        return self.whole.value_shape

    @property
    def block_size(self) -> int:
        return self.whole.block_size
