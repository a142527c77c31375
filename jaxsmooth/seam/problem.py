"""The face of a problem that results see: the curve, its variance and its rows at any value."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.seam.design import Design
from jaxsmooth.seam.scoring import Scorable, block_size, near, relaxed, rounding_of
from jaxsmooth.status import worst
from jaxsmooth.support.derivatives import with_derivatives
from jaxsmooth.support.distinct import count_rows
from jaxsmooth.support.loops import map_blocks, map_chunks
from jaxsmooth.support.numerics import EPS, ratio
from jaxsmooth.trees import filled_in, pytree

if TYPE_CHECKING:
    from scipy.interpolate import PPoly


P = TypeVar("P", bound="Problem")
# The Bayesian variance is the mean of the sampling variances at every λ from 0 to the fit's. This one point
# has the same average over x for a cubic spline, and none of the roughness between knots that no data see.
ROUGHER = 1 / 3


class SamplingError(NamedTuple):
    """Σ lᵢ(x) εᵢ, at σ² = 1."""

    variance: Callable[[Array, Any], Array]  # of the points and the derivative
    draw: Callable[[Array, Array, Any], Array]  # of a key and those. One key gives one function at any points
    confined: Callable[[Array, Array], "Curve"] | None = None  # of a key and σ: a draw within any constraints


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
        _, pull_back = jax.vjp(lambda y: with_y(self, y).curve(value)(x, deriv), self.y)
        indices = jnp.arange(len(x))
        return map_blocks(lambda i: pull_back(jax.nn.one_hot(i, len(x)))[0], indices, block_size(self))

    def curve_df(self, value: Array, total: Array) -> Array:
        """The df to report: that of `curve`, which may be a part of the `total`, to full accuracy."""
        return total

    def draw_error(self, key: Array, value: Array, x: Array, deriv: int) -> Array:
        """For MCMC: a random function with the `variance`. One key gives one function at any points."""
        return self.sampling_error(value, None).draw(key, x, deriv)

    def sampling_error(self, value: Array, factors: Array | None) -> SamplingError:
        """From noise with the variances factors/weights. Correlated noise has no factors."""
        design, scale = self.design, 1.0 if factors is None else factors

        def variance(x: Array, deriv: int) -> Array:
            noise = ratio(scale, design.weights)
            return map_chunks(lambda x: self.rows(value, x, deriv) ** 2 @ noise, x, block_size(self))

        def draw(key: Array, x: Array, deriv: int) -> Array:
            return with_y(self, jnp.sqrt(scale) * design.draw_noise(key)).curve(value)(x, deriv)

        return SamplingError(variance, draw)

    def debiased(self, value: Array, deriv: int) -> tuple["Problem", Array]:
        """A problem and a value whose curve has less bias, and whose sampling error is as large as ours and
        our usual bias together. A smoother without a penalty has none by default."""
        return self, rougher(self, value, 0.35) if self.smoother.penalized else value


def rougher(problem: Problem, value: Array, share: float) -> Array:
    """A lower λ. A fit that is nearly its unpenalised part may have missed a bend, and on few rows a large
    one. So it is also under this share of the sum of the eigenvalues, near which the first bend enters."""
    problem = relaxed(problem)
    far = stop_gradient(10 * jnp.exp(problem.log_span()[1]))  # the further df there are that sum over λ
    if far.ndim:
        slope = _df_slope(near(problem.frozen(), far), far)
        eigenvalues = -(far**2) * with_derivatives(slope, _df_slope, problem, far)
    else:
        eigenvalues = far * (problem.totals(far).df - problem.df_limits()[0])
    most = jnp.maximum(share * eigenvalues / (1 + 20 / problem.n), 1e-30 * far)
    lam = ROUGHER * jnp.minimum(value, 1e20 * far)
    return lam / (1 + lam / most)


def _df_slope(problem: Scorable, value: Array) -> Array:
    return jax.grad(lambda value: problem.totals(value).df)(value)


def with_y(problem: P, y: Array) -> P:
    """The problem whose curve and totals are those of another y."""
    return replace(problem, y=y, response=problem.respond(y))


def reweight(problem: Problem, weights: Array) -> Problem:
    """The whole problem with other weights, which must be 0 wherever its own are."""
    design, y = problem.design.with_weights(weights), problem.y
    new = with_y(problem.reweighted(design), y)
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
