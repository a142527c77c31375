"""A fit in a few lines of text."""

from typing import TYPE_CHECKING

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.inputs import sharded
from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.robust import UNSETTLED
from jaxsmooth.seam.problem import CLEAR_MISFIT
from jaxsmooth.status import Status

if TYPE_CHECKING:
    from jaxsmooth.result import Fit


def summary(fit: "Fit") -> str:
    smoother, kind = fit.problem.smoother, type(fit.problem.smoother).__name__
    if is_traced(fit) or not isinstance(fit.status, Array | np.ndarray):
        return f"Fit({kind}, traced)"
    names = f" of {fit.labels}" * bool(str(fit.labels))
    batch = f"{' × '.join(map(str, fit.status.shape))} curves, " * bool(fit.status.ndim)
    bound_count = int(np.sum(fit.at_bound))
    ended = f"for {bound_count} curves" if fit.status.ndim else "yes"
    lines = [
        f"{kind} fit{names}: {batch}n = {_span(fit.n, ',')}",
        f"  {smoother.tuned.replace('lam', 'λ'):<10}{_span(fit.choice.value)}, {fit.method}",
        f"  df        {_span(fit.df)}",
        f"  χ²/(n−df) {_span(fit.rss / (fit.n - fit.df))}"
        if fit.problem.design.known_scale
        else f"  σ̂         {_span(np.sqrt(fit.sigma2))}",
        f"  at bound  {ended if bound_count else 'no'}",
    ]
    for j, term in enumerate(fit.terms if smoother.term_columns else ()):
        name = " × ".join(variable.name for variable in term.labels.x if variable.name)
        kind = type(term.problem.smoother).__name__ + f" in {name}" * bool(name)
        lines.append(f"  term {j:<5}df {_span(term.df)}, a {kind}")
    if fit.notes.reml_gain is not None:
        lines.append(
            f"  ρ         {_span(fit.errors.rho)} (length {_span(fit.errors.length)}), "
            f"REML gain {_span(fit.notes.reml_gain)} over independence"
        )
    if fit.notes.kept is not None:
        lines.append(f"  set aside {_span(np.sum(fit.set_aside, axis=-1), ',')} rows")
    codes = [Status(code) for code in np.unique(fit.status) if code]
    return "\n".join(lines + [f"  {code.name}: {advise(fit, code)}" for code in codes])


def advise(fit: "Fit", status: Status) -> str:
    """The message of a status, with the remedy that suits this fit and any terms that it is about."""
    if status == Status.NOT_CONVERGED:
        settled = fit.notes.settled is None or np.all(fit.notes.settled)
        return fit.method.shortfall if settled else UNSETTLED
    if status != Status.BASIS_TOO_SMALL or fit.choice.misfits is None:
        return status.message
    clear = np.asarray(sharded.everywhere(fit.choice.misfits)) > CLEAR_MISFIT
    found = [j for j, own in enumerate(fit.problem.smoother.term_columns) if clear[..., np.ravel(own)].any()]
    return status.message + f" This concerns `terms` {found}." * bool(found)


def _span(values: ArrayLike, style: str = ".4g") -> str:
    """The one value, or the least and the greatest."""
    known = np.asarray(values)[~np.isnan(values)]
    ends = [format(end, style) for end in (known.min(), known.max())] if known.size else ["none"]
    return " to ".join(dict.fromkeys(ends))
