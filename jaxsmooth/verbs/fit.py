"""The two verbs: `fit` and `prepare`."""

from dataclasses import replace
from functools import partial

import numpy as np
from jax.typing import ArrayLike

from jaxsmooth.core.build import build_rows
from jaxsmooth.errors.options import Errors, series_labels
from jaxsmooth.families.family import Family
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.frames import read_labelled
from jaxsmooth.inputs.observations import Observations, read_observations
from jaxsmooth.results.fit import Fit
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Descent, Grid, Scan
from jaxsmooth.search.criteria import Score
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.verbs.pipeline import Batch, read_plan, report, run

DEFAULT = SmoothingSpline()


def fit(
    x: ArrayLike,
    y: ArrayLike,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    errors: Errors = None,
    family: str | Family | None = None,
    offset: ArrayLike | None = None,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
    df: ArrayLike | None = None,
    shared: bool = False,
) -> Fit:
    """Smooth y against x, choosing the amount of smoothing unless the smoother or `df` gives it.

    Args:
        x: Shape (n,), in any order, or (n, p) for a smoother that takes a matrix.
        y: Shape (n,), or (…, n) for a batch of curves that are each tuned separately.
        smoother: The method, with any choices that you fix.
        weights: Inverse variances, shape (…, n). A row with weight 0, or with NaN, is as if deleted.
        sigma: The known s.d. of each error, in place of `weights`. σ² is then 1, and is not estimated.
        errors: `Independent()`, `AR1()` for correlated errors, `Robust()` for outliers, or a list of the last
            two. A smoothing spline with no other option checks for repeated rows and correlated errors, and
            allows for them. Anything else assumes independence.
        family: `"poisson"`, `"binomial"`, `"negative_binomial"`, `"gamma"` or a `Family`, for a penalised
            smoother. The default is Gaussian.
        offset: Under a family, what to add to the linear predictor, such as a log exposure. Shape (…, n).
        criterion: `"reml"`, `"aicc"`, `"gcv"`, `"cv"`, or a function (problem, value) → score. The
            default is REML for a penalised smoother and AICc for the others.
        search: `Grid` or `Descent`. The default finds the global minimum.
        df: A target for tr L, in place of a criterion.
        shared: Choose one value, one σ² and one ρ for the whole batch, as if it were one data set.

    Raises:
        ValueError, TypeError: For bad input. Under `jit`, `vmap` or `grad`, bad values give NaN
            instead, with the cause in `fit.status`.
    """
    if (by := series_labels(errors)) is not None:
        require_aligned(x=x, y=y, by=by)
    names, x, y, (weights, sigma, offset) = read_labelled(
        x, y, smoother, weights=weights, sigma=sigma, offset=offset
    )
    options = {"criterion": criterion, "search": search, "df": df, "shared": shared}
    plan = read_plan(names, smoother, errors=errors, family=family, offset=offset, **options)
    plan, rows = plan.screen(read_observations(x, y, plan.smoother, weights, sigma))
    return run(plan, [batch_of(rows)], lambda fit: fit)


def prepare(
    x: ArrayLike,
    y: ArrayLike,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
) -> Problem:
    """Do once the work that no value of the tuned parameter changes. The arguments are those of `fit`.

    Pass the result, with a value, to `df`, `rss`, `cv`, `gcv`, `gcv_taylor`, `aicc` or `reml`.
    """
    names, x, y, (weights, sigma) = read_labelled(x, y, smoother, weights=weights, sigma=sigma)
    plan = read_plan(names, smoother)
    plan = plan._replace(tuning=replace(plan.tuning, search=Scan()))  # a given value plays no part
    batch = batch_of(read_observations(x, y, plan.smoother, weights, sigma))
    problem, _ = batch.build(plan.for_batch(batch)[1]._replace(totals_only=False))
    report(problem.status, problem, lambda status: status.message, None, depth=1)
    return problem


def batch_of(rows: Observations) -> Batch:
    shapes = {"y": rows.y.shape[:-1], "weights": np.shape(rows.weights)[:-1]}
    return Batch(shapes, partial(build_rows, rows), observations=rows)
