"""From the options of `fit` to a search and a criterion."""

from collections.abc import Callable
from typing import Any

from jaxsmooth.core.tuning import SharedTuning, Tuning
from jaxsmooth.inputs import arrays
from jaxsmooth.seam import Smoother
from jaxsmooth.search import Descent, Grid, Method, Newton, Scan, Search, criteria
from jaxsmooth.search.criteria import CRITERIA, Criterion, UserCriterion
from jaxsmooth.search.steps import NearestDf, ScanSteps
from jaxsmooth.search.target import Given, TargetDf
from jaxsmooth.support.checks import require_name
from jaxsmooth.support.programs import as_partial
from jaxsmooth.trees import map_fields


def read_options(smoother: Any, search: Any, criterion: Any, df: Any, shared: Any) -> tuple[Smoother, Tuning]:
    """The checked smoother, and how to find its value."""
    smoother = arrays.read_smoother(smoother)
    smoother = arrays.make_room(smoother, search.values if isinstance(search, Grid) else smoother.value)
    search = _read_search(smoother, criterion, search, df)
    key, criterion = read_criterion(criterion, smoother)
    name = criterion.name if search.by_criterion else None
    method = Method(name, name and key, isinstance(search, Descent), df is not None, bool(shared))
    return smoother, (SharedTuning if shared else Tuning)(search=search, criterion=criterion, method=method)


def map_search(function: Callable[[str, Any, int], Any], smoother: Smoother, search: Search) -> Search:
    """`map_fields` over a search, whose arrays hold values of the smoother's tuned parameter."""

    def visit(name: str, array: Any, own: int) -> Any:
        return function(smoother.tuned if name == "value" else name, array, own + len(smoother.value_shape))

    return map_fields(visit, search)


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
        return (NearestDf if smoother.stepwise else TargetDf)(df=arrays.as_setting(df, "df"))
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
            raise ValueError(f"`{name}` has shape {values.shape}. Give Grid a list of `{smoother.tuned}`.")
        return values.copy()

    return map_fields(read, search)


def read_criterion(criterion: Any, smoother: Smoother) -> tuple[str | None, Criterion]:
    """Its key in `CRITERIA`, or None for the user's own function, and the criterion."""
    if criterion is None:
        criterion = "reml" if smoother.penalized else "aicc"
    if callable(criterion):
        name = getattr(getattr(criterion, "func", criterion), "__name__", "a function")
        # A public score, such as js.gcv, wraps the criterion of the same name.
        if getattr(criterion, "__wrapped__", criterion) is not getattr(criteria, name, None):
            return None, UserCriterion(name=name, score=as_partial(criterion))
        criterion = name
    if criterion == "gcv_taylor":
        raise ValueError('"gcv_taylor" falls to 0 at interpolation, so it cannot select. Use "gcv".')
    require_name(criterion, "criterion", CRITERIA)
    return criterion, CRITERIA[criterion]
