"""One term of an additive fit."""

import dataclasses
from typing import Any

from jax import Array

from jaxsmooth.result import Fit
from jaxsmooth.seam import Problem
from jaxsmooth.trees import pytree, static


@pytree
class Term(Fit):
    """A term that sums to zero over the data, as a function of its own columns of x.

    Its curve, errors, bands, `coef`, `df` and `fitted` are its own. Its residuals, σ² and scores are
    those of the whole model.
    """

    whole: Fit
    index: int = static()

    @classmethod
    def of(cls, whole: Fit, view: Problem, index: int) -> "Term":
        fields = {field.name: getattr(whole, field.name) for field in dataclasses.fields(Fit)}
        labels = whole.labels.of_columns(whole.problem.smoother.term_columns[index])
        fields.update(problem=view, labels=labels)
        return cls(**fields, whole=whole, index=index)

    @property
    def smoother(self) -> Any:
        return self.whole.smoother.terms[self.index]

    @property
    def fitted(self) -> Array:
        """The term at each row of the data."""
        return self.layout.restore(self._read(_fitted))

    @property
    def residuals(self) -> Array:
        return self.whole.residuals

    def __getitem__(self, index: int | str) -> Fit:
        return self.whole[index].terms[self.index]

    def __repr__(self) -> str:
        return f"Term {self.index}, a {type(self.problem.smoother).__name__}, of:\n{self.whole!r}"


def _fitted(problem: Problem, value: Array) -> Array:
    return problem.curve(value)(problem.design.x, 0)
