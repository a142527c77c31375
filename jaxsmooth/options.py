"""From the options of `fit` to a search and a criterion."""

from typing import Any

from jaxsmooth import scores
from jaxsmooth.checks import require_name
from jaxsmooth.criteria import CRITERIA, Criterion
from jaxsmooth.errors import AR1, Robust
from jaxsmooth.inputs import arrays
from jaxsmooth.seam import Smoother
from jaxsmooth.search import Descent, Given, Grid, NearestDf, Newton, Scan, ScanSteps, Search, TargetDf
from jaxsmooth.trees import map_fields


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


def check_errors(errors: Any, smoother: Smoother, criterion: Criterion, shared: bool) -> None:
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
