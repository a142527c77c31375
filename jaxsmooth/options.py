"""From the options of `fit` to a search and a criterion."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxsmooth import scores
from jaxsmooth.checks import require_name, require_result_size
from jaxsmooth.criteria import CRITERIA, Criterion, UserCriterion
from jaxsmooth.errors import AR1, Robust
from jaxsmooth.inputs import arrays
from jaxsmooth.programs import as_partial
from jaxsmooth.seam import Smoother
from jaxsmooth.search import (
    Descent,
    Given,
    Grid,
    Method,
    NearestDf,
    Newton,
    Scan,
    ScanSteps,
    Search,
    TargetDf,
)
from jaxsmooth.trees import map_fields, pytree, static


@pytree
class Tuning:
    search: Search
    criterion: Criterion
    method: Method = static()


def read_options(
    smoother: Any, criterion: Any, search: Any, df: Any, shared: bool = False
) -> tuple[Smoother, Tuning]:
    """The checked smoother, and how to find its value."""
    smoother = arrays.read_smoother(smoother)
    smoother = arrays.make_room(smoother, search.values if isinstance(search, Grid) else smoother.value)
    search = _read_search(smoother, criterion, search, df)
    if shared:
        _map_search(partial(_refuse_batch, "shared=True gives all the curves one value"), smoother, search)
    key, criterion = read_criterion(criterion, smoother)
    name = criterion.name if search.by_criterion else None
    method = Method(name, name and key, isinstance(search, Descent), df is not None, bool(shared))
    return smoother, Tuning(search=search, criterion=criterion, method=method)


def map_settings(
    function: Callable[[str, Any, int], Any], smoother: Smoother, search: Search
) -> tuple[Smoother, Search]:
    """`map_fields` over the smoother, with its value left open, and over the search, which holds values."""
    return map_fields(function, smoother.with_value(None)), _map_search(function, smoother, search)


def _map_search(function: Callable[[str, Any, int], Any], smoother: Smoother, search: Search) -> Search:
    def visit(name: str, array: Any, own: int) -> Any:
        return function(smoother.tuned if name == "value" else name, array, own + len(smoother.value_shape))

    return map_fields(visit, search)


def require_one_curve(reason: str, smoother: Smoother, search: Search) -> None:
    """Raise if a setting has batch axes."""
    map_settings(partial(_refuse_batch, reason), smoother, search)


def check_batch(shape: tuple[int, ...], smoother: Smoother, tuning: Tuning) -> None:
    """Raise unless the options suit a batch of this shape."""
    if tuning.method.shared and not shape:
        raise ValueError(
            "`shared` would be ignored, since this is one curve. Leave it out, or give all the curves to one "
            "call, as y of shape (curves, n) or through fit_groups. Under vmap each call sees only one."
        )
    remedy = "Use a shorter search, or fit a part of the curves at a time."
    searches = 1 if tuning.method.shared else math.prod(shape)
    require_result_size(remedy, curves=searches, values=tuning.search.path_length(smoother))


def _refuse_batch(reason: str, name: str, array: Any, own: int) -> Any:
    if array.ndim > own:
        raise ValueError(f"{reason}, but `{name}` has shape {array.shape}. Drop its batch axes.")
    return array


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


def read_criterion(criterion: Any, smoother: Smoother) -> tuple[str | None, Criterion]:
    """Its key in `CRITERIA`, or None for the user's own function, and the criterion."""
    if criterion is None:
        criterion = "reml" if smoother.penalized else "aicc"
    if callable(criterion):
        name = getattr(getattr(criterion, "func", criterion), "__name__", "a function")
        if criterion is not getattr(scores, name, None):
            return None, UserCriterion(name=name, score=as_partial(criterion))
        criterion = name
    if criterion == "gcv_taylor":
        raise ValueError(
            '"gcv_taylor" falls to 0 at interpolation, so it cannot select. Use criterion="gcv".'
        )
    require_name(criterion, "criterion", CRITERIA)
    return criterion, CRITERIA[criterion]


def check_errors(errors: Any, smoother: Smoother, tuning: Tuning) -> None:
    if not isinstance(errors, AR1 | Robust):
        raise TypeError(f"`errors` must be jaxsmooth.AR1() or jaxsmooth.Robust(), not {errors!r}.")
    if tuning.method.shared:
        raise ValueError(
            "`errors` models each curve on its own. Leave out `shared`, and give the common value."
        )
    if isinstance(errors, AR1) and not smoother.penalized:
        raise ValueError(f"AR1 needs a penalised smoother, not {type(smoother).__name__}. Use PSpline().")
    if isinstance(errors, AR1) and tuning.criterion is not CRITERIA["reml"]:
        raise ValueError("Only REML can compare correlations, so AR1 needs it. Leave `criterion` out.")
