"""The extra steps of a fit with `errors=`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsmooth import core
from jaxsmooth.errors import AR1, Notes, Robust
from jaxsmooth.inputs import arrays
from jaxsmooth.inputs.correlation import read_length, read_times
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.options import Tuning, check_batch
from jaxsmooth.preparing import build_problem
from jaxsmooth.programs import compiled
from jaxsmooth.reporting import require_a_fit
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


def set_outliers_aside(rows: Observations, smoother: Smoother, tuning: Tuning) -> tuple[Observations, Notes]:
    """The rows with the weights that remain."""
    plain, _, _ = build_problem(rows, smoother, tuning.search)
    require_a_fit(plain.status, plain)
    check_batch(plain.status.shape, smoother, tuning)
    xp, n = arrays.namespace(rows), len(rows.x)
    weights = xp.broadcast_to(1.0 if rows.weights is None else rows.weights, (*plain.status.shape, n))

    def padded(array: Any) -> Any:
        """As the plain problem is, so that other data of a similar size reuse the compiled loop."""
        return xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, plain.design.weights.shape[-1] - n)])

    longer = dataclasses.replace(rows, x=padded(rows.x.T).T, y=padded(rows.y), weights=padded(weights))
    tuning = dataclasses.replace(tuning, criterion=tuning.criterion.current(plain))
    shares, settled = _kept_shares(longer, smoother, tuning)
    shares = Layout(size=n).restore(shares)
    weights = arrays.namespace((weights, shares)).multiply(weights, shares)
    return dataclasses.replace(rows, weights=weights), Notes(Robust(), kept=shares, settled=settled)


@compiled()
def _kept_shares(rows: Observations, smoother: Smoother, tuning: Tuning) -> tuple[jax.Array, jax.Array]:
    def refit(weights: Any, rows: Observations, smoother: Smoother, search: Search) -> tuple[Any, Any]:
        problem, layout, search = build_problem(dataclasses.replace(rows, weights=weights), smoother, search)
        choice = core.choose(problem, search, tuning.criterion)
        fit = Fit(problem=problem, choice=choice, layout=layout, method=tuning.method)
        return fit.residuals, fit.leverage

    return kept_shares(refit, rows.weights, float(rows.known_scale), rows, smoother, tuning.search)
