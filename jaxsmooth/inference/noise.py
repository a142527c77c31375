"""How the noise variance changes from row to row, as a factor on σ².

Along each variable, the leverage-corrected squared residuals get a Gaussian running mean in the rank of
x. The widths are averaged by how well they predict each square from the others, and a constant has a
head start. The squares are smoothed themselves, since their logs collapse in a run of zero counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.seam import Design, Problem
from jaxsmooth.support.levels import level_quantiles
from jaxsmooth.support.numerics import ratio

_BINS = 48  # with equal shares of the distinct x
_WIDTHS = np.array([1.0, 2, 4, 8])  # in bins
_KERNELS = np.exp(-0.5 * (np.subtract.outer(*[np.arange(_BINS)] * 2) / _WIDTHS[:, None, None]) ** 2)
_PRIOR = 0.1  # degrees of freedom at the factor 1, which hold where a window has no rows


class NoiseFunction(NamedTuple):
    """The product of a factor for each variable, given at the middles of its bins. Shapes are (p, bins)."""

    middles: Array
    factors: Array
    margins: Array  # further factors, by which a 95% interval allows for the error in those

    def at(self, x: Array, factors: Array) -> Array:
        variables = x.reshape(len(x), -1).T[: len(factors)]  # none, for constant noise
        return jax.vmap(jnp.interp)(variables, self.middles, factors).prod(axis=0)


def _constant() -> NoiseFunction:
    return NoiseFunction(*jnp.ones((3, 0, _BINS)))


def estimate_noise(problem: Problem, value: Array, varying: bool) -> tuple[NoiseFunction, Array | None]:
    """The noise function, and each row's factor with its margin, or None for constant noise."""
    design = problem.design.with_all_levels()
    if not varying or not problem.noise.may_vary or design.correlation is not None or not design.x.size:
        return _constant(), None
    residuals = problem.y - problem.fitted(value)
    used = (design.weights > 0) & jnp.isfinite(residuals)
    squares = design.weights * jnp.where(used, residuals, 0) ** 2
    freedom = jnp.where(used, jnp.maximum(1 - problem.leverage(value), 0), 0)
    freedom *= jnp.sum(squares) > problem.rounding  # rounding error says nothing about the noise
    function, rows, squares, head_start = _along_variables(design, squares, freedom)
    if design.x.ndim == 1:
        return function, rows
    # Noise may also follow the mean, or something that x does not show. Gaussian squares would have a
    # variance of 2. As theirs passes that, the rows' own squares take over (MacKinnon and White's HC2).
    variance = ratio(jnp.sum((squares - freedom) ** 2), jnp.sum(freedom**2))
    share = jnp.clip(variance - 2.5, 0, 1) * 6 / head_start
    return function, rows * (1 + share * jnp.where(freedom > 1e-3, ratio(squares, freedom) - 1, 0))


def relative_means(design: Design, sizes: Array) -> Array:
    """At each row, the mean of some sizes that are not negative, over their mean in all the rows."""
    live = design.weights > 0
    sizes = jnp.where(live, sizes, 0)
    sizes *= ratio(design.n, jnp.sum(sizes))
    freedom = (
        live * 2 / jnp.maximum(jnp.mean((sizes - 1) ** 2, where=live), 0.5)
    )  # of a χ² that varies as much
    function = _along_variables(design, sizes * freedom, freedom)[0]
    return function.at(design.x, function.factors)


def _along_variables(design: Design, squares: Array, freedom: Array) -> tuple:
    """The function, each row's factor with its margin, the squares over that, and a constant's head start."""
    squares *= ratio(jnp.sum(freedom), jnp.sum(squares))
    # Few residuals cannot show a change, however they happen to fall.
    head_start = 6 + (40 / jnp.maximum(jnp.sum(freedom), 1)) ** 2

    def one_variable(state: tuple, variable: tuple) -> tuple[tuple, NoiseFunction]:
        (squares, rows), (x, levels, ordered) = state, variable
        quantiles = level_quantiles(levels, jnp.sum(levels < jnp.inf), 2 * _BINS - 1)
        # An x on an edge, as on an even grid, must fall on the same side of it in any units.
        bins = jnp.sum(x[None] > (quantiles[1::2] + 1e-3 * jnp.diff(quantiles)[1::2])[:, None], axis=0)
        factors, margins = (
            jnp.where(ordered, own, 1) for own in _running_mean(bins, squares, freedom, head_start)
        )
        # The next variable explains only what this one leaves.
        state = squares / factors[bins], rows * (factors * margins)[bins]
        return state, NoiseFunction(quantiles[::2], factors, margins)

    function, rows = _constant(), jnp.ones_like(squares)
    if design.levels.size:
        variables: tuple = design.x.reshape(len(design.x), -1).T, jnp.atleast_2d(design.levels)
        variables += (~np.isin(np.arange(len(variables[0])), design.unordered),)
        (squares, rows), function = jax.lax.scan(
            one_variable, (squares, rows), variables, unroll=design.x.ndim == 1
        )
    return function, rows, squares, head_start


def _running_mean(bins: Array, squares: Array, freedom: Array, head_start: Array) -> tuple[Array, Array]:
    """Each bin's factor and margin, from squares whose means are the factor times their `freedom`."""
    sums, counts = jax.ops.segment_sum(jnp.stack([squares, freedom], axis=1), bins, _BINS).T
    near_sums, near_counts = _KERNELS @ sums + _PRIOR, _KERNELS @ counts + _PRIOR
    left_out = (near_sums[:, bins] - squares[None]) / (near_counts[:, bins] - freedom[None]) + 0.01
    deviances = jnp.sum(freedom[None] * jnp.log(left_out) + squares[None] / left_out, axis=1)
    shares = jax.nn.softmax(-jnp.append(deviances, jnp.sum(squares) - head_start) / 2)
    # On ν degrees of freedom, Student's t widens a variance by about 1 + 3/ν.
    margins = 1 + 3 * shares[:-1] @ ((_KERNELS**2 @ counts + _PRIOR) / near_counts**2).clip(max=1)
    return shares[:-1] @ (near_sums / near_counts) + shares[-1], margins
