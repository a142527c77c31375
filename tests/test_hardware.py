"""Data on one device, and the routes that an accelerator takes. The differential test has their numerics."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import svd

import jaxsmooth as js
from jaxsmooth.support import hardware, jacobi, loops
from jaxsmooth.support.programs import compiled

RNG = np.random.default_rng(0)
X = RNG.uniform(size=150)
CURVES = np.sin(6 * X) + 0.3 * RNG.normal(size=(3, 150))
Y = np.where(np.arange(150) % 20, CURVES[0], np.nan)
SPLINE = js.PSpline(knots=8, bounds=(0, 1))


@pytest.fixture
def rows_stay(monkeypatch):
    """It fails the test if NumPy is given as many entries of a device's array as there are rows."""
    for name in ("asarray", "asanyarray"):

        def convert(array, *args, original=getattr(np, name), **options):  # noqa: B008
            assert not (isinstance(array, jax.Array) and array.size >= len(X)), "Rows left their device."
            return original(array, *args, **options)

        monkeypatch.setattr(np, name, convert)


@pytest.mark.parametrize("smoother", [SPLINE, js.SmoothingSpline()], ids=["pspline", "default"])
def test_data_stay_on_their_device_and_results_join_them(smoother, accelerator, request):
    def results(x, y):
        fit = js.fit(x, y, smoother)
        return (
            fit.fitted,
            fit.residuals,
            fit.df,
            fit.n,
            fit.smoother.lam,
            fit.predict(x),
            *fit.band([0.2, 0.4]),
        )

    expected = jax.device_get(results(X, Y))
    request.getfixturevalue("rows_stay")
    for found, wanted in zip(results(*jax.device_put((X, Y), accelerator)), expected, strict=True):
        assert found.devices() == {accelerator}
        assert_allclose(found.tolist(), wanted, rtol=1e-5, atol=1e-7)


def test_a_second_cpu_device_keeps_its_results_too():
    device = jax.devices("cpu")[2]
    x, y = jax.device_put((X, CURVES[0]), device)
    assert js.fit(x, y, SPLINE).fitted.devices() == {device}
    assert js.fit_stream([(x, y)], SPLINE).predict([0.5]).devices() == {device}


def test_curves_on_a_device_share_one_design_and_a_new_size_reuses_the_search(accelerator, caplog):
    fit = js.fit(X, jax.device_put(CURVES, accelerator), SPLINE)
    assert len(fit.problem.spectrum.directions) == 1
    with jax.log_compiles():
        js.fit(X[:140], jax.device_put(CURVES[:, :140], accelerator), SPLINE)
    assert "arrange_traced" in caplog.text
    assert "choose" not in caplog.text


@pytest.mark.parametrize(("name", "value"), [("y", np.inf), ("x", -np.inf), ("weights", -1.0)])
def test_a_bad_value_on_a_device_is_named(name, value, accelerator):
    data = {"x": X.copy(), "y": Y.copy(), "weights": np.ones(150)}
    data[name][7] = value
    with pytest.raises(ValueError, match=rf"{name}\[7\] is {value}"):
        js.fit(**jax.device_put(data, accelerator), smoother=SPLINE)


def test_integers_on_a_device_are_not_rounded_in_silence(accelerator):
    with pytest.raises(ValueError, match="float64 would round"):
        js.fit(jax.device_put(2**60 + 10 * np.arange(150), accelerator), Y, SPLINE)


def test_arrays_on_other_devices_move_to_that_of_y(accelerator):
    x, weights = jax.device_put((X, np.ones(150)), jax.devices("cpu")[2])
    fit = js.fit(x, jax.device_put(Y, accelerator), SPLINE, weights=weights)
    assert fit.predict(x).devices() == {accelerator}
    assert_allclose(fit.predict(x), js.fit(X, Y, SPLINE).fitted, atol=1e-6)


def test_routes_follow_the_data_and_then_the_default_device(accelerator):
    block = compiled()(lambda x: loops.block_length(100))
    cpu = jax.devices("cpu")[0]
    small, large = (int(block(jax.device_put(1.0, device))) for device in (cpu, accelerator))
    assert large > 10 * small
    with jax.default_device(accelerator):
        assert (block(1.0), block(jax.device_put(1.0, cpu))) == (large, small)


def test_a_cpu_as_the_default_device_overrules_the_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not hardware.on_cpu()
    with jax.default_device(jax.devices("cpu")[0]):
        assert hardware.on_cpu()


@pytest.mark.usefixtures("accelerator_by_default")
def test_a_cpu_never_gets_a_batched_factorisation():
    """Under the caller's `jit` the routes cannot see the data, and two such calls would hang."""
    traced = jax.jit(jax.vmap(js.linalg.cholesky)).trace(np.tile(np.eye(5), (7, 1, 1)))
    on_cpu, on_gpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert "stablehlo.while" in on_cpu
    assert "stablehlo.while" not in on_gpu


@pytest.mark.parametrize("size", [1, 9, 34])
@given(seed=st.integers(0, 2**32), decades=st.integers(0, 40), zeros=st.integers(0, 5))
def test_jacobi_keeps_the_small_singular_values_of_graded_matrices(size, seed, decades, zeros):
    rng = np.random.default_rng(seed)
    scales = np.geomspace(1e9, 10.0 ** (9 - decades), size) * (np.arange(size) < size - zeros)
    matrices = (rng.normal(size=(3, size, size)) + size * np.eye(size)) * scales
    for matrix, values, turn in zip(matrices, *jax.jit(jacobi.svd)(matrices), strict=True):
        assert_allclose(values, svd(matrix, lapack_driver="gesvd")[1], rtol=1e-11)
        assert_allclose(turn @ turn.T, np.eye(size), atol=1e-13)
        assert_allclose(np.linalg.norm(matrix @ turn.T, axis=0), values, rtol=1e-11)


@given(count=st.sampled_from([1, 2, 13, 16]), seed=st.integers(0, 2**32))
def test_a_suffix_scan_keeps_the_order_of_its_factors(count, seed):
    matrices = np.random.default_rng(seed).normal(size=(count, 2, 2))
    expected = [np.linalg.multi_dot([np.eye(2), *matrices[i:]]) for i in range(count)]
    found = jax.jit(loops.suffix_scan, static_argnums=0)(jax.numpy.matmul, matrices)
    assert_allclose(found, expected, atol=1e-9)
