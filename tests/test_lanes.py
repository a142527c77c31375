"""`in_lanes` changes the layout under nested maps, and never the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsmooth.support.lanes import in_lanes


def plain(rows, scale):
    return jnp.cumsum(rows) * scale, jnp.sin(scale)


@pytest.mark.parametrize("sizes", [(2, 3, 4), (5, 2, 9), (7, 6, 2)])
def test_nested_maps_and_their_gradients_are_unchanged(sizes):
    rng = np.random.default_rng(0)
    rows, scale = rng.normal(size=(sizes[0], sizes[2], 5)), rng.normal(size=sizes[:2])

    def mapped(function):
        inner = jax.vmap(jax.vmap(function, (0, None)), (None, 0))
        return jax.vmap(inner)

    def laid_out(*args):
        return in_lanes(plain, *args, singly=plain)

    jax.tree.map(assert_allclose, mapped(laid_out)(rows, scale), mapped(plain)(rows, scale))
    slopes = (jax.grad(lambda s, f=f: jnp.sum(mapped(f)(rows, s)[0] ** 2))(scale) for f in (laid_out, plain))
    assert_allclose(*slopes)
