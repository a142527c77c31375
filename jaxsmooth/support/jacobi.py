"""An SVD for batches on an accelerator, where cuSOLVER would take the matrices one at a time.

One-sided Jacobi rotations make pairs of columns orthogonal, half the columns with the other half in each
step. They keep the small singular values of a graded matrix (Demmel and Veselić, 1992).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsmooth.support.numerics import EPS, sum_each

_MAX_SWEEPS = 30  # about eight are usual


def svd(matrices: Array) -> tuple[Array, Array]:
    """Descending singular values and Vᵀ, for square matrices along the first axis."""
    size = matrices.shape[-1]
    half, even = -(-size // 2), size + size % 2
    scale = jnp.max(jnp.abs(matrices), axis=(1, 2), initial=1e-300)
    # The columns of AV and of V lie side by side. The matrices come last, so that reads are contiguous.
    columns = jnp.pad(matrices.T / scale[None, None], ((0, even - size), (0, even - size), (0, 0)))
    sizes = jnp.sum(columns**2, axis=1)[None]
    columns = jnp.stack([columns, jnp.broadcast_to(jnp.eye(even)[..., None], columns.shape)], axis=1)
    # As in a round-robin tournament, the first column stays and the others move one seat on.
    circle, seats = np.r_[1:half, even - 1 : half - 1 : -1], np.zeros(even, int)
    seats[circle] = np.roll(circle, 1)

    def rotate(_: Array, state: tuple) -> tuple:
        columns, moved = state
        (left, left_v), (right, right_v) = (jnp.unstack(side, axis=1) for side in jnp.split(columns, 2))
        terms = left**2, right**2, left * right, left_v**2 * sizes, right_v**2 * sizes
        a, b, c, a_parts, b_parts = sum_each(*terms, axis=1)
        skew = jnp.abs(c) / (jnp.sqrt(a) * jnp.sqrt(b))
        # A column that has cancelled down to rounding error would never settle.
        turns = (skew > EPS) & (a > EPS**2 * a_parts) & (b > EPS**2 * b_parts)
        tangent = jnp.where(turns, 2 * c / (b - a + jnp.copysign(jnp.hypot(b - a, 2 * c), b - a)), 0)
        tangent = jnp.concatenate([-tangent, tangent])[seats, None, None]
        turned = (columns[seats] + tangent * columns[(seats + half) % even]) * jax.lax.rsqrt(1 + tangent**2)
        return turned, moved | (turns & (skew > 1e-13))

    def sweep(state: tuple) -> tuple:
        still = jnp.zeros((half, len(matrices)), bool)
        columns, moved = jax.lax.fori_loop(1, even, rotate, (state[1], still))
        return state[0] + 1, columns, jnp.any(moved)

    start = 0, columns, jnp.array(True)
    columns = jax.lax.while_loop(lambda state: state[2] & (state[0] < _MAX_SWEEPS), sweep, start)[1]
    images, vectors = jnp.transpose(columns[:size, :, :size], (1, 3, 0, 2))
    values = jnp.linalg.norm(images, axis=-1) * scale[:, None]
    order = jnp.argsort(-values, axis=-1)
    return jnp.take_along_axis(values, order, axis=1), jnp.take_along_axis(vectors, order[..., None], axis=1)
