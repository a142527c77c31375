"""Tricube fits whose windows each hold q rows, from running sums of powers.

Every such window holds one row whose place is a multiple of q: its anchor. Sums run outward from each anchor,
in powers of the distance from it. So no row outside a window enters its sums, and a far x or a spike costs
the other windows no digits. Each fit bounds its own rounding error.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.engines.local.proxies import eliminate
from jaxsmooth.support.loops import chunk_length, map_chunks, suffix_scan
from jaxsmooth.support.numerics import EPS, ratio

_TRICUBE = np.array([1.0, 0, 0, -3, 0, 0, 3, 0, 0, -1])  # in powers of |u|
_RUN = 32  # rows that one lane sums in turn
_TOLERANCE = 1e-8  # of a bound that overstates the error several times


class Windows(NamedTuple):
    x: Array  # of the rows of positive weight, ascending, and then repeats of the last
    n: Array
    q: Array

    def first_rows(self, targets: Array) -> Array:
        """A window moves on by a row where the target passes midway between the rows that leave and enter."""
        x, later = jax.lax.stop_gradient(self.x), jnp.arange(len(self.x)) + self.q
        middles = jnp.where(later < self.n, x + (x.at[later].get(mode="clip") - x) / 2, jnp.inf)
        return jnp.searchsorted(middles, targets)

    def reach(self, targets: Array, first: Array | None = None) -> Array:
        """The distance to the q-th nearest row."""
        first = self.first_rows(targets) if first is None else first
        return jnp.maximum(targets - self.x[first], self.x[first + self.q - 1] - targets)


def fit(windows: Windows, w: Array, y: Array, degree: int, targets: Array, places: Array) -> tuple:
    """The fit, the leverage of a unit weight, and whether to trust them. `places` counts the rows below."""
    (x, n, q), size = windows, len(_TRICUBE) + 2 * degree
    unit = x[n - 1] - x[0]
    table = _outward_sums(windows, w, y, unit, size)
    pascal = np.array([[math.comb(k, m) for k in range(size)] for m in range(size)], float)
    kernel = np.stack([np.roll(np.pad(_TRICUBE, (0, 2 * degree)), j) for j in range(2 * degree + 1)], axis=1)
    is_odd = (np.arange(size)[:, None] - np.arange(2 * degree + 1)[None]) % 2 == 1

    def of_chunk(columns: Array) -> tuple:
        t, place, first = columns[:, 0], *columns[:, 1:].T.astype("int32")
        anchor, h = -(-first // q) * q, windows.reach(t, first)

        def up_to(row: Array) -> Array:
            """From the anchor to just before this row, and negative if that is backward."""
            backward = row < anchor
            index = jnp.where(backward, len(table) * table.shape[1] - 1 - row, jnp.maximum(row - 1, 0))
            return table[index % _RUN, index // _RUN] * jnp.sign(row - anchor)[:, None, None]

        left, middle, right = map(up_to, (first, jnp.clip(place, first, first + q), first + q))
        # In units of the anchor's distance, moving the origin to the target is a product with one matrix.
        lever = x[anchor] - t
        lever = jnp.where(jnp.abs(lever) > EPS * h, lever, EPS * h)
        before, after = (_powers(own, size)[:, None] for own in (unit / lever, lever / h))
        even, odd = (
            ((sums * before).reshape(-1, size) @ pascal).reshape(sums.shape) * after
            for sums in (right - left, right + left - 2 * middle)
        )
        moments = even.reshape(-1, size) @ (kernel * ~is_odd) + odd.reshape(-1, size) @ (kernel * is_odd)
        of_w, of_y = jnp.moveaxis(moments.reshape(len(t), 2, -1), 0, -1)
        lower, pivots = eliminate(jnp.stack([of_w[i : i + degree + 1] for i in range(degree + 1)]))
        row = jnp.sum(lower * ratio(lower[:, 0], pivots)[:, None], axis=0)

        total, highest = (right - left)[:, 0, 0], (right - left)[:, 0, -2]
        spread = unit * (highest / total) ** (1 / (size - 2))  # about the anchor, for Minkowski's inequality
        growth = jnp.maximum((spread + jnp.abs(lever)) / h, 1.3) ** (size - 1)
        value = jnp.sum(row * of_y[: degree + 1], axis=0)
        trusted = EPS * growth * total < _TOLERANCE * jnp.min(pivots, axis=0)
        return value, row[0], trusted & jnp.isfinite(value) & (h > 1e-12 * unit)

    columns = jnp.stack([targets, places, windows.first_rows(targets)], axis=1)
    return map_chunks(of_chunk, columns, chunk_length(len(targets), 16 * size))


def _powers(values: Array, count: int) -> Array:
    """Along a new last axis."""
    exponents = np.arange(count).reshape(*[1] * values.ndim, -1)
    bits = range((count - 1).bit_length())
    return math.prod(jnp.where(exponents >> bit & 1, values[..., None] ** 2**bit, 1) for bit in bits)  # type: ignore[return-value]


def _outward_sums(windows: Windows, w: Array, y: Array, unit: Array, size: int) -> Array:
    """Σ w uᵏ and Σ wy uᵏ, from each anchor on to each row, and then in reverse order back to each row.

    Entry i is at [i % `_RUN`, i // `_RUN`].
    """
    x, _, q = windows
    rows = jnp.arange(-(-len(x) // _RUN) * _RUN, dtype="int32")
    opens = jnp.append(rows % q == 0, (rows[::-1] + 1) % q == 0)
    anchors, rows = jnp.append(rows // q, rows[::-1] // q + 1) * q, jnp.append(rows, rows[::-1])
    distances = (x.at[rows].get(mode="clip") - x.at[anchors].get(mode="clip")) / unit
    values = jnp.stack([w, w * y], axis=1).at[rows].get(mode="fill", fill_value=0)
    steps = [jnp.swapaxes(own.reshape(-1, _RUN, *own.shape[1:]), 0, 1) for own in (opens, distances, values)]

    def add(sums: Array, step: list[Array]) -> tuple[Array, Array]:
        opens, distances, values = step
        terms = values[:, :, None] * _powers(distances, size)[:, None]
        return (jnp.where(opens[:, None, None], 0, sums) + terms,) * 2

    def join(later: tuple, earlier: tuple) -> tuple:
        return later[0] | earlier[0], later[1] + jnp.where(later[0][:, None, None], 0, earlier[1])

    totals, _ = jax.lax.scan(add, jnp.zeros((steps[0].shape[1], 2, size)), steps)
    carried = suffix_scan(join, (jnp.any(steps[0], axis=0)[::-1], totals[::-1]))[1][::-1]
    return jax.lax.scan(add, jnp.roll(carried, 1, axis=0), steps)[1]
