"""From the `errors` of `fit` to an error model."""

from collections.abc import Sequence
from typing import Any

from jaxsmooth.errors.ar1 import AR1
from jaxsmooth.errors.combined import RobustAR1
from jaxsmooth.errors.default import Default
from jaxsmooth.errors.model import ErrorModel, Independent
from jaxsmooth.errors.robust import Robust
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline

Errors = ErrorModel | Sequence[ErrorModel] | None


def listed(errors: Any) -> list:
    return list(errors) if isinstance(errors, list | tuple) else [errors]


def read_errors(errors: Any, smoother: Smoother, untouched: bool) -> ErrorModel:
    """`untouched` says that no option of the tuning was given."""
    if errors is None:
        is_default = untouched and isinstance(smoother, SmoothingSpline) and smoother.value is None
        return Default() if is_default else Independent()
    models = listed(errors)
    if len(models) == 1 and isinstance(models[0], ErrorModel):
        return models[0]
    if len(models) == 2 and {type(model) for model in models} == {AR1, Robust}:
        return RobustAR1(errors=next(model for model in models if isinstance(model, AR1)))
    raise TypeError(
        "`errors` must be jaxsmooth.Independent(), AR1(), Robust() or the list [AR1(), Robust()], "
        f"not {errors!r}."
    )


def series_labels(errors: Any) -> Any:
    """The `by` of any AR1, as the user gave it."""
    return next((model.by for model in listed(errors) if isinstance(model, AR1)), None)
