"""One term of an additive fit."""

from typing import Any

from jax import Array

from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.results.fit import Fit, lazy
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.trees import fields_of, pytree, static


@pytree
class TermFit(Fit):
    """A term that sums to zero over the data, as a function of its own columns of x.

    Its curve, errors, bands, `coef`, `df` and `fitted` are its own. Its residuals, σ² and scores are
    those of the whole model.
    """

    whole: Fit
    index: int = static()

    @property
    def _own_smoother(self) -> Smoother:
        return self.whole.problem.smoother.terms[self.index]  # type: ignore[attr-defined]

    @property
    def smoother(self) -> Any:
        return self.whole.smoother.terms[self.index]

    @lazy
    def df(self) -> Array:
        return self._read(type(self.problem).curve_df, own=(self._spread.df,))

    @property
    def fitted(self) -> Array:
        """The term at each row of the data."""
        return self.layout.restore(self._read(_fitted))

    _spread = property(lambda self: self.whole._spread)
    residuals = property(lambda self: self.whole.residuals)
    leverage = property(lambda self: self.whole.leverage)
    cv = property(lambda self: self.whole.cv)

    def __getitem__(self, index: int | str) -> Fit:
        return self.whole[index].terms[self.index]

    def __repr__(self) -> str:
        return f"Term {self.index}, a {type(self._own_smoother).__name__}, of:\n{self.whole!r}"


def terms_of(whole: Fit) -> tuple[TermFit, ...]:
    problem = whole.problem
    if not isinstance(problem, AdditiveProblem):
        raise AttributeError(f"{type(whole._own_smoother).__name__} has no terms. Only Additive does.")

    def term(j: int) -> TermFit:
        labels = whole.labels.of_columns(problem.model.columns(j))
        return TermFit(**fields_of(whole, Fit, problem=problem.term(j), labels=labels), whole=whole, index=j)

    return tuple(map(term, range(len(problem.model.places))))


def _fitted(problem: Problem, value: Array) -> Array:
    return problem.curve(value)(problem.design.x, 0)
