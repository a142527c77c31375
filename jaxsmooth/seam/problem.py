"""The face of a problem that results see: the curve, its variance and its rows at any value."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.seam.design import Design
from jaxsmooth.seam.scoring import Scorable, block_size, rounding_of
from jaxsmooth.status import worst
from jaxsmooth.support.distinct import count_rows
from jaxsmooth.support.loops import map_blocks
from jaxsmooth.support.numerics import EPS
from jaxsmooth.trees import filled_in, pytree

if TYPE_CHECKING:
    from scipy.interpolate import PPoly


class Curve(ABC):
    """A fitted function, as a pytree."""

    @abstractmethod
    def __call__(self, x: Array, deriv: int) -> Array:
        """The derivative of order `deriv` at k finite points."""

    @property
    def coef(self) -> Array:
        raise AttributeError("This smoother has no basis coefficients. Use fit.predict(x_new).")

    def to_scipy(self) -> "PPoly":
        raise TypeError("Only a spline converts to SciPy. Use fit.predict(x_new).")


@pytree
class Problem(Scorable):
    """The work that no value of the tuned parameter changes.

    `Smoother.prepare` builds it from x and the weights alone, so that the curves of a batch can share it.
    The fields that depend on y are then filled in together, before anything else reads it.
    """

    y: Array = filled_in()  # (n,), finite
    response: Any = None  # what `respond` returned

    @abstractmethod
    def leverage(self, value: Array) -> Array:
        """The diagonal of L, 0 at weight 0."""

    @abstractmethod
    def curve(self, value: Array) -> Curve: ...

    @abstractmethod
    def variance(self, value: Array, x: Array, deriv: int) -> Array:
        """se²/σ² at k points: b(x)ᵀ(BᵀWB + λP)⁻¹b(x) with a penalty, and Σ lᵢ(x)²/wᵢ without."""

    def respond(self, y: Array) -> Any:
        """The work that depends on y, as a pytree."""
        return None

    def with_y(self, y: Array) -> Self:
        """The problem whose curve and totals are those of another y."""
        return replace(self, y=y, response=self.respond(y))

    def reweighted(self, design: Design) -> "Problem":
        """What `prepare` gives for the same rows with other weights, but with any knots left in place."""
        return self.smoother.prepare(design)

    def correlated(self, design: Design) -> "Problem":
        """The same basis and penalty, on a design with a `correlation`. `with_y` is called on the result.

        REML compares correlations, so its constant must not change with them: in `log_det`, the term
        log|XᵀWX| keeps the diagonal W of independent errors.
        """
        raise TypeError(f"{type(self.smoother).__name__} does not take correlated errors. Use PSpline().")

    # The rest follows from those. An engine overrides one where it has a faster or more exact way.

    def fitted(self, value: Array) -> Array:
        """The curve at every row's x, whatever its weight."""
        return self.curve(value)(self.design.x, 0)

    def left_out_squares(self, value: Array) -> Array:
        residuals = each_row(lambda p, value: left_out(p.y - p.fitted(value), p.leverage(value)), self, value)
        return live_squares(self.design.weights, residuals)

    def rows(self, value: Array, x: Array, deriv: int) -> Array:
        """The rows l(x), shape (k, n). A linear smoother is its own Jacobian."""
        _, pull_back = jax.vjp(lambda y: self.with_y(y).curve(value)(x, deriv), self.y)
        indices = jnp.arange(len(x))
        return map_blocks(lambda i: pull_back(jax.nn.one_hot(i, len(x)))[0], indices, block_size(self))

    def curve_df(self, value: Array) -> Array:
        """The df to report: that of `curve`, which may be a part of the whole, to full accuracy."""
        return self.totals(value).df

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """A random function with the `variance`. The same key gives the same function at any points."""
        return self.with_y(self.design.draw_noise(key)).curve(value)(x, deriv)

    def debiased(self, value: Array, deriv: int) -> tuple["Problem", Array, Array]:
        """A problem and value whose curve has less bias and whose variance bounds its error, and their df.

        Smoothing the residuals too (Tukey's twicing) turns L into 2L − L². For a cubic spline that
        has 5/4 of the df, and nearly the Bayesian variance of L.
        """
        residuals = jnp.where(self.design.weights > 0, self.y - self.fitted(value), 0)
        return self.with_y(self.y + residuals), value, 1.25 * self.curve_df(value)


def reweight(problem: Problem, weights: Array) -> Problem:
    """The whole problem with other weights, which must be 0 wherever its own are."""
    design, y = problem.design.with_weights(weights), problem.y
    new = problem.reweighted(design).with_y(y)
    distinct = count_rows(design.x, y, weights > 0, design.level_count)
    status, rounding = worst(problem.status, new.status), rounding_of(design.squares(y))
    return replace(new, status=status, distinct_rows=distinct, rounding=rounding, noise=problem.noise)


def with_rows(problem: Problem, x: Any, weights: Any, y: Any) -> Problem:
    """The same sums, beside another part of the rows that made them."""
    return replace(problem, design=replace(problem.design, x=x, weights=weights), y=y)


def each_row(function: Callable[[Problem, Array], Array], problem: Problem, value: Array) -> Array:
    """function(problem, value), which gives a number for each row, on the devices that hold the rows."""
    design, shared = problem.design, (with_rows(problem, None, None, None), value)
    rows = design.x, design.weights, problem.y
    return design.storage.map(lambda s, own: function(with_rows(s[0], *own), s[1]), shared, rows)


def left_out(residuals: Array, leverage: Array) -> Array:
    """The residuals of the fits without each row, and +inf where there is none."""
    exists = 1 - leverage > 1e3 * EPS
    return jnp.where(exists, residuals / jnp.where(exists, 1 - leverage, 1), jnp.inf)


def live_squares(weights: Array, residuals: Array) -> Array:
    """Σ w × residual², where a row of weight 0 may hold anything."""
    return jnp.sum(weights * jnp.where(weights > 0, residuals, 0) ** 2)
