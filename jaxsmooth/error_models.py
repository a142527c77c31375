"""The extra steps of a fit with `errors=`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmooth import core
from jaxsmooth.criteria import Criterion
from jaxsmooth.errors import AR1, Notes, Robust
from jaxsmooth.inputs import arrays
from jaxsmooth.inputs.data import Layout
from jaxsmooth.inputs.errors import read_length, read_times
from jaxsmooth.preparing import build_problem
from jaxsmooth.result import Fit
from jaxsmooth.robust import kept_shares
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Search


def with_correlation(problem: Problem, search: Search, errors: AR1) -> tuple[Problem, Notes]:
    length, shape = read_length(errors), problem.status.shape
    if length is not None:
        if arrays.batch_shape({"y": shape, "rho": length.shape}) != shape:
            raise ValueError(
                f"`rho` has shape {length.shape}. Give one number, or one for each curve: {shape}."
            )
        length = arrays.as_batch(length, 0, len(shape))
    problem, (length, gain) = core.correlate(problem, search, *read_times(errors, problem), length)
    return problem, Notes(AR1(jnp.exp(-1 / length), length=length, column=errors.column), reml_gain=gain)


def set_outliers_aside(
    x: Any, y: Any, smoother: Smoother, weights: Any, search: Search, criterion: Criterion, plain: Problem
) -> tuple[Any, Notes]:
    """The weights that remain."""
    x = arrays.read_x(x, smoother)
    n, y = len(x), arrays.read_rows(y, "y", len(x))
    weights = np.ones(n) if weights is None else arrays.read_rows(weights, "weights", n)
    xp, extra = arrays.namespace((x, y, weights)), plain.design.weights.shape[-1] - n
    weights = xp.broadcast_to(weights, (*plain.status.shape, n))
    # Padded like the plain problem, other data of a similar size reuse the compiled loop.
    rows = [xp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, extra)]) for part in (x.T, y, weights)]
    shares = _kept_shares(rows[0].T, *rows[1:], smoother, search, criterion, plain.design.known_scale)
    shares = Layout(size=n).restore(shares)
    return arrays.namespace((weights, shares)).multiply(weights, shares), Notes(Robust(), kept=shares)


@partial(jax.jit, static_argnames=("criterion", "known"))
def _kept_shares(
    x: Any, y: Any, weights: Any, smoother: Smoother, search: Search, criterion: Criterion, known: bool
) -> jax.Array:
    def refit(weights: Any, x: Any, y: Any, smoother: Smoother, search: Search) -> tuple[Any, Any]:
        problem, layout, search = build_problem(x, y, smoother, weights, search, known)
        fit = Fit(problem=problem, choice=core.choose(problem, search, criterion), layout=layout, method="")
        return fit.residuals, fit.leverage

    return kept_shares(refit, weights, 1.0 if known else 0.0, x, y, smoother, search)
