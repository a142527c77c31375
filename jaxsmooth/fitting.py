"""The two verbs: `fit` and `prepare`."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsmooth import core
from jaxsmooth.criteria import Score
from jaxsmooth.error_models import set_outliers_aside, with_correlation
from jaxsmooth.errors import AR1, Notes, Robust
from jaxsmooth.growth import grown
from jaxsmooth.inputs import arrays, sharded
from jaxsmooth.inputs.frames import read_labelled
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.inputs.observations import Observations, read_observations
from jaxsmooth.inputs.settings import in_days
from jaxsmooth.options import Tuning, check_batch, check_errors, read_options
from jaxsmooth.pooling import choose_shared
from jaxsmooth.preparing import build_problem
from jaxsmooth.reporting import require_a_fit, warn
from jaxsmooth.result import Fit
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Descent, Grid, Scan, Search
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.status import Status, flag
from jaxsmooth.summary import advise

DEFAULT = SmoothingSpline()


def fit(
    x: ArrayLike,
    y: ArrayLike,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    errors: AR1 | Robust | None = None,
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
        errors: `AR1()` for correlated errors, or `Robust()` for outliers. The default is independence.
        criterion: `"reml"`, `"aicc"`, `"gcv"`, `"cv"`, or a function (problem, value) → score. The
            default is REML for a penalised smoother and AICc for the others.
        search: `Grid` or `Descent`. The default finds the global minimum.
        df: A target for tr L, in place of a criterion.
        shared: Choose one value and one σ² for the whole batch, as if its curves were one data set.

    Raises:
        ValueError, TypeError: For bad input. Under `jit`, `vmap` or `grad`, bad values give NaN
            instead, with the cause in `fit.status`.
    """
    labels, x, y, (weights, sigma) = read_labelled(x, y, smoother, weights=weights, sigma=sigma)
    smoother, search, errors = in_days(labels, smoother, search, errors)
    smoother, tuning = read_options(smoother, criterion, search, df, shared)
    rows = read_observations(x, y, smoother, weights, sigma)
    if errors is not None:
        check_errors(errors, smoother, tuning)
        rows = jax.tree.map(sharded.gathered, rows)
    if isinstance(errors, Robust) and rows.y.ndim == 1:
        # On too coarse a basis a real peak would be set aside, and then nothing would ask for a finer one.
        smoother, _ = grown(partial(_fit_rows, rows, tuning, None, labels), smoother)
    _, result = grown(partial(_fit_rows, rows, tuning, errors, labels), smoother)
    require_a_fit(result.status, result.problem)
    warn(result.status, message=partial(advise, result))
    return result


def _fit_rows(
    rows: Observations, tuning: Tuning, errors: AR1 | Robust | None, labels: Labels, smoother: Smoother
) -> Fit:
    notes = Notes()
    if isinstance(errors, Robust):
        rows, notes = set_outliers_aside(rows, smoother, tuning)
    totals_only = errors is None and not tuning.criterion.reads_rows
    problem, layout, each_search = build_problem(rows, smoother, tuning.search, totals_only)
    check_batch(problem.status.shape, smoother, tuning)
    if isinstance(errors, AR1):
        problem, notes = with_correlation(problem, each_search, errors)
    if tuning.method.shared:
        [(problem, choice)] = choose_shared([problem], _placed(tuning.search, problem), tuning.criterion)
    else:
        choice = core.choose(problem, _placed(each_search, problem), tuning.criterion)
    if notes.settled is not None:
        unsettled = flag(~notes.settled, Status.NOT_CONVERGED)
        choice = choice._replace(status=jnp.maximum(choice.status, unsettled))
    return Fit(
        problem=problem, choice=choice, layout=layout, method=tuning.method, notes=notes, labels=labels
    )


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
    labels, x, y, (weights, sigma) = read_labelled(x, y, smoother, weights=weights, sigma=sigma)
    smoother = arrays.read_smoother(in_days(labels, smoother)[0])
    problem, _, _ = build_problem(read_observations(x, y, smoother, weights, sigma), smoother, Scan())
    require_a_fit(problem.status, problem)
    warn(problem.status)
    return problem


def _placed(search: Search, problem: Problem) -> Search:
    """The search, told how its grid is spread, unless the data already keep the devices busy."""
    if not isinstance(search, Grid) or problem.design.curve_split or problem.design.row_split:
        return search
    return dataclasses.replace(search, split=sharded.split_of(search.values, -1 - len(problem.value_shape)))
