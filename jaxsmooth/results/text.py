"""A fit in a few lines of text."""

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxsmooth.engines.penalized.misfit import CLEAR_MISFIT
from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.results.remarks import remarks
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.status import Status
from jaxsmooth.support.text import value_range

if TYPE_CHECKING:
    from jaxsmooth.results.fit import Fit


def summary(fit: "Fit") -> str:
    smoother, kind = fit.problem.smoother, type(fit.problem.smoother).__name__
    if is_traced(fit) or not isinstance(fit.status, Array | np.ndarray):
        return f"Fit({kind}, traced)"
    names = f" of {fit.labels}" * bool(str(fit.labels))
    batch = f"{' × '.join(map(str, fit.status.shape))} curves, " * bool(fit.status.ndim)
    bound_count = np.count_nonzero(np.asarray(fit.at_bound))
    ended = f"for {bound_count} curves" if fit.status.ndim else "yes"
    lines = [
        f"{kind} fit{names}: {batch}n = {value_range(fit.n, ',')}",
        f"  {smoother.tuned.replace('lam', 'λ'):<10}{value_range(fit.choice.value)}, {fit.method}",
        f"  df        {value_range(fit.df)}",
        f"  χ²/(n−df) {value_range(fit.rss / (fit.n - fit.df))}"
        if fit.problem.noise.known
        else f"  σ̂         {value_range(np.sqrt(fit.sigma2))}",
        f"  at bound  {ended if bound_count else 'no'}",
    ]
    for j, term in enumerate(fit.terms if isinstance(smoother, Additive) else ()):
        name = " × ".join(variable.name for variable in term.labels.x if variable.name)
        kind = type(term._own_smoother).__name__ + f" in {name}" * bool(name)
        lines.append(f"  term {j:<5}df {value_range(term.df)}, a {kind}")
    lines += [f"  {line}" for line in fit.findings.summary() + remarks(fit)]
    codes = [Status(code) for code in np.unique(fit.status) if code]
    return "\n".join(lines + [f"  {code.name}: {advise(fit, code)}" for code in codes])


def advise(fit: "Fit", status: Status) -> str:
    """The message of a status, with the remedy that suits this fit and any terms that it is about."""
    if message := fit.findings.advice(status):
        return message
    if status == Status.NOT_CONVERGED:
        return fit.method.shortfall
    smoother, misfits = fit.problem.smoother, fit.choice.misfits
    if status != Status.BASIS_TOO_SMALL or misfits is None or not isinstance(smoother, Additive):
        return status.message
    clear = np.asarray(sharded.everywhere(misfits)) > CLEAR_MISFIT
    found = [j for j, own in enumerate(smoother.term_columns) if clear[..., np.ravel(own)].any()]
    return status.message + f" This concerns `terms` {found}."
