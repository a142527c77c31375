"""A fit at new points: its curve, errors, bands and draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.inference import bands
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.frames import read_new_x
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.points import check_deriv, read_new_weights, read_points
from jaxsmooth.results.inverse import Inverse, inverse
from jaxsmooth.smoothers.shapes import signs_of
from jaxsmooth.support import checks
from jaxsmooth.support.hardware import following


class Predictions:
    def _numbers(self: Any, x_new: Any) -> Any:
        return read_new_x(following(x_new, self.status), self.labels, self._own_smoother.x_ndim == 2)

    def _asked(self: Any, exclude: Any = None, scale: str = "response", offset: Any = None) -> Any:
        """The fit whose curve is the one asked for. With Gaussian errors the two scales are one."""
        checks.require_name(scale, "scale", ("response", "link"))
        if offset is not None:
            raise ValueError("`offset` suits the whole of a fit under a `family`. Add it to this result.")
        return self._without(exclude)

    def _points(
        self: Any, x_new: ArrayLike, deriv: int, draws: int = 1
    ) -> tuple[Array, Layout, tuple[int, ...]]:
        smoother = self._own_smoother
        check_deriv(deriv, smoother)
        points, layout, shape = read_points(self._numbers(x_new), smoother)
        remedy = "Ask for a part of them at a time."
        checks.require_result_size(remedy, curves=self.status.size, draws=draws, points=layout.size)
        return points, layout, shape

    def predict(
        self: Any,
        x_new: ArrayLike,
        deriv: int = 0,
        *,
        exclude: Any = None,
        scale: str = "response",
        offset: Any = None,
    ) -> Array:
        """The curve or a derivative at new points. The shape is the batch's, then that of the points.

        `exclude` names a term of an additive model to leave out, or a list of them. Without its random
        terms, the curve is the population's. Under a family, the curve is the mean of y, or with
        `scale="link"` the linear predictor. `offset` is that of the new points, which is 0 by default.
        """
        return self._asked(exclude, scale, offset)._at(bands.predict, x_new, deriv, options=(deriv,))

    def _at(self: Any, function: Callable, x_new: ArrayLike, deriv: int, *rest: Any, **more: Any) -> Any:
        """Read a function at new points. The shape is the batch's, its own, then that of the points."""
        points, layout, shape = self._points(x_new, deriv)
        return self._at_points(self._read(function, points, *rest, **more), layout, shape)

    @staticmethod
    def _at_points(found: Any, layout: Layout, shape: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda part: layout.restore(part).reshape(part.shape[:-1] + shape), found)

    def _band_options(self: Any, deriv: int, noise: str) -> tuple[int, bool]:
        checks.require_name(noise, "noise", ("auto", "constant"))
        return deriv, noise == "auto"

    def se(
        self: Any,
        x_new: ArrayLike,
        deriv: int = 0,
        *,
        exclude: Any = None,
        scale: str = "response",
        offset: Any = None,
    ) -> Array:
        """The textbook standard error at constant σ²: Bayesian with a penalty, σ̂ √(Σ lᵢ²/wᵢ) without."""
        own = (self._required_spread(),)
        return self._asked(exclude, scale, offset)._at(
            bands.standard_error, x_new, deriv, options=(deriv,), own=own
        )

    def noise(self: Any, x_new: ArrayLike) -> Array:
        """The noise s.d. at weight 1. It is constant unless the data show a change, and 1 under `sigma`."""
        return self._at(bands.noise_sd, x_new, 0, own=(self._required_spread(),))

    def band(
        self: Any,
        x_new: ArrayLike,
        deriv: int = 0,
        level: float = 0.95,
        kind: str = "pointwise",
        noise: str = "auto",
        weights: ArrayLike | None = None,
        sigma: ArrayLike | None = None,
        *,
        exclude: Any = None,
        scale: str = "response",
        offset: Any = None,
    ) -> tuple[Array, Array]:
        """Lower and upper limits about the estimate, which allow for its bias and for changing noise.

        Args:
            x_new: The points.
            deriv: The order of the derivative.
            level: The coverage.
            kind: `"pointwise"` for the curve at each point, `"simultaneous"` for the whole curve over
                the range of the data, or `"prediction"` for a new observation. For a matrix x, a
                simultaneous band is for the points given.
            noise: `"auto"` lets the noise change with x, and `"constant"` does not.
            weights: Those of the new observations, for a prediction band. The default is 1.
            sigma: Their s.d. instead, if the fit was given `sigma`.
            exclude: As for `predict`.
            scale: As for `predict`. Under a family, a band is made on the link's scale and then mapped.
            offset: As for `predict`.
        """
        return self._asked(exclude, scale, offset)._with_band(
            x_new, deriv, level, kind, noise, weights, sigma
        )[1:]

    def _with_band(
        self: Any,
        x_new: Any,
        deriv: int,
        level: float,
        kind: str,
        noise: str = "auto",
        weights: Any = None,
        sigma: Any = None,
    ) -> tuple[Array, Array, Array]:
        """The estimate too, which spares a plot another program."""
        checks.require_level(level)
        checks.require_name(kind, "kind", ("pointwise", "simultaneous", "prediction"))
        if kind == "prediction" and deriv != 0:
            raise ValueError('A derivative is never observed. Use kind="pointwise", or deriv=0.')
        if kind != "prediction" and (weights is not None or sigma is not None):
            raise ValueError('`weights` and `sigma` would be ignored. Drop them, or use kind="prediction".')
        require_aligned(x_new=x_new, weights=weights, sigma=sigma)
        points, _, shape = self._points(x_new, deriv)
        known = self.problem.noise.known and self.family is None and kind == "prediction"
        weights = read_new_weights(weights, sigma, known, shape, len(points))
        options = (kind, *self._band_options(deriv, noise))
        passes = 4096 if kind == "prediction" and self.family is not None else 1  # for its quantiles
        own = (self._required_spread(),)
        found = self._at(bands.band, x_new, deriv, weights, level, options=options, own=own, passes=passes)
        if not (sign := signs_of(getattr(self._own_smoother, "shape", None)).get(deriv)):
            return found
        # The shape rules out the other sign.
        return tuple(sign * jnp.maximum(sign * own, 0) for own in found)  # type: ignore[return-value]

    def _plotted_band(self: Any, x_new: Any, deriv: int, level: float, kind: str) -> tuple:
        return self._with_band(x_new, deriv, level, kind)

    def inverse(
        self: Any,
        y: ArrayLike,
        level: float = 0.95,
        kind: str | None = None,
        weights: float | None = None,
        sigma: float | None = None,
    ) -> Inverse:
        """The x at which a monotone curve equals each y, with the interval over which its band holds that y.

        Args:
            y: New readings, or values of the curve.
            level: The coverage.
            kind: That of `band`. The default is `"prediction"`, for a reading with its own noise. Under a
                family it is `"pointwise"`, for the x at which the curve itself is y, such as a median dose.
            weights: That of the readings, which is 3 for a mean of three.
            sigma: Their s.d. instead, if the fit was given `sigma`.
        """
        return inverse(self, y, level, kind, weights, sigma)

    def draws(
        self: Any,
        key: Array,
        x_new: ArrayLike,
        deriv: int = 0,
        count: int = 100,
        noise: str = "auto",
        *,
        exclude: Any = None,
        scale: str = "response",
        offset: Any = None,
    ) -> Array:
        """Plausible curves, of shape (…, count, k). They give an interval for a peak or an area."""
        checks.require_count(count, "count", 1, checks.MAX_REPEATS, "Draw in parts, each with its own key.")
        part = self._asked(exclude, scale, offset)
        part._points(x_new, deriv, draws=count)
        options, places = (count, *self._band_options(deriv, noise)), np.arange(self.status.size)
        return part._at(
            bands.draws,
            x_new,
            deriv,
            key,
            options=options,
            own=(
                self._required_spread(),
                places.reshape(self.status.shape),
            ),
            passes=count,
        )
