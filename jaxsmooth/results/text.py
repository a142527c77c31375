"""A fit in a few lines of text."""

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.additive import AdditiveProblem
from jaxsmooth.engines.penalized.misfit import CLEAR_MISFIT
from jaxsmooth.engines.penalized.model import BasisProblem
from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.results.remarks import remarks
from jaxsmooth.seam import Problem
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.status import Status
from jaxsmooth.support.text import value_range

if TYPE_CHECKING:
    from jaxsmooth.results.fit import Fit

_FAMILY_SHORTFALL = (
    "The search stopped short of a minimum. Check that any `offset` is on the link's scale, such as the log "
    "of an exposure. With few events, give `df` or the family's parameters."
)


def summary(fit: "Fit") -> str:
    smoother, kind = fit.problem.smoother, type(fit.problem.smoother).__name__
    if is_traced(fit) or not isinstance(fit.status, Array | np.ndarray):
        return f"Fit({kind}, traced)"
    names = f" of {fit.labels}" * bool(str(fit.labels))
    batch = f"{' × '.join(map(str, fit.status.shape))} curves, " * bool(fit.status.ndim)
    bound_count = np.count_nonzero(np.asarray(fit.at_bound))
    ended = f"for {bound_count:,} of the curves" if fit.status.ndim else "yes"
    lines = [
        f"{kind} fit{names}: {batch}n = {value_range(fit.n, ',')}",
        f"  {smoother.tuned.replace('lam', 'λ'):<10}{value_range(fit.choice.value)}, {fit.method}",
        f"  df        {value_range(fit.df)}",
        *(f"  {line}" for line in [*family_lines(fit), *fit._scale_lines()]),
        f"  at bound  {ended if bound_count else 'no'}",
    ]
    for j, term in enumerate(fit.terms if isinstance(smoother, Additive) else ()):
        name = " × ".join(variable.name for variable in term.labels.x if variable.name)
        kind = f"a {type(term._own_smoother).__name__}" + f" in {name}" * bool(name)
        lines.append(f"  term {j:<5}df {value_range(term.df)}, {term.name if fit.labels.terms else kind}")
    return "\n".join(lines + [f"  {line}" for line in notes(fit)])


def family_lines(fit: "Fit") -> list[str]:
    if (family := fit.family) is None:
        return []
    values = [f", {name} {value_range(value)}" for name, value in family.parameters.items()]
    return [f"family    {type(family).__name__}, {family.link} link{''.join(values)}"]


def notes(fit: "Fit") -> list[str]:
    """What was found about its errors, and any warnings."""
    codes = [Status(code) for code in np.unique(fit.status) if code]
    return fit.findings.summary() + remarks(fit) + [f"{code.name}: {advise(fit, code)}" for code in codes]


def explain(problem: Problem, status: Status, labels: Labels) -> str:
    """The message of a failure, with where its cause lies."""
    if not (labels.terms and isinstance(problem, AdditiveProblem)):
        return status.message + (problem.explain(status) if isinstance(problem, BasisProblem) else "")
    faulty, unknowns = problem.model.culprits(problem, status)
    names = [labels.terms[j].name for j in faulty]
    if not len(unknowns):
        return status.message + f" The cause lies in {', '.join(names)}." * bool(names)
    owns = [range(problem.basis.size)[problem.model.unknowns(j)] for j in faulty]
    pairs = (
        pair
        for j, own in zip(faulty, owns, strict=True)
        for pair in zip(own, labels.terms[j].coefficients, strict=False)
    )
    columns = [name for unknown, name in pairs if unknown in unknowns and name not in names]
    through = f", through {', '.join(columns[:6])}{', …' * (len(columns) > 6)}" * bool(columns)
    if len(names) == 1:
        return (
            f"The data do not determine {names[0]}{through}. A variable is constant, or a level or a "
            "combination of levels has too few rows. Merge levels, or drop the term. "
            "interaction(a, b) has only the combinations that occur."
        )
    hint = " A smooth holds its variable's straight line. Beside s(x), use ti for te, or order=1 with `by`."
    hint += " Each level of a `by` needs two distinct x." * any("by=" in name for name in names)
    smooth = any(not labels.terms[j].coefficients for j in faulty)
    return (
        f"The terms {' and '.join(names)} are collinear{through}. Drop one, or merge levels." + hint * smooth
    )


def advise(fit: "Fit", status: Status) -> str:
    """The message of a status, with the remedy that suits this fit and any terms that it is about."""
    if message := fit.findings.advice(status):
        return message
    if status == Status.NOT_CONVERGED:
        return fit.method.shortfall if fit.family is None or fit.method.descent else _FAMILY_SHORTFALL
    smoother, misfits = fit.problem.smoother, fit.choice.misfits
    if status != Status.BASIS_TOO_SMALL:
        return status.message
    message = status.message if fit.family is None else status.message.replace(", or pass errors=AR1()", "")
    if misfits is None or not isinstance(smoother, Additive):
        return message
    clear = np.asarray(sharded.everywhere(misfits)) > CLEAR_MISFIT
    found = [j for j, own in enumerate(smoother.term_columns) if clear[..., np.ravel(own)].any()]
    names = ", ".join(fit.labels.terms[j].name for j in found) if fit.labels.terms else f"`terms` {found}"
    return message + f" This concerns {names}."
