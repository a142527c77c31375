"""Newton's steps that keep a shape: each is the answer to a quadratic programme."""

from typing import Any

from jax import Array

from jaxsmooth.engines.penalized.cone import project
from jaxsmooth.engines.systems.basis import BasisFactor, BasisSystem


class ShapedSystem(BasisSystem):
    """Only its steps know the constraints, so it serves to find a mode from unknowns that meet them."""

    def __init__(self, problem: Any, scale: Array, is_shared: bool) -> None:
        super().__init__(problem.relaxed(), scale, is_shared)
        self.constraints = problem.constraints
        if self.problem.basis is not problem.basis:
            self.constraints @= problem.spectrum.directions

    def factor(self, value: Array, sums: Any) -> BasisFactor:
        factor = super().factor(value, sums)
        return _Factor(factor.problem, factor.lam, self.constraints)


class _Factor(BasisFactor):
    def __init__(self, problem: Any, lam: Array, constraints: Array) -> None:
        super().__init__(problem, lam)
        self.constraints = constraints

    def step(self, unknowns: Array, force: Array) -> Array:
        step = super().step(unknowns, force)
        return step + project(unknowns + step, self.constraints, self.whitener).shift
