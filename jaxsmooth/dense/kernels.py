"""Kernels, and the window that one of them opens around a target."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.support.checks import require_name
from jaxsmooth.support.numerics import EPS
from jaxsmooth.trees import pytree, static

# A point this much heavier, in logs, than the rest is interpolated to rounding, however heavy it is.
_MAX_LOG_WEIGHT = 100.0


class Kernel(NamedTuple):
    """K(u) ∝ (1 − |u|ᵖᵒʷᵉʳ)ᵉˣᵖᵒⁿᵉⁿᵗ on [−1, 1], or the standard normal density."""

    power: int
    exponent: int
    compact: bool = True

    def shape(self, u: ArrayLike) -> Array:
        """K(u)/K(0) inside a compact support."""
        return (1 - jnp.abs(u) ** self.power) ** self.exponent

    def moment(self, order: int, squared: bool = False) -> float:
        """∫uᵒʳᵈᵉʳK, or ∫uᵒʳᵈᵉʳK² if `squared`."""
        times = 1 + squared
        return 0.0 if order % 2 else self._integral(order, times) / self._integral(0, 1) ** times

    def equivalent(self, degree: int) -> np.ndarray:
        """The coefficients of q, lowest first, where a local fit of that degree acts as q(u)K(u)."""
        orders = range(degree + 1)
        return np.linalg.solve([[self.moment(i + j) for j in orders] for i in orders], np.eye(degree + 1)[0])

    def peak(self, degree: int) -> float:
        """q(0)K(0). The df of a fit is about this times the range of x, over h."""
        return self.equivalent(degree)[0] / self._integral(0, 1)

    @property
    def continuous(self) -> bool:
        return not self.compact or self.exponent > 0

    def _integral(self, order: int, times: int) -> float:
        """∫|u|ᵒʳᵈᵉʳ(K(u)/K(0))ᵗⁱᵐᵉˢ."""
        if not self.compact:
            return (2 / times) ** ((order + 1) / 2) * math.gamma((order + 1) / 2)
        a, b = (order + 1) / self.power, self.exponent * times + 1
        return 2 / self.power * math.gamma(a) * math.gamma(b) / math.gamma(a + b)


KERNELS = {
    "gaussian": Kernel(2, 0, compact=False),
    "boxcar": Kernel(2, 0),
    "triangular": Kernel(1, 1),
    "epanechnikov": Kernel(2, 1),
    "biweight": Kernel(2, 2),
    "tricube": Kernel(3, 3),
}


def named(kernel: str) -> Kernel:
    require_name(kernel, "kernel", KERNELS)
    return KERNELS[kernel]


def edge_tolerance(low: Array, high: Array) -> Array:
    """How far rounding can move a point of [low, high] across the edge of a window or bin."""
    return 4 * EPS * jnp.maximum(jnp.abs(low), jnp.abs(high))


def support_edge(kernel: Kernel, bandwidth: Array, low: Array, high: Array) -> Array:
    """The farthest that a compact kernel has positive weight. A point at h, up to rounding, is at h."""
    tolerance = edge_tolerance(low, high)
    return jnp.maximum(bandwidth + (-tolerance if kernel.continuous else tolerance), 0)


@pytree
class Window:
    """The weights and the polynomial basis of a local fit, for an array of targets.

    A target is the unevaluated sum of a base and an offset. That, and `seen_from`, keep the digits
    of points that lie between two timestamps.
    """

    kernel: Kernel = static()
    bandwidth: Array
    edge: Array
    scale: Array  # 1 / the range of the data
    base: Array
    offset: Array
    nearest: tuple[Array, ...]  # the degree + 1 nearest distinct x, nearest first
    size: Array  # how many of them have positive weight: the number of coefficients to fit

    def seen_from(self, origin: Array) -> "Window":
        """The same windows, for x given relative to `origin`."""
        nearest = tuple(node - origin for node in self.nearest)
        return replace(self, base=self.base - origin, nearest=nearest)

    def gap(self, x: Array) -> Array:
        """The signed distance from the target."""
        return x - self.base - self.offset

    def weight(self, x: Array) -> Array:
        """The kernel, up to a factor for each target.

        Gaussian weights are relative to the last of `nearest`, so those that matter never underflow.
        """
        gap = self.gap(x)
        if self.kernel.compact:
            inside = jnp.abs(gap) <= self.edge
            return jnp.where(inside, self.kernel.shape(jnp.where(inside, gap, 0) * (1 / self.bandwidth)), 0)
        last = self.nearest[-1]
        squares = (x - last) * (gap + self.gap(last))
        rate = 0.5 * (1 / jnp.clip(self.bandwidth, 1e-150, 1e150)) ** 2
        return jnp.exp(jnp.clip(-rate * squares, -700, _MAX_LOG_WEIGHT))

    def weight_at_target(self) -> Array:
        return self.seen_from(self.base).weight(self.offset)

    def basis(self, x: Array) -> list[Array]:
        """Newton's polynomials on the nearest x.

        Each is exactly 0 at the points that outweigh the next one. Powers of the distance would
        lose a slope that rests on a neighbour of weight 1e-20.
        """
        columns = [jnp.ones_like(self.gap(x))]
        for node in self.nearest[:-1]:
            columns.append(columns[-1] * ((x - node) * self.scale))
        return columns

    def basis_at_target(self, deriv: int) -> list[Array]:
        """The derivative of that order of each column of `basis`."""
        zero = jnp.zeros_like(self.base)
        orders = [zero + 1] + [zero] * deriv
        columns = [orders[-1]]
        for node in self.nearest[:-1]:
            factor = -self.gap(node)
            orders = [(factor * orders[k] + k * orders[k - 1]) * self.scale for k in range(deriv + 1)]
            columns.append(orders[-1])
        return columns


def window(
    kernel: Kernel,
    degree: int,
    bandwidth: Array,
    levels: Array,
    count: Array,
    base: Array,
    offset: ArrayLike = 0.0,
    skip: ArrayLike = False,
    index: Array | None = None,
) -> Window:
    """The windows at base + offset, among the first `count` of the ascending `levels`.

    Where `skip` holds, the target is itself a level, which the fit leaves out. `index` counts the
    levels below the target, for a caller that knows it.
    """
    low, high = levels[0], levels[count - 1]
    edge = support_edge(kernel, bandwidth, low, high)

    target = base + offset
    left = jnp.minimum(jnp.searchsorted(levels, target) if index is None else index, count) - 1
    right = left + 1 + jnp.asarray(skip, left.dtype)
    nearest, size = [jnp.full_like(target, low)], jnp.zeros_like(left)
    for _ in range(degree + 1):
        below, above = levels[jnp.maximum(left, 0)], levels[jnp.minimum(right, count - 1)]
        go_left = (left >= 0) & ((right >= count) | (target - below <= above - target))
        found = go_left | (right < count)
        nearest.append(jnp.where(go_left, below, jnp.where(found, above, nearest[-1])))
        size += found & (jnp.abs(nearest[-1] - target) <= edge) if kernel.compact else found
        left, right = left - go_left, right + ~go_left
    return Window(
        kernel=kernel,
        bandwidth=bandwidth,
        edge=edge,
        scale=1 / jnp.where(high > low, high - low, 1),
        base=base,
        offset=jnp.broadcast_to(jnp.asarray(offset, float), base.shape),
        nearest=tuple(nearest[1:]),
        size=size,
    )
