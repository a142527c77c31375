"""Models of the errors, for `fit(…, errors=)`."""

from typing import Any, NamedTuple

from jaxsmooth.checks import require_count
from jaxsmooth.trees import pytree, static, traced


@pytree
class AR1:
    """Errors with the correlation ρ^|Δx|, for a penalised smoother. Gaps and uneven spacing are allowed.

    Attributes:
        rho: ρ in [0, 1), the correlation one unit of x apart, or None to have it chosen by REML.
        length: The same thing as a distance, −1/log ρ. Use it where one unit of x spans so many rows
            that ρ underflows. `fit.errors` has both.
        column: For a matrix x, the column that orders the rows. Without one, the rows of a
            `Penalized` basis count as one unit apart.
    """

    rho: Any = traced(default=None, ndim=0, kw_only=False)
    length: Any = traced(default=None, ndim=0, unit="length")
    column: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.column is not None:
            require_count(self.column, "column", 0)

    def __repr__(self) -> str:
        given = [f"{name}={value}" for name, value in vars(self).items() if value is not None]
        return f"AR1({', '.join(given)})"


@pytree
class Robust:
    """Errors with outliers, for any smoother.

    A row keeps its whole weight while its residual is within 2.5 robust s.d., and has none beyond 5.
    The weights, the scale and the amount of smoothing are found together.
    """

    def __repr__(self) -> str:
        return "Robust()"


class Notes(NamedTuple):
    """What a fit learned about its errors."""

    errors: AR1 | Robust | None = None
    reml_gain: Any = None
    kept: Any = None  # (n,): the share of its weight that each of the caller's rows kept
    settled: Any = None  # whether those shares stopped changing
