"""Parts of an additive fit as problems of their own: a term, some terms, and the gap between two points."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.bases.basis import Basis, BasisCurve
from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.seam import Curve, Design, Problem, ScanPlan, Totals
from jaxsmooth.seam.problem import SamplingError
from jaxsmooth.support.loops import chunk_length, map_chunks
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import fields_of, per_row, pytree, static, take

Restrict = Callable[[Array], Array]  # linear, along the first axis


@pytree
class View(Problem):
    """The curve, its variance and its rows are the part's. The rest is the whole's.

    Unlike their methods, the constructors also take a batch.
    """

    whole: AdditiveProblem

    @abstractmethod
    def own(self) -> tuple[Basis, Restrict]:
        """Its basis, and the map from the whole model's unknowns to its own."""

    def level_of(self, x: Array) -> Array:
        """Which level's effects the folded directions stand for at each point."""
        return self.whole.model.basis.level_of(x)

    def curve_of(self, theta: Array) -> Curve:
        basis, restrict = self.own()
        return BasisCurve(basis=basis, theta=restrict(theta))

    def curve(self, value: Array) -> Curve:
        return self.curve_of(self.whole.theta(value))

    def _squares(self, root: Array, x: Array, deriv: int) -> Array:
        basis, restrict = self.own()
        return basis.squares(x, restrict(root), jnp.ones(root.shape[1]), deriv)

    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        return self._squares(self.whole.exact_whitener(value), x, deriv)

    def covariance(self, value: Array) -> Array:
        return self.whole.covariance_of(lambda theta: self.curve_of(theta).coef, value)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        (basis, restrict), root = self.own(), self.whole.sampling_root(value, factors)
        return SamplingError(
            lambda x, deriv: self._squares(root, x, deriv),
            lambda key, x, deriv: basis.evaluate(x, restrict(self.whole.draw_along(root, key)), deriv),
            self.whole.confined_draws(value, root, self.curve_of),
        )

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        basis, restrict = self.own()
        pull_back = jax.linear_transpose(restrict, jnp.zeros(self.whole.basis.size))
        return self.whole.rows_of(value, jax.vmap(pull_back)(basis.rows(x, deriv))[0])

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        whole, lams = self.whole.debiased(value, deriv)
        return replace(self, whole=whole), lams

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


_of_columns = compiled(work=lambda design, _: design.weights.size)(Design.of_columns)


@pytree
class TermView(View):
    """One term, on its own columns."""

    stack: int = static()
    member: Any  # an array, so that like terms share their compiled code

    @classmethod
    def of(cls, whole: AdditiveProblem, index: int) -> Self:
        (stack, member), columns = whole.model.places[index], whole.model.columns(index)
        design = _of_columns(whole.design, np.array(columns))
        unordered = tuple(j for j, own in enumerate(np.ravel(columns)) if own in whole.design.unordered)
        fields = fields_of(whole, Problem, design=replace(design, unordered=unordered), response=None)
        return cls(**fields, whole=whole, stack=stack, member=np.full((1,) * whole.status.ndim, member))

    def _pick(self, thetas: Array) -> Array:
        whole = self.whole.model.basis
        size = whole.stacks[self.stack].basis.size - 1
        return jax.lax.dynamic_slice_in_dim(thetas, whole.starts[self.stack] + self.member * size, size)

    def own(self) -> tuple[Basis, Restrict]:
        stack, design = take(self.whole.model.basis.stacks[self.stack], self.member), self.design
        if design.storage.complete:  # a pass over this term alone
            means = stack.basis.project(design.x, (design.weights > 0) / design.n)
        else:
            means = jnp.append(1, self._pick(self.whole.means()))
        anchor = stack.anchor(means)[1:]
        return stack.basis, lambda thetas: jnp.concatenate(
            [-(anchor @ (own := self._pick(thetas)))[None], own]
        )

    def level_of(self, x: Array) -> Array:
        return x.reshape(len(x), -1)[:, 0]

    def curve_df(self, value: Array, total: Array) -> Array:
        return jnp.sum(self._pick(self.whole.unknown_dfs(value)))

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        # A weak term is often shrunk to a line, whose band would pinch where it crosses 0.
        whole, lams = self.whole.roughened(value, 0.03)
        return replace(self, whole=whole), lams


@pytree
class SomeTerms(View):
    """The intercept and some terms, on all the columns."""

    kept: Any  # a mask, so that every choice shares its compiled code

    @classmethod
    def of(cls, whole: AdditiveProblem, kept: np.ndarray) -> Self:
        return cls(**fields_of(whole, Problem, response=None), whole=whole, kept=kept)

    def own(self) -> tuple[Basis, Restrict]:
        kept = jnp.append(1.0 * self.kept, 1)[self.whole.model.owners]
        shifts = self.whole.anchors() * (1 - kept)
        return self.whole.basis, lambda thetas: (per_row(kept, thetas) * thetas).at[0].add(shifts @ thetas)

    def curve_of(self, theta: Array) -> Curve:
        return self.whole.curve_of(self.own()[1](theta))


@pytree
class Difference(View):
    """A view at the first half of the columns of x, less itself at the second."""

    view: View

    @classmethod
    def of(cls, view: View) -> Self:
        return cls(**fields_of(view, View), view=view)

    def own(self) -> tuple[Basis, Restrict]:
        basis, restrict = self.view.own()
        return _Gap(basis=basis, ndim=self.view.design.x.ndim), restrict

    def curve_of(self, theta: Array) -> Curve:
        return _GapCurve(curve=self.view.curve_of(theta), ndim=self.view.design.x.ndim)

    def _squares(self, root: Array, x: Array, deriv: int) -> Array:
        (basis, restrict), shared = self.view.own(), len(self.whole.gram)
        directions, is_folded = restrict(root), jnp.arange(root.shape[1]) >= shared

        def of_rows(x: Array) -> Array:
            halves = _halves(x, self.view.design.x.ndim)
            first, second = (basis.images(half, directions, deriv) for half in halves)
            apart = jnp.outer(jnp.not_equal(*map(self.view.level_of, halves)), is_folded)
            return jnp.sum(jnp.where(apart, first**2 + second**2, (first - second) ** 2), axis=1)

        return map_chunks(of_rows, x, chunk_length(len(x), root.shape[1]))

    def debiased(self, value: Array, deriv: int) -> tuple[Self, Array]:
        view, lams = self.view.debiased(value, deriv)
        return replace(self, view=view, whole=view.whole), lams


def _halves(x: Array, ndim: int) -> list[Array]:
    return [half if ndim == 2 else half[:, 0] for half in jnp.split(x, 2, axis=1)]


@pytree
class _Gap(Basis):
    basis: Basis
    ndim: int = static()

    @property
    def size(self) -> int:
        return self.basis.size

    def rows(self, x: Array, deriv: int) -> Array:
        return jnp.subtract(*(self.basis.rows(half, deriv) for half in _halves(x, self.ndim)))

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return _GapCurve(curve=BasisCurve(basis=self.basis, theta=theta), ndim=self.ndim)(x, deriv)


@pytree
class _GapCurve(Curve):
    curve: Curve
    ndim: int = static()

    def __call__(self, x: Array, deriv: int) -> Array:
        return jnp.subtract(*(self.curve(half, deriv) for half in _halves(x, self.ndim)))
