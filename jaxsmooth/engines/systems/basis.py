"""The equations of any basis, by the algebra of the joint engine."""

from copy import copy
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth import linalg
from jaxsmooth.engines.bases.basis import Basis, BasisCurve
from jaxsmooth.engines.bases.pieces import DENSE_ROWS, Pieces, Places, sum_by
from jaxsmooth.engines.penalized.joint import JointProblem, SeveralPenalties
from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.engines.penalized.penalties import Diagonal, log_det_from, log_det_of
from jaxsmooth.engines.penalized.spectral import SpectralProblem
from jaxsmooth.engines.penalized.sums import Gram, Residuals
from jaxsmooth.engines.systems.system import Factor, System
from jaxsmooth.seam import Design, Problem
from jaxsmooth.support.numerics import without
from jaxsmooth.trees import fields_of, pytree, static

_NODES = 8192
_MOST_PAIRS = 2**21  # entries in a table of the products of two basis functions


class BasisSystem(System):
    def __init__(self, problem: BasisProblem, scale: Array, is_shared: bool) -> None:
        """Weights will be about `scale` times its own. `is_shared` says that many curves have this basis."""
        joint: Any = _Rotated.of(problem, is_shared) if isinstance(problem, SpectralProblem) else problem
        self.design, self.span = problem.design, joint.span[:, np.array(joint.model.tuned, int)]
        self.problem: JointProblem = replace(joint, span=joint.span + jnp.log(scale))
        self.is_light = isinstance(joint.basis, _Along)
        self.pieces: Any = problem.basis if self.is_light and isinstance(problem.basis, Pieces) else None

    def part(self, x: Array) -> "BasisSystem":
        part = copy(self)
        places: Any = x if self.pieces is None else Places(found=self.pieces.locate(x))
        part.problem = replace(self.problem, design=replace(self.problem.design, x=places))
        return part

    def nodes(self) -> Array | None:
        if self.pieces is None or len(self.design.x) < 8 * _NODES:
            return None
        left, right, _ = self.pieces.frames.T
        return jnp.linspace(left, right, _NODES // len(left), axis=1).ravel()

    def share_out(self, x: Array, columns: Array) -> Array:
        (piece, _, t), pieces = self.pieces.locate(x), len(self.pieces.frames)
        place = jnp.clip(t, 0, 1 - 1e-9) * (_NODES // pieces - 1)
        below = place.astype("int32")
        both = jnp.hstack([columns, columns * (place - below)[:, None]])
        sums = sum_by(piece * (_NODES // pieces) + below, both, _NODES // pieces * pieces)
        whole, upper = jnp.split(sums, 2, axis=1)
        return whole - upper + jnp.roll(upper, 1, axis=0)

    def zeros(self) -> Array:
        return jnp.zeros(self.problem.basis.size)

    def evaluate(self, unknowns: Array) -> Array:
        return self.problem.basis.evaluate(self.problem.design.x, unknowns, 0)

    def project(self, column: Array) -> Array:
        problem = self.problem
        return without(problem.basis.project(problem.design.x, column), problem.sums.diagonal == 0)

    def sums(self, weights: Array) -> Any:
        return self.problem._informed(self.problem.model.gram(replace(self.problem.design, weights=weights)))

    def factor(self, value: Array, sums: Any) -> "BasisFactor":
        return BasisFactor(replace(self.problem, sums=sums), self.problem.lams(jnp.ravel(value)))

    def pull(self, value: Array, unknowns: Array) -> Array:
        return self.problem.penalties.times(self.problem.lams(jnp.ravel(value)), unknowns[:, None])[:, 0]

    def pulls(self, value: Array, unknowns: Array) -> Array:
        each = self.problem.penalties.each(self.problem.lams(jnp.ravel(value)), unknowns)
        return each[np.array(self.problem.model.tuned, int)]

    def log_span(self) -> Array:
        return self.span

    def curve(self, unknowns: Array) -> BasisCurve:
        return self.problem.curve_of(unknowns)

    def misfits(self, unknowns: Array, sums: Any, force: Array, weights: Array, y: Array) -> Array | None:
        design, response = replace(self.design, weights=weights), Residuals(unknowns, force, jnp.zeros(()))
        return replace(self.problem, design=design, y=y, sums=sums, response=response).misfits()


class BasisFactor(Factor):
    def __init__(self, problem: JointProblem, lam: Array) -> None:
        self.problem, self.lam, self.whitener = problem, lam, problem.whitener(lam)

    def divide(self, forces: Array) -> Array:
        return self.problem._divide(self.whitener, forces)

    def step(self, unknowns: Array, force: Array) -> Array:
        return self.divide(force - self.problem.penalties.times(self.lam, unknowns[:, None])[:, 0])

    def variances(self, rows: Any) -> Array:
        whitener = without(self.whitener, self.problem._idle()[:, None])
        return self.problem.basis.squares(rows.problem.design.x, whitener, jnp.ones(whitener.shape[1]), 0)

    def df(self) -> Array:
        return jnp.sum(1 - self.problem._shrinkage(self.lam, self.whitener))

    def log_det(self) -> Array:
        problem = self.problem
        whole = log_det_from(problem._pivots(self.whitener))
        return whole - problem.penalties.log_det(self.lam) - problem.free_log_det

    def free_log_det(self) -> Array:
        return log_det_of(linalg.small_whitener(self.problem._free_gram())) - self.problem.free_log_det

    def log_det_series(self) -> tuple[Array, Array, Array]:
        problem, tuned = self.problem, np.array(self.problem.model.tuned, int)
        traces, own = problem._traces(self.lam, self.whitener), problem.penalties.own_traces(self.lam)
        slope = (traces.first - own.first)[tuned]
        return self.log_det(), slope, jnp.diag(slope) + (own.second - traces.second)[np.ix_(tuned, tuned)]


@pytree
class _Rotated(JointProblem):
    """One penalty, along the directions that the given weights diagonalise. Other weights leave the
    equations well conditioned there, so each needs a Cholesky factor and no new SVD."""

    source: SpectralProblem

    @classmethod
    def of(cls, problem: SpectralProblem, is_shared: bool) -> "_Rotated":
        spectrum, design = problem.spectrum, problem.design
        basis: Basis = _Along(basis=problem.basis, directions=spectrum.directions)
        if len(design.x) <= DENSE_ROWS:
            is_paired = is_shared and len(design.x) * basis.size**2 <= _MOST_PAIRS
            design = replace(design, x=basis.rows(design.x, 0))
            basis = _Rows(count=basis.size, is_paired=is_paired)
        changes = [matrix - stop_gradient(matrix) for matrix in spectrum.matrices]
        penalties = _Identity(
            free=spectrum.free,
            weights=1.0 * ~spectrum.free[None],
            changes=tuple(change[None, None] for change in changes[1:]),
        )
        return cls(
            **fields_of(problem, Problem, design=design),
            source=problem,
            model=_Summed(basis=basis, penalties=penalties, given=jnp.ones(1), tuned=(0,)),
            sums=Gram(jnp.diag(spectrum.eigenvalues)),
            span=jnp.stack(problem.log_span())[:, None],
            free_log_det=jnp.sum(jnp.diag(changes[0]) * spectrum.free) if changes else jnp.zeros(()),
        )

    def whitener(self, lam: Array, factor: Any = None) -> Array:
        return linalg.small_whitener(self.gram + self.penalties.matrix(lam))

    def _rough_whitener(self) -> Array:
        return linalg.small_whitener(self.gram + jnp.diag(self._ridge()))

    def curve_of(self, theta: Array) -> BasisCurve:
        return self.source.curve_of(self.source.spectrum.directions @ theta)


@pytree
class _Identity(Diagonal):
    def log_det(self, lam: Array) -> Array:
        """In a scan, a logarithm for each unknown would be much of the work."""
        return super().log_det(lam) if self.changes else jnp.sum(self.weights) * jnp.log(lam[0])


@pytree
class _Summed(SeveralPenalties):
    def gram(self, design: Design) -> Gram:
        return Gram(self.basis.own_gram(design))


@pytree
class _Along(Basis):
    basis: Basis
    directions: Array

    @property
    def size(self) -> int:
        return self.basis.size

    def rows(self, x: Array, deriv: int) -> Array:
        return self.basis.images(x, self.directions, deriv)

    def gram(self, design: Design, directions: Array) -> Array:
        return self.basis.gram(design, self.directions @ directions)

    def project(self, x: Array, values: Array) -> Array:
        return self.basis.project(x, values) @ self.directions

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return self.basis.evaluate(x, self.directions @ theta, deriv)

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        return self.basis.squares(x, self.directions @ directions, variances, deriv)


@pytree
class _Rows(Basis):
    """x is B itself. With the products of its columns, the sums of a whole batch are one matrix product."""

    count: int = static()
    is_paired: bool = static()

    @property
    def size(self) -> int:
        return self.count

    def rows(self, x: Array, deriv: int) -> Array:
        return x

    def _pairs(self, x: Array) -> Array:
        return jax.vmap(jnp.outer)(x, x).reshape(len(x), -1)

    def own_gram(self, design: Design) -> Array:
        if not self.is_paired:
            return design.x.T @ (design.weights[:, None] * design.x)
        return (design.weights @ self._pairs(design.x)).reshape(self.size, self.size)

    def squares(self, x: Array, directions: Array, variances: Array, deriv: int) -> Array:
        if not self.is_paired:
            return (x @ directions) ** 2 @ variances
        return ((directions * variances[None]) @ directions.T).ravel() @ self._pairs(x).T

    def evaluate(self, x: Array, theta: Array, deriv: int) -> Array:
        return theta @ x.T  # which leaves the curves of a batch along the first axis
