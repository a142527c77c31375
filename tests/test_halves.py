"""The host's passes on two threads give NumPy's own results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxsmooth.inputs import halves
from jaxsmooth.inputs.layout import padded_copy


@pytest.mark.parametrize("shape", [(2**19 + 1,), (1, 2**19 + 2), (3, 2**18), (1, 2001, 300), (7,)])
def test_each_pass_is_unchanged(shape):
    values = np.random.default_rng(0).integers(10**5, size=shape) * 1.0
    values[values == 7] = np.inf
    assert_array_equal(halves.is_finite(values), np.isfinite(values))
    padding = [(0, 0)] * (values.ndim - 1) + [(0, 5)]
    assert_array_equal(padded_copy(values, shape[-1] + 5, 0, -1), np.pad(values, padding))
    expected = np.sort(values)
    halves.sort(values)
    assert_array_equal(values, expected)


def test_the_helper_can_share_out_work_of_its_own():
    values = np.ones(2**20)
    assert (
        halves.both(values.size, lambda: np.sort(values).sum(), lambda: halves.is_finite(values).sum())
        == (2**20,) * 2
    )
