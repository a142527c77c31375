"""Why a fit failed or deserves a second look, as a code that survives `jit` and `vmap`."""

from enum import IntEnum
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

FIRST_FAILURE = 10


class Status(IntEnum):
    """The codes in `fit.status`. From 10 on, the fit has failed and its results are NaN.

    Where several apply, the largest is reported: it lies nearest to the root cause.
    """

    OK = 0
    BASIS_TOO_SMALL = 1
    NOT_CONVERGED = 2
    NO_FINITE_SCORE = 3
    MANY_SET_ASIDE = 4
    NO_NOISE = 5
    SEPARATED = 6
    NAN_SCORE = FIRST_FAILURE
    DF_UNREACHABLE = 11
    UNDETERMINED = 12
    BAD_KNOTS = 13
    BAD_BOUNDS = 14
    BAD_PERIOD = 15
    TOO_FEW_X = 16
    BAD_RANK = 17
    BAD_PENALTY = 18
    BAD_VALUE = 19
    BAD_WEIGHTS = 20
    INFINITE_DATA = 21
    TIED_X = 22
    BAD_RHO = 23
    BAD_CODES = 24
    ACROSS_LEVELS = 25
    UNKNOWN_VARIANCE = 26
    NO_MODE = 27
    BAD_RESPONSE = 28
    BAD_PARAMETER = 29
    SPAN_TOO_SMALL = 30

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The fit succeeded.",
    Status.BASIS_TOO_SMALL: (
        "The residuals are correlated along x, so the basis is too coarse or the errors are correlated. "
        "Raise `knots`, or pass errors=AR1()."
    ),
    Status.NOT_CONVERGED: "An iteration stopped before it settled. Print the fit for a remedy.",
    Status.NO_FINITE_SCORE: (
        "The criterion is infinite at every value tried, so the smoothest fit was taken. "
        "Use more data or another `criterion`."
    ),
    Status.MANY_SET_ASIDE: (
        "Robust() set aside over 15% of the rows. Look at them in fit.plot(). If they are real, as a second "
        "group or wet days would be, leave `errors` out."
    ),
    Status.NO_NOISE: (
        "The random effects leave next to no noise, so their variance, the bands and the tests are wrong. "
        "If y is constant within each level, fit one row for each. Otherwise make the factor unpenalised."
    ),
    Status.SEPARATED: (
        "Some rows are fitted perfectly: y is all 0 or all 1 in them, or the curve separates the 0s from the "
        "rest. Their predictor would be infinite, so its size, errors and tests mean nothing. Add events, "
        "merge levels, or make such a factor a random term."
    ),
    Status.NO_MODE: (
        "The penalised likelihood has no finite maximum that Newton's method could reach. Check the "
        "`offset`, which is on the link's scale, and any `log_density` of your own, or give a larger `lam`."
    ),
    Status.BAD_RESPONSE: "`y` has a value that its `family` does not admit. Correct it, or set it to NaN.",
    Status.BAD_PARAMETER: "A parameter of the `family` is out of its range. Correct it.",
    Status.SPAN_TOO_SMALL: (
        "`span` is too small for `degree`: a window must give weight to degree + 1 distinct x, and its "
        "farthest row gets none. Raise `span`, or lower `degree`. "
        "Even a span of 1 needs degree + 2 distinct x."
    ),
    Status.NAN_SCORE: "The `criterion` is NaN at every value tried. Make it return a number.",
    Status.DF_UNREACHABLE: "No fit has this `df`. Ask for one within the smoother's limits.",
    Status.UNDETERMINED: (
        "The data do not determine the unpenalised part of the fit: `x` has too few distinct values, "
        "or collinear columns. Add data, drop a column, or lower `degree` or the penalty's `order`."
    ),
    Status.BAD_KNOTS: (
        "`knots` must be finite, ascending and inside `bounds`, which default to the range of x. "
        "Sort them, drop those outside, or widen `bounds`."
    ),
    Status.BAD_BOUNDS: "`bounds` must be two finite numbers, the lower first.",
    Status.BAD_PERIOD: "`period` must be positive and finite, and any `bounds` must lie one period apart.",
    Status.TOO_FEW_X: (
        "`x` has too few distinct values with a known y and a positive weight to define a curve. "
        "Add data at other x."
    ),
    Status.BAD_RANK: "`rank` is not the rank of `penalty`. Correct it, or leave it out to have it estimated.",
    Status.BAD_PENALTY: "`penalty` must be finite, symmetric and positive semi-definite. Build it as EᵀE.",
    Status.BAD_VALUE: "A smoothing parameter is NaN or out of range. Give a valid one, or None to tune it.",
    Status.TIED_X: "Under AR1 with no `floor`, rows at one time have the same error. Leave `floor` out.",
    Status.BAD_RHO: "A setting of `errors`, such as `rho`, is out of range. Correct it, or leave it out.",
    Status.BAD_CODES: "A factor's column must hold whole numbers from 0 to `levels` − 1. Code it so.",
    Status.ACROSS_LEVELS: (
        "With this many random effects, only errors within one level can be correlated. "
        "Give that factor's column to AR1 as `by`."
    ),
    Status.UNKNOWN_VARIANCE: (
        "The data say nothing of a random term's variance: it has one level, or one row in each, or is "
        "collinear with the unpenalised terms. Drop it, or give its `lam`."
    ),
    Status.BAD_WEIGHTS: "`weights` must be finite and not negative. Give a row weight 0 to leave it out.",
    Status.INFINITE_DATA: (
        "`x` and `y` must not be infinite, nor any `offset`. Use NaN or weight 0 to leave a row out."
    ),
}


def flag(condition: ArrayLike, status: Status) -> Array:
    """`status` where the condition holds, and OK elsewhere."""
    return jnp.where(condition, np.int32(status), np.int32(Status.OK))


def worst(*statuses: ArrayLike) -> Array:
    return reduce(jnp.maximum, statuses)  # type: ignore[return-value]
