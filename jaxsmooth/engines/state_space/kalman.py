"""Filters for an integrated Wiener process, whose posterior mean is the cubic smoothing spline.

The state is the height f and the slope g. Over a gap d it gains the noise q [[d³/3, d²/2], [d²/2, d]],
where q = 1/λ. Banded normal equations lose all accuracy on uneven x. Here no precision or variance
is found by subtraction, so ties, near-ties and weight 0 need no special case.

The rows lie in a (steps, chunks) array, a chunk to a column. All chunks are filtered side by side,
and an associative scan joins their summaries (compare Särkkä and García-Fernández, arXiv:1905.13002).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.hardware import on_cpu
from jaxsmooth.support.lanes import in_lanes
from jaxsmooth.support.loops import suffix_scan
from jaxsmooth.support.programs import in_haste
from jaxsmooth.trees import take

# The precision of the flat prior. Unlike 0 it needs no guard, and its fourth power does not underflow.
VAGUE = 1e-70
LARGE = 16384  # rows


class Rows(NamedTuple):
    gaps: Array  # from the row before
    weights: Array
    y: Array


class Message(NamedTuple):
    """What some data say about a state: a(f + ug − m)² + c(g − v)², up to a constant."""

    a: Any = VAGUE
    u: Any = 0.0
    m: Any = 0.0
    c: Any = VAGUE
    v: Any = 0.0

    def add_slope(self, weight: Array, on_g: Any, target: Array) -> tuple["Message", Array]:
        """Add weight × (on_g g − target)², and give the constant that is left over."""
        c = self.c + weight * on_g**2
        share = weight / c
        v = self.c / c * self.v + share * on_g * target
        return self._replace(c=c, v=v), share * self.c * (target - on_g * self.v) ** 2

    def observe(self, weight: Array, y: Array) -> tuple["Message", Array]:
        """Add weight × (f − y)², and give the constant that is left over."""
        a = self.a + weight
        keep, gain = self.a / a, weight / a
        message, rest = self.add_slope(weight * keep, -self.u, y - self.m)
        return message._replace(a=a, u=keep * self.u, m=keep * self.m + gain * y), rest

    def join(self, *others: "Message") -> "Message":
        """The sum of the messages. In closed form, it compiles to one pass over the rows."""
        parts = (self, *others)
        pairs = [(one.a * two.a * (one.u - two.u), one, two) for one, two in combinations(parts, 2)]
        a = sum(part.a for part in parts)
        ac = a * sum(part.c for part in parts) + sum(lever * (one.u - two.u) for lever, one, two in pairs)
        acv = a * sum(part.c * part.v for part in parts)
        acv += sum(lever * (one.m - two.m) for lever, one, two in pairs)
        u, m = sum(part.a * part.u for part in parts) / a, sum(part.a * part.m for part in parts) / a
        return Message(a, u, m, ac / a, acv / ac)

    def mirrored(self) -> "Message":
        return self._replace(u=-self.u, v=-self.v)

    def blur(self, noise: "Covariance") -> tuple["Message", Array]:
        """The message about a state before this noise was added, and its factor of the determinant."""
        a, u, m, c, v = self
        slope_growth = 1 + c * noise.gg
        inverse = 1 / slope_growth
        height_growth = 1 + a * (noise.ff + u * (2 * noise.fg + u * noise.gg) + c * noise.det) * inverse
        pull = c * (noise.fg + u * noise.gg) * inverse
        blurred = Message(a / height_growth, (u - c * noise.fg) * inverse, m - pull * v, c * inverse, v)
        return blurred, slope_growth * height_growth

    def back(self, gap: Array, q: Array) -> tuple["Message", Array]:
        """The same, for the state one gap to the left."""
        blurred, growth = self.blur(Covariance().after(gap, q))
        return blurred._replace(u=blurred.u + gap), growth

    def height(self, shift: Any = 0.0) -> tuple[Array, Array]:
        """The mean and variance of f + shift × g."""
        return self.m + (shift - self.u) * self.v, 1 / self.a + (shift - self.u) ** 2 / self.c


class Covariance(NamedTuple):
    """A covariance of (f, g), and its determinant."""

    ff: Any = 0.0
    fg: Any = 0.0
    gg: Any = 0.0
    det: Any = 0.0

    def after(self, gap: Array, q: Array) -> "Covariance":
        ff, fg, gg, det = self
        added = q * gap
        return Covariance(
            ff + gap * (2 * fg + gap * (gg + added * (1 / 3))),
            fg + gap * (gg + added * 0.5),
            gg + added,
            det + added * (ff + gap * (fg + gap * (gg * (1 / 3) + added * (1 / 12)))),
        )

    def through(self, f: tuple, g: tuple) -> "Covariance":
        """That of the two combinations with these coefficients."""

        def between(a: tuple, b: tuple) -> Array:
            return a[0] * (self.ff * b[0] + self.fg * b[1]) + a[1] * (self.fg * b[0] + self.gg * b[1])

        det = self.det * (f[0] * g[1] - f[1] * g[0]) ** 2
        return Covariance(between(f, f), between(f, g), between(g, g), det)

    def plus(self, other: "Covariance") -> "Covariance":
        ff, fg, gg, det = map(jnp.add, self, other)
        mixed = self.ff * other.gg + self.gg * other.ff - 2 * self.fg * other.fg
        return Covariance(ff, fg, gg, det + mixed)


class Summary(NamedTuple):
    """A chunk, given the state (f₀, g₀) at the row before it.

    Means are affine in f₀ + u g₀ − m and g₀, with the u and m of its message. In f₀ and g₀ themselves,
    a tie would leave rounding error that passed for information about the slope.
    """

    f: tuple  # the mean of its last height: the two coefficients, and the constant
    g: tuple  # and of its last slope
    noise: Covariance  # about those means
    message: Message  # what its data say about (f₀, g₀)
    squares: Any  # the least penalised RSS

    def add(self, weight: Array, row: Sequence, target: Array) -> tuple["Summary", Array, Array]:
        """Add weight × (row's affine function − target)² to the message. Also give the changes in u and m."""
        a = self.message.a + weight * row[0] ** 2
        share, miss = weight / a, target - row[2]
        message, rest = self.message.add_slope(share * self.message.a, row[1], miss)
        du, dm = share * row[0] * row[1], share * row[0] * miss
        message = message._replace(a=a, u=message.u + du, m=message.m + dm)
        return self._replace(message=message, squares=self.squares + rest), du, dm

    def observe(self, weight: Array, y: Array) -> tuple["Summary", Array]:
        """Add weight × (its last height − y)², and give that term's factor of the determinant."""
        f, g, (ff, fg, gg, det) = self[:3]
        growth = 1 + weight * ff
        shrink = 1 / growth
        weight = weight * shrink
        chunk, du, dm = self.add(weight, f, y)
        f0, g0, miss = f[0] * shrink, g[0] - weight * fg * f[0], y - f[2]
        return chunk._replace(
            f=(f0, f[1] * shrink * (self.message.a / chunk.message.a), f[2] + weight * ff * miss + f0 * dm),
            g=(g0, g[1] - weight * fg * f[1] - g0 * du, g[2] + weight * fg * miss + g0 * dm),
            noise=Covariance(ff * shrink, fg * shrink, gg * shrink + weight * det, det * shrink),
        ), growth

    def after(self, gap: Array, q: Any) -> "Summary":
        f = tuple(height + gap * slope for height, slope in zip(self.f, self.g, strict=True))
        return self._replace(f=f, noise=self.noise.after(gap, q))

    def swapped(self) -> "Summary":
        """With the roles of its last height and slope exchanged."""
        ff, fg, gg, det = self.noise
        return self._replace(f=self.g, g=self.f, noise=Covariance(gg, fg, ff, det))

    def then(self, later: "Summary") -> tuple["Summary", Array]:
        """This chunk and the next as one, and the factor by which that raises their determinants."""
        a, u, m, c, v = later.message
        chunk, first = self.after(u, 0.0).observe(a, m)
        chunk, second = chunk.swapped().observe(c, v)
        chunk = chunk.swapped()

        def mean(of: tuple) -> tuple:
            on_f, on_g = (of[0] * chunk.f[k] + of[1] * chunk.g[k] for k in (0, 1))
            return on_f, on_g, of[0] * (chunk.f[2] - m) + of[1] * chunk.g[2] + of[2]

        noise = chunk.noise.through(later.f, later.g).plus(later.noise)
        squares = chunk.squares + later.squares
        return Summary(mean(later.f), mean(later.g), noise, chunk.message, squares), first * second


EMPTY = Summary((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), Covariance(), Message(), 0.0)


class Product(NamedTuple):
    """A product of many factors above 1. A logarithm of each would cost as much as the filter."""

    value: Any = 1.0
    overflows: Any = 0.0

    def times(self, factor: Array) -> "Product":
        large = self.value > 1e100
        return Product(jnp.where(large, 1e-100, 1) * self.value * factor, self.overflows + large)

    def log(self) -> Array:
        return jnp.log(self.value) + self.overflows * math.log(1e100)


def filled(tree: Any, like: Array) -> Any:
    return jax.tree.map(lambda value: jnp.full_like(like, value), tree)


def _summarize(rows: Rows, q: Array) -> tuple[Summary, Product]:
    """Each chunk's summary and determinant, by a Kalman filter that starts from a known state."""

    def step(state: tuple[Summary, Product], row: Rows) -> tuple[tuple, None]:
        last, determinant = state
        chunk, growth = last.after(row.gaps, q).observe(row.weights, row.y)
        return (chunk, determinant.times(growth)), None

    return jax.lax.scan(step, filled((EMPTY, Product()), rows.gaps[0]), rows)[0]


def join_chunks(chunks: Summary, determinants: Product) -> tuple[tuple[Message, Array, Array], Message]:
    """The message, penalised RSS and log-determinant of all the rows, and the message entering each chunk."""

    def combine(earlier: tuple, later: tuple) -> tuple:
        chunk, growth = earlier[0].then(later[0])
        return chunk, earlier[1] + later[1] + jnp.log(growth)

    joined, log_dets = suffix_scan(combine, (chunks, determinants.log()))
    entering = jax.tree.map(lambda own, last: jnp.append(own[1:], last), joined.message, Message())
    return take((joined.message, joined.squares, log_dets), 0), entering


def _sweep(rows: Rows, q: Array, entering: Message) -> tuple[tuple[Message, Array, Product], Message]:
    """An information filter from right to left: its totals, and at each row the message of those after it."""

    def step(state: tuple, row: Rows) -> tuple[tuple, Message]:
        after, squares, determinant = state
        message, rest = after.observe(row.weights, row.y)
        message, growth = message.back(row.gaps, q)
        return (message, squares + rest, determinant.times(growth)), after

    return jax.lax.scan(step, (entering, *filled((0.0, Product()), entering.a)), rows, reverse=True)


@jax.jit  # a search or a band then traces it once
def likelihood(rows: Rows, q: Array) -> tuple[Array, Array]:
    """The penalised RSS, and log|I + WK| + log|Xᵀ(W⁻¹ + K)⁻¹X| for the process's covariance K."""
    if rows.y.shape[1] > 1:
        (message, squares, log_det), _ = join_chunks(*_summarize(rows, q))
    else:
        (message, squares, determinant), _ = _sweep(Rows(*map(jnp.ravel, rows)), q, filled(Message(), q))
        log_det = determinant.log()
    return squares, log_det + jnp.log(message.a * message.c)


def likelihood_in_lanes(rows: Rows, q: Array) -> tuple[Array, Array]:
    singly = None if rows.y.size > LARGE else lambda rows, q: likelihood(as_one_chunk(rows), q)
    return in_lanes(likelihood, rows, q, singly=singly)


def as_one_chunk(rows: Rows) -> Rows:
    return Rows(*(part.T.reshape(-1, 1) for part in rows))


def _from_the_right(rows: Rows, q: Array) -> Message:
    entering = join_chunks(*_summarize(rows, q))[1] if rows.y.shape[1] > 1 else filled(Message(), rows.y[0])
    return _sweep(rows, q, entering)[1]


def from_the_right(rows: Rows, q: Array) -> Message:
    def singly(rows: Rows, q: Array) -> Message:
        return Message(*(part.reshape(rows.y.T.shape).T for part in _from_the_right(as_one_chunk(rows), q)))

    if rows.y.shape[1] == 1 or rows.y.size > LARGE:
        return _from_the_right(rows, q)
    return in_lanes(_from_the_right, rows, q, singly=singly)


def flip(tree: Any) -> Any:
    return jax.tree.map(jnp.flip, tree)


def both_ways(rows: Rows) -> Rows:
    """The rows in a mirror and as they are, along a new first axis."""
    following = jnp.concatenate([rows.gaps[1:], jnp.append(rows.gaps[0, 1:], 0)[None]])
    return _stacked(flip(rows._replace(gaps=following)), rows)


def each_way(function: Callable[..., Any], rows: Rows, q: Array, *rest: Any) -> Any:
    """Side by side, the filter compiles and launches once. A CPU runs them faster in turn."""
    if in_haste() or not on_cpu():
        return jax.vmap(lambda rows, *rest: function(rows, q, *rest))(rows, *rest)
    return _stacked(*(function(take(rows, way), q, *take(rest, way)) for way in (0, 1)))


def _stacked(*ways: Any) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *ways)


from_both_sides = jax.jit(partial(each_way, from_the_right))
