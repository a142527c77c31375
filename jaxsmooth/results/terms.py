"""Parts of an additive fit as fits of their own: a term, some terms, and the gap between two points."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.views import Difference, SomeTerms, TermView, View
from jaxsmooth.inputs.arrays import namespace
from jaxsmooth.inputs.labels import Labels, TermLabel
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.results.fit import Fit, lazy
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.support.hardware import beside
from jaxsmooth.support.text import nearest
from jaxsmooth.trees import fields_of, pytree, static, with_axes


@pytree
class PartFit(Fit):
    """Its curve, errors and bands are its own. Its residuals, σ² and scores are those of the whole model."""

    whole: Fit

    _spread = property(lambda self: self.whole._spread)
    residuals = property(lambda self: self.whole.residuals)
    leverage = property(lambda self: self.whole.leverage)
    cv = property(lambda self: self.whole.cv)


@pytree
class TermFit(PartFit):
    """A term, as a function of its own columns of x. It also has its own `coef`, `cov`, `df` and `fitted`."""

    index: int = static()

    @property
    def _own_smoother(self) -> Smoother:
        return self.whole.problem.smoother.terms[self.index]  # type: ignore[attr-defined]

    @property
    def smoother(self) -> Any:
        return self.whole.smoother.terms[self.index]

    @property
    def name(self) -> str:
        return term_labels(self.whole)[self.index].name

    @lazy
    def df(self) -> Array:
        dfs = self.whole._term_dfs
        return beside(namespace(dfs).asarray(dfs)[..., self.index], self.status)

    @property
    def fitted(self) -> Array:
        """The term at each row of the data."""
        return self.layout.restore(self._read(_fitted))

    def __getitem__(self, index: int | str) -> Fit:
        return self.whole[index].terms[self.index]

    def __repr__(self) -> str:
        return f"Term {self.index}, {self.name}, of:\n{self.whole!r}"


class Terms(tuple):
    """The terms, by position or by name."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(
            find_term(term_labels(self[0].whole)[: len(self)], key) if isinstance(key, str) else key
        )

    def keys(self) -> list[str]:
        return [term.name for term in self]

    def __contains__(self, key: Any) -> bool:
        return key in self.keys() if isinstance(key, str) else super().__contains__(key)

    def __repr__(self) -> str:
        return f"Terms({', '.join(map(repr, self.keys()))})"


jax.tree_util.register_pytree_node(Terms, lambda own: (tuple(own), None), lambda _, own: Terms(own))


def additive_problem(fit: Fit, needing: str) -> AdditiveProblem:
    if not isinstance(problem := fit._linear_problem, AdditiveProblem):
        kind = "A term" if isinstance(fit, PartFit) else type(fit._own_smoother).__name__
        raise TypeError(f"`{needing}` needs a whole additive model, from gam or Additive. {kind} is not one.")
    return problem


def term_labels(fit: Fit) -> Sequence[TermLabel]:
    """Those of its formula, which end with any offsets, or else from the names of the columns."""
    if fit.labels.terms:
        return fit.labels.terms
    model: Any = fit.problem.smoother
    names, labels = fit.labels.x_names(1 + max(map(np.max, model.term_columns))), []
    for term, columns in zip(model.terms, map(np.ravel, model.term_columns), strict=True):
        own, counts = [names[j] for j in columns], {j: coding.levels for j, coding in term.codings.items()}
        levels = [fit.labels.levels(k, counts.get(j) or 0) for j, k in enumerate(columns)]
        name = term.describe(own)
        labels.append(TermLabel(name, name, () if term.lams else tuple(term.coefficient_names(own, levels))))
    return labels


def find_term(labels: Sequence[TermLabel], key: str | int, error: type[Exception] = KeyError) -> int:
    """By position, by name, or as the formula has it."""
    if not isinstance(key, str):
        return range(len(labels))[key]
    found = [j for j, own in enumerate(labels) if _bare(key) in (_bare(own.name), _bare(own.written))]
    if len(found) > 1:
        raise error(f"The terms {found} are all called {key!r}. Give a position.")
    if not found:
        raise error(f"No term is called {key!r}. {nearest(key, [label.name for label in labels])}")
    return found[0]


def _bare(name: str) -> str:
    return name.replace(" ", "").replace("`", "").replace('"', "'")


def terms_of(whole: Fit) -> Terms:
    problem = whole.problem
    if not isinstance(problem, AdditiveProblem):
        raise AttributeError(f"{type(whole._own_smoother).__name__} has no terms. Only Additive does.")

    def term(j: int) -> TermFit:
        labels = whole.labels.of_columns(problem.model.columns(j))
        if whole.labels.encoder is not None:
            labels = replace(labels, encoder=whole.labels.encoder.of_term(j))
        return TermFit(
            **fields_of(whole, Fit, problem=TermView.of(problem, j), labels=labels), whole=whole, index=j
        )

    return Terms(map(term, range(len(problem.model.places))))


def _fitted(problem: Problem, value: Array) -> Array:
    return problem.curve(value)(problem.design.x, 0)


def excluding(whole: Fit, exclude: str | int | Iterable[str | int]) -> tuple[np.ndarray, Labels]:
    """A mask of the other terms, with the batch's axes, and the labels that need no data for these."""
    count, encoder = len(additive_problem(whole, "exclude").model.places), whole.labels.encoder
    keys = exclude if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    gone = {find_term(term_labels(whole), key, ValueError) for key in keys}
    kept = with_axes(np.array([j not in gone for j in range(count)]), whole.status.ndim)
    return kept, whole.labels if encoder is None else replace(whole.labels, encoder=encoder.without(gone))


def without(whole: Fit, exclude: str | int | Iterable[str | int]) -> PartFit:
    kept, labels = excluding(whole, exclude)
    view = SomeTerms.of(additive_problem(whole, "exclude"), kept)
    return PartFit(**fields_of(whole, Fit, problem=view, labels=labels), whole=whole)


@pytree
class GapFit(PartFit):
    """Its points are a dictionary of two: where the part is taken, and where it is subtracted."""

    part: Fit

    def _points(self, x_new: Any, deriv: int, draws: int = 1) -> tuple[Array, Layout, tuple[int, ...]]:
        xp, ndim = namespace(x_new), self.part._own_smoother.x_ndim
        pair = [xp.asarray(self.part._numbers(x), float) for x in x_new.values()]
        try:
            pair = list(xp.broadcast_arrays(*pair))
        except ValueError as error:
            counts = " and ".join(str(x.shape[: x.ndim - ndim + 1]) for x in pair)
            raise ValueError(
                f"The points have the shapes {counts}. Give as many of each, or just one."
            ) from error
        (first, layout, shape), (second, other, _) = (self.part.in_days._points(x, deriv) for x in pair)
        known = [own.known for own in (layout, other) if own.known is not None]
        layout = replace(layout, known=known[0] & known[-1] if known else None)
        return xp.column_stack([first, second]), layout, shape


def gap_of(part: Fit) -> GapFit:
    if not isinstance(part, PartFit):
        additive_problem(part, "difference")
        part = without(part, [])
    view: Any = part.problem
    assert isinstance(view, View)
    return GapFit(**fields_of(part, PartFit, problem=Difference.of(view)), part=part)
