"""From the `errors` and the `family` of `fit` to an error model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsmooth.errors.ar1 import AR1
from jaxsmooth.errors.combined import RobustAR1
from jaxsmooth.errors.default import Default
from jaxsmooth.errors.families import DefaultUnderFamily, UnderFamily
from jaxsmooth.errors.model import ErrorModel, Independent
from jaxsmooth.errors.quantiles import UnderQuantile
from jaxsmooth.errors.robust import Robust
from jaxsmooth.families.dispersion import has_fixed_variance
from jaxsmooth.families.family import Family
from jaxsmooth.families.quantile import Quantile
from jaxsmooth.families.standard import FAMILIES
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.support.checks import require_name

Errors = ErrorModel | Sequence[ErrorModel] | None


def listed(errors: Any) -> list:
    return list(errors) if isinstance(errors, list | tuple) else [errors]


def read_family(family: Any) -> Family | None:
    """None stands for the Gaussian."""
    if isinstance(family, str):
        require_name(family, "family", ("gaussian", *FAMILIES))
        return FAMILIES[family]() if family in FAMILIES else None
    if not isinstance(family, Family | None):
        raise TypeError(
            f'`family` must be a name such as "poisson", or an instance such as Poisson(), not {family!r}.'
        )
    return family


def require_one_level(family: Any) -> None:
    """For a caller whose results have no room for an axis of levels."""
    if isinstance(family, Quantile) and np.ndim(family.level):
        raise ValueError("Only fit and gam take a list of levels. Give Quantile one level at a time here.")


def read_errors(errors: Any, family: Any, offset: Any, smoother: Smoother, untouched: bool) -> ErrorModel:
    """`untouched` says that no option of the tuning was given."""
    is_default = (
        errors is None and untouched and isinstance(smoother, SmoothingSpline) and smoother.value is None
    )
    if (family := read_family(family)) is not None:
        if not isinstance(errors, Independent | None):
            raise ValueError(
                f"A `family` describes independent errors, so it cannot take {errors!r:.40}. Leave one "
                'out. For wild counts use family="negative_binomial", and for subjects a random term.'
            )
        if isinstance(family, Quantile):
            pilot = Default() if errors is None and isinstance(smoother, SmoothingSpline) else Independent()
            return UnderQuantile(family=family, offset=offset, pilot=pilot)
        is_guarded = is_default and has_fixed_variance(family)
        return (DefaultUnderFamily if is_guarded else UnderFamily)(family=family, offset=offset)
    if offset is not None:
        raise ValueError("`offset` needs a `family`. For Gaussian errors, subtract it from y.")
    if errors is None:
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
