"""A fit's terms, tables and figures. Their modules need `Fit`, so each is imported when it is asked for."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from jax.typing import ArrayLike

from jaxsmooth.search.criteria import Score
from jaxsmooth.support.progress import task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxsmooth.results.summary import Summary


class Views:
    """Every plot draws on `ax`, or on a new figure, and returns the axes."""

    _is_chart: Any = False  # whether its curves belong in one figure, over one set of data

    @property
    def terms(self: Any) -> tuple:
        """The `Fit` of each term of an additive model, by position or by name, as in `terms["s(age)"]`."""
        from jaxsmooth.results.terms import terms_of

        return terms_of(self._linear)

    def _without(self: Any, exclude: Any) -> Any:
        if exclude is None:
            return self
        from jaxsmooth.results.terms import without

        return without(self, exclude)

    def _excluding(self: Any, exclude: Any) -> tuple:
        from jaxsmooth.results.terms import excluding

        return excluding(self, exclude)

    def summary(self: Any) -> "Summary":
        """The coefficients, the tests and the variance components of an additive model."""
        from jaxsmooth.results.summary import summarize

        return summarize(self)

    @cached_property
    def _estimates(self: Any) -> tuple:
        """Found once, for a summary and every panel."""
        from jaxsmooth.results.summary import estimates_of

        return estimates_of(self)

    def to_frame(
        self: Any,
        x_new: Any = None,
        deriv: int = 0,
        level: float = 0.95,
        kind: str = "pointwise",
        *,
        exclude: Any = None,
        scale: str = "response",
        offset: Any = None,
    ) -> Any:
        """A pandas frame of x, `estimate`, `se`, `lower` and `upper`, by default at the data's own x.

        A batch comes in long form, with a `curve` column. The arguments are those of `band`. The band
        allows for bias and changing noise, which `se` does not, so it is not estimate ± 1.96 se.
        """
        from jaxsmooth.results.tables import fit_frame

        return fit_frame(self._asked(exclude, scale, offset), x_new, (deriv, level, kind))

    def difference(
        self: Any,
        x_a: Any,
        x_b: Any,
        *,
        level: float = 0.95,
        kind: str = "pointwise",
        exclude: Any = None,
        scale: str = "response",
    ) -> Any:
        """An additive model or a term at some points, less itself at as many others, or at one other.

        It is a pandas frame of `estimate`, `se`, `lower` and `upper`. The options are those of `band`.
        Under a family, `scale="link"` gives the log of a ratio of rates or of odds.
        """
        from jaxsmooth.results.tables import difference_frame

        return difference_frame(self, x_a, x_b, level, kind, exclude, scale)

    def plot(
        self: Any,
        ax: Any = None,
        *,
        deriv: int = 0,
        level: float = 0.95,
        kind: str | None = "pointwise",
        residuals: bool | None = None,
        rug: bool | None = None,
        scale: str = "response",
        **style: Any,
    ) -> Any:
        """The data, the curve and its band, or a derivative and its band.

        Several quantiles make a chart. A surface is drawn as contours.
        An additive model takes axes for each term, or one for y against ŷ.

        Args:
            ax: The axes to draw on.
            deriv: The order of the derivative.
            level: The coverage of the band.
            kind: That of `band`, or None to draw none.
            residuals: Whether to draw the data, or for a term its partial residuals. By default
                they are drawn unless the fit has a formula.
            rug: Whether to mark each x along the axis. By default a formula's panels do.
            scale: As for `predict`. The terms of an additive model are always on the link's scale.
            **style: For Matplotlib's lines, with a list where several curves share a panel. `cmap`,
                `levels`, `norm`, `vmin` and `vmax` are for contours.
        """
        from jaxsmooth.results.plot.axes import Options
        from jaxsmooth.results.plot.terms import draw_fit

        has_formula = self.labels.encoder is not None and not self._is_chart
        residuals = not has_formula if residuals is None else residuals
        rug = has_formula if rug is None else rug
        with task("plotting"):
            return draw_fit(self._asked(scale=scale), ax, Options(deriv, level, kind, residuals, rug, style))

    def plot_criterion(
        self: Any, ax: "Axes | None" = None, *, against: str = "value", criterion: str | Score | None = None
    ) -> "Axes":
        """The criterion against the tuned `"value"` or `"df"`, with the choice and any descent marked.

        By default it is the one that chose the fit. With several λ, each is varied while the rest stay.
        """
        from jaxsmooth.results.plot.tuning import draw_criterion

        return draw_criterion(self, ax, against, criterion)

    def plot_residuals(self: Any, ax: Any = None, *, kind: str | None = None) -> Any:
        """Standardised residuals: against `"x"` or `"fitted"`, as a normal `"qq"` plot, or their `"acf"`.

        With no `kind` it draws all four, or the first if `ax` is a single one.
        """
        from jaxsmooth.results.plot.residuals import draw_residuals

        return draw_residuals(self, ax, kind)

    def plot_matrix(self: Any, ax: "Axes | None" = None) -> "Axes":
        """L as an image, with its rows and columns in order of x."""
        from jaxsmooth.results.plot.matrix import draw_matrix

        return draw_matrix(self, ax)

    def plot_rows(self: Any, ax: "Axes | None" = None, *, at: ArrayLike | None = None) -> "Axes":
        """The weight lᵢ(x) of each observation in the estimate `at` a few points: the equivalent kernels."""
        from jaxsmooth.results.plot.matrix import draw_rows

        return draw_rows(self, ax, at)
