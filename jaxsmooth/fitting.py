"""The two verbs: `fit` and `prepare`."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsmooth import core, scores
from jaxsmooth.checks import require_name, require_x64
from jaxsmooth.criteria import CRITERIA, Criterion, Score
from jaxsmooth.errors import AR1, Notes, Robust
from jaxsmooth.inputs import arrays, sharded
from jaxsmooth.inputs.data import Layout, arrange, check_rows
from jaxsmooth.inputs.errors import read_length, read_sigma, read_times
from jaxsmooth.inputs.labels import in_days, read_labelled
from jaxsmooth.pooling import choose_shared
from jaxsmooth.result import Fit
from jaxsmooth.robust import kept_shares
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Descent, Given, Grid, NearestDf, Newton, Scan, ScanSteps, Search, TargetDf
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.spread import build_from_rows
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.trees import map_fields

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
    smoother, plan, chosen, method = read_options(smoother, criterion, search, df)
    if shared:
        require_one_curve("shared=True gives all the curves one value", smoother.with_value(None), plan, True)
    known, notes = sigma is not None, Notes()
    weights = read_sigma(sigma, weights, x)
    if errors is not None:
        _check_errors(errors, smoother, chosen, shared)
        x, y, weights = map(sharded.gathered, (x, y, weights))
    problem, layout, mapped = _prepare(
        x, y, smoother, weights, plan, known, errors is None and not chosen.reads_rows
    )
    if isinstance(errors, Robust):
        report(problem.status, problem)
        weights, notes = _set_outliers_aside(x, y, smoother, weights, plan, chosen, problem)
        problem, layout, mapped = _prepare(x, y, smoother, weights, plan, known)
    elif isinstance(errors, AR1):
        problem, notes = _correlate(problem, mapped, errors)
    if shared and problem.status.ndim:
        ((problem, choice),), method = (
            choose_shared([problem], _placed(plan, problem), chosen),
            f"{method}, shared",
        )
    else:
        choice = core.choose(problem, _placed(mapped, problem), chosen)
    report(choice.status, problem)
    return Fit(problem=problem, choice=choice, layout=layout, method=method, notes=notes, labels=labels)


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
    smoother, _, _ = in_days(labels, smoother)
    problem, _, _ = _prepare(
        x, y, arrays.read_smoother(smoother), read_sigma(sigma, weights, x), Scan(), sigma is not None
    )
    report(problem.status, problem)
    return problem


def read_options(
    smoother: Any, criterion: Any, search: Any, df: Any
) -> tuple[Smoother, Search, Criterion, str]:
    """The checked smoother, how to find its value and by what score, and those two in words."""
    smoother = arrays.read_smoother(smoother)
    smoother = arrays.make_room(smoother, search.values if isinstance(search, Grid) else smoother.value)
    plan = _read_search(smoother, criterion, search, df)
    name, chosen = read_criterion(criterion, smoother)
    methods = {Given: "given", TargetDf: "set by df", NearestDf: "set by df"}
    return (
        smoother,
        plan,
        chosen,
        methods.get(type(plan), f"chosen by {'descent on ' * isinstance(plan, Descent)}{name}"),
    )


def require_one_curve(
    reason: str, smoother: Smoother, search: Search | None = None, search_only: bool = False
) -> None:
    """Raise if a setting has batch axes."""

    def check(name: str, array: Any, own: int) -> Any:
        if array.ndim > own:
            name = smoother.tuned if name == "value" else name
            raise ValueError(f"{reason}, but `{name}` has shape {array.shape}. Drop its batch axes.")
        return array

    if not search_only:
        map_fields(check, smoother.with_value(None))
    if search is not None:
        map_fields(lambda name, array, own: check(name, array, own + len(smoother.value_shape)), search)


def _placed(search: Search, problem: Problem) -> Search:
    """The search, told how its grid is spread, unless the data already keep the devices busy."""
    if not isinstance(search, Grid) or problem.design.curve_split or problem.design.row_split:
        return search
    return dataclasses.replace(search, split=sharded.split_of(search.values, -1 - len(problem.value_shape)))


def _check_errors(errors: Any, smoother: Smoother, criterion: Criterion, shared: bool) -> None:
    if not isinstance(errors, AR1 | Robust):
        raise TypeError(f"`errors` must be jaxsmooth.AR1() or jaxsmooth.Robust(), not {errors!r}.")
    if shared:
        raise ValueError(
            "`errors` models each curve on its own. Leave out `shared`, and give the common value."
        )
    if isinstance(errors, AR1) and not smoother.penalized:
        raise ValueError(f"AR1 needs a penalised smoother, not {type(smoother).__name__}. Use PSpline().")
    if isinstance(errors, AR1) and criterion is not CRITERIA["reml"]:
        raise ValueError("Only REML can compare correlations, so AR1 needs it. Leave `criterion` out.")


def _correlate(problem: Problem, search: Search, errors: AR1) -> tuple[Problem, Notes]:
    length, shape = read_length(errors), problem.status.shape
    if length is not None:
        if arrays.batch_shape({"y": shape, "rho": length.shape}) != shape:
            raise ValueError(
                f"`rho` has shape {length.shape}. Give one number, or one for each curve: {shape}."
            )
        length = arrays.as_batch(length, 0, len(shape))
    problem, (length, gain) = core.correlate(problem, search, *read_times(errors, problem), length)
    return problem, Notes(AR1(jnp.exp(-1 / length), length=length, column=errors.column), reml_gain=gain)


def _set_outliers_aside(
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
        problem, layout, search = _prepare(x, y, smoother, weights, search, known)
        fit = Fit(problem=problem, choice=core.choose(problem, search, criterion), layout=layout, method="")
        return fit.residuals, fit.leverage

    return kept_shares(refit, weights, 1.0 if known else 0.0, x, y, smoother, search)


def _prepare(
    x: Any,
    y: Any,
    smoother: Smoother,
    weights: Any,
    search: Search,
    known_scale: bool,
    totals_only: bool = False,
) -> tuple[Problem, Layout, Search]:
    problem, layout, search = _build(x, y, smoother, weights, search, totals_only)
    if known_scale:
        problem = dataclasses.replace(problem, design=dataclasses.replace(problem.design, known_scale=True))
    return problem, layout, search


def _build(
    x: Any, y: Any, smoother: Smoother, weights: Any, search: Search, totals_only: bool
) -> tuple[Problem, Layout, Search]:
    require_x64()
    x = arrays.read_x(x, smoother)
    y = arrays.read_rows(y, "y", len(x))
    shapes = {"y": y.shape[:-1]}
    if weights is not None:
        weights = arrays.read_rows(weights, "weights", len(x))
        shapes["weights"] = weights.shape[:-1]

    def note_shape(name: str, array: Any, own: int) -> Any:
        shapes[smoother.tuned if name == "value" else name] = array.shape[: array.ndim - own]
        return array

    def map_arrays(function: Callable[[str, Any, int], Any]) -> tuple[Smoother, Search]:
        extra = len(smoother.value_shape)  # a search's arrays hold values, with those values' axes
        return (
            map_fields(function, smoother.with_value(None)),
            map_fields(lambda name, array, own: function(name, array, own + extra), search),
        )

    records = map_arrays(note_shape)
    shape = arrays.batch_shape(shapes)
    if shape:
        records = map_arrays(lambda _, array, own: arrays.as_batch(array, own, len(shape)))
    given = [array for array in (y, weights) if array is not None]
    settings = [leaf for leaf in jax.tree.leaves(records) if shape and len(leaf) > 1]
    curves = sharded.first_split(
        *((array, 0) for array in [a for a in given if a.ndim > len(shape) > 0] + settings)
    )
    rows = sharded.first_split((x, 0), *((array, -1) for array in given if not arrays.is_traced(array)))
    if rows and not curves and records[0].is_outlined:
        check_rows(x, y, weights)
        problem, layout = build_from_rows(records[0], x, y, weights, shape, rows)
        return problem, layout, records[1]
    x = sharded.gathered(x)
    if not curves:
        y, weights = sharded.gathered(y), sharded.gathered(weights)
    data, layout = arrange(x, y, weights, smoother, len(shape))
    if curves:
        data = data._replace(design=dataclasses.replace(sharded.agreed(data.design), curve_split=curves))
    may_agree = arrays.is_traced(data) and y.size > len(x) and not shapes.get("weights")
    if not arrays.stays_on_device(data) and data.y.size > 2**14:
        data = jax.device_put(data)  # small arrays travel faster as plain arguments
    return core.build(records[0], data, shape, may_agree, totals_only), layout, records[1]


def _read_search(smoother: Smoother, criterion: Any, search: Any, df: Any) -> Search:
    options = {"criterion": criterion, "search": search, "df": df}
    given = [f"`{name}`" for name, option in options.items() if option is not None]
    if smoother.value is not None:
        if given:
            raise ValueError(
                f"`{smoother.tuned}` is given, so nothing is tuned and {' and '.join(given)} would be "
                "ignored. Leave out one or the other."
            )
        return Given(value=arrays.read_value(smoother.value, smoother))
    if df is not None:
        if len(given) > 1:
            raise ValueError(f"`df` fixes `{smoother.tuned}`, so {given[0]} would be ignored. Leave one out.")
        if smoother.value_shape:
            raise ValueError(
                f"One `df` cannot fix the λ of each penalty of {type(smoother).__name__}. "
                "Give `lam`, or leave `df` out to have them chosen."
            )
        return (NearestDf if smoother.stepwise else TargetDf)(df=arrays.as_floats(df, "df").copy())
    if search is None:
        return ScanSteps() if smoother.stepwise else Newton() if smoother.value_shape else Scan()
    if isinstance(search, Descent) and smoother.stepwise:
        raise ValueError(
            f"The score of {smoother!r} is a step function of `{smoother.tuned}`, so Descent has no slope to "
            "follow. Leave `search` out, or use Grid."
        )
    if not isinstance(search, Search):
        raise TypeError(f"`search` must be jaxsmooth.Grid(values) or jaxsmooth.Descent(…), not {search!r}.")

    def read(name: str, values: Any, ndim: int) -> Any:
        values = arrays.read_value(values, smoother, name)
        if ndim and (values.ndim != ndim + len(smoother.value_shape) or values.size == 0):
            raise ValueError(
                f"`{name}` has shape {values.shape}. Give Grid a list of values of `{smoother.tuned}`."
            )
        return values.copy()

    return map_fields(read, search)


def read_criterion(criterion: Any, smoother: Smoother) -> tuple[str, Criterion]:
    if criterion is None:
        criterion = "reml" if smoother.penalized else "aicc"
    if callable(criterion):
        name = getattr(criterion, "__name__", "a function")
        if criterion is not getattr(scores, name, None):
            return name, Criterion(criterion)
        criterion = name
    if criterion == "gcv_taylor":
        raise ValueError(
            '"gcv_taylor" falls to 0 at interpolation, so it cannot select. Use criterion="gcv".'
        )
    require_name(criterion, "criterion", CRITERIA)
    return criterion.upper().replace("AICC", "AICc"), CRITERIA[criterion]


def report(status: jax.Array, problem: Problem) -> None:
    """Raise if no curve has a fit, and warn of anything less."""
    if arrays.is_traced(status):
        return
    codes = np.asarray(sharded.everywhere(status))
    if not codes.any():
        return
    if codes.min() >= FIRST_FAILURE:
        cause = Status(codes.flat[0])
        first = jax.tree.map(lambda leaf: leaf[(0,) * codes.ndim], problem)
        detail = first.explain(cause)
        if cause == Status.DF_UNREACHABLE:
            detail = " Those are {:g} and {:g}.".format(*first.df_limits())
        raise ValueError(cause.message + detail)
    for code in np.unique(codes[codes > 0]):
        curves = np.argwhere(codes == code)
        outcome = "gave NaN" if code >= FIRST_FAILURE else "need a look"
        where = f"{len(curves)} of {codes.size} curves {outcome}, first {curves[0].tolist()}. " * bool(
            codes.ndim
        )
        warnings.warn(where + Status(code).message, stacklevel=3)
