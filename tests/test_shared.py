"""What every smoother must satisfy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from smoothers import CASES, sample

import jaxsmooth as js

X, Y, W = sample()
X_NEW = np.array([0.13, 0.5, 0.77])


@pytest.fixture(params=CASES, scope="module")
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def tuned(case):
    return js.fit(case.inputs(X), Y, case.smoother, weights=W)


def fixed(case):
    return case.smoother.with_value(case.value)


def test_agrees_with_the_dense_definition(case):
    x = np.where(np.arange(len(X)) < 4, X[10], X)  # with ties
    weights = np.where(np.arange(len(X)) == 20, 0, W)
    fit = js.fit(case.inputs(x), Y, fixed(case), weights=weights)
    matrix = np.asarray(case.dense(case.inputs(x), fit.smoother, weights))
    assert_allclose(fit.matrix(), matrix, atol=1e-9)
    assert_allclose(fit.fitted, matrix @ Y, atol=1e-9)
    assert_allclose(fit.residuals, Y - matrix @ Y, atol=1e-9)
    assert_allclose(fit.predict(case.inputs(x)), matrix @ Y, atol=1e-9)
    assert_allclose(fit.leverage, np.diag(matrix), atol=1e-9)
    assert_allclose(fit.df, js.dense.df(matrix, weights), rtol=1e-9)
    for score in ("rss", "cv", "gcv"):
        assert_allclose(getattr(fit, score), getattr(js.dense, score)(matrix, Y, weights), rtol=1e-9)


def test_standard_errors_follow_their_definition(case):
    x = case.inputs(X)
    fit = js.fit(x, Y, fixed(case), weights=W)
    matrix = np.asarray(fit.matrix())
    variance = np.diag(matrix) / W if case.smoother.penalized else matrix**2 @ (1 / W)
    assert_allclose(fit.se(x), np.sqrt(fit.sigma2 * variance), rtol=1e-8)


def test_sampling_errors_follow_their_definition(case):
    x, points = case.inputs(X), case.inputs(X_NEW)
    fit = js.fit(x, Y, fixed(case), weights=W)
    factors = np.linspace(0.1, 4, len(fit.problem.y))

    @jax.jit
    def found(problem, value):
        error = problem.sampling_error(value, factors)
        draws = jax.lax.map(lambda key: error.draw(key, points, 0), jax.random.split(jax.random.key(0), 2000))
        return error.variance(points, 0), draws.var(axis=0)

    variance, drawn = found(fit.problem, fit.choice.value)
    expected = fit.matrix(points) ** 2 @ (fit.layout.restore(factors) / W)
    assert_allclose(variance, expected, rtol=1e-7)
    assert_allclose(drawn, expected, rtol=0.12)


def test_a_95_percent_band_covers_without_waste(case, tuned):
    x, truth = case.inputs(X), np.sin(6 * X)
    curves = truth + 0.25 * np.random.default_rng(0).normal(size=(200, len(X))) / np.sqrt(W)
    fit = js.fit(x, curves, tuned.smoother, weights=W)
    if isinstance(case.smoother, js.Regressogram):  # its band is for the mean of each bin
        truth = np.array(js.fit(x, truth, tuned.smoother, weights=W).fitted)
    lower, upper = np.array(fit.band(x))
    assert np.mean((lower < truth) & (truth < upper)) > 0.92
    errors = np.sqrt(np.mean((np.array(fit.fitted) - truth) ** 2, axis=0))
    assert np.mean(upper - lower) < 1.5 * 2 * 1.96 * errors.mean()


def test_cv_is_real_leave_one_out(case):
    x = case.inputs(X)
    fit = js.fit(x, Y, fixed(case), weights=W)
    left_out = [
        js.fit(x, Y, fit.smoother, weights=W * kept).fitted[i] for i, kept in enumerate(1 - np.eye(len(X)))
    ]
    assert_allclose(fit.cv, W @ (Y - np.array(left_out)) ** 2, rtol=1e-9)


def test_the_filled_in_smoother_gives_the_same_curve(case):
    fit = js.fit(case.inputs(X), Y, case.smoother)
    assert_allclose(js.fit(case.inputs(X), Y, fit.smoother).fitted, fit.fitted, atol=1e-12)


@given(
    seed=st.integers(0, 2**16),
    x_scale=st.sampled_from([2.0**-20, 1, 3e7]),
    x_shift=st.sampled_from([0, -1, 2000]),
    y_scale=st.sampled_from([1e-9, 1, -1e12]),
    y_shift=st.sampled_from([0, 1e7]),
    w_scale=st.sampled_from([1e-8, 1, 1e8]),
)
def test_order_and_units_do_not_matter(case, tuned, seed, x_scale, x_shift, y_scale, y_shift, w_scale):
    x, order = np.asarray(case.inputs(X)), np.random.default_rng(seed).permutation(len(X))
    moved = x_scale * (x if isinstance(case.smoother, js.Penalized) else x + x_shift)
    fit = js.fit(moved[order], y_scale * (Y + y_shift)[order], case.smoother, weights=w_scale * W[order])
    assert_allclose(np.asarray(fit.fitted) / y_scale - y_shift, np.asarray(tuned.fitted)[order], atol=2e-6)


def test_missing_rows_are_as_if_deleted(case):
    x, y, weights = X.copy(), Y.copy(), W.copy()
    gone = np.argsort(X)[[0, 5, 17, 30, 31]]
    x[gone[0]], y[gone[1]], weights[gone[2]] = np.nan, np.nan, np.nan
    y[gone[3]], weights[gone[3]] = np.inf, 0
    y = np.ma.array(y, mask=np.arange(len(y)) == gone[4])
    fit = js.fit(case.inputs(x), y, case.smoother, weights=weights)
    clean = js.fit(
        case.inputs(np.delete(X, gone)), np.delete(Y, gone), case.smoother, weights=np.delete(W, gone)
    )
    assert fit.n == len(X) - 5
    assert_allclose(fit.fitted, clean.predict(case.inputs(x)), atol=1e-6)
    assert np.isnan(fit.fitted[gone[0]])
    assert not np.any(np.asarray(fit.leverage)[gone])


def test_batches_jit_and_vmap_agree_with_a_loop(case):
    x = case.inputs(X)
    curves = np.stack([Y, Y + np.cos(9 * X), np.where(np.arange(len(X)) % 7, Y, np.nan)])
    alone = [js.fit(x, y, case.smoother) for y in curves]
    mapped = jax.jit(jax.vmap(js.fit, (None, 0, None)))(x, curves, case.smoother)
    for batch in (js.fit(x, curves, case.smoother), mapped):
        assert_allclose(batch.fitted, [fit.fitted for fit in alone], atol=1e-6)
        assert_allclose(batch.df, [fit.df for fit in alone], rtol=1e-6)
        assert_allclose(batch[2].predict(case.inputs(X_NEW)), alone[2].predict(case.inputs(X_NEW)), atol=1e-6)
        assert batch.n.tolist() == [int(fit.n) for fit in alone]


def test_gradients_of_a_tuned_fit_match_finite_differences(case):
    def outcome(x, y, weights):
        fit = js.fit(case.inputs(x), y, case.smoother, weights=weights, errors=js.Independent())
        return fit.predict(case.inputs(X_NEW)) @ X_NEW + fit.fitted[3] + fit.gcv + fit.cv

    point = (X, Y, W)
    gradients = jax.jit(jax.grad(outcome, (0, 1, 2)))(*point)
    for index in range(0 if case.smooth else 1, 3):
        direction = np.random.default_rng(index).normal(size=len(X)) * (0.02 if index == 0 else 1)

        def moved(step, index=index, direction=direction):
            return outcome(*(a + step * direction if i == index else a for i, a in enumerate(point)))

        assert_allclose(gradients[index] @ direction, (moved(1e-4) - moved(-1e-4)) / 2e-4, rtol=2e-5)


@pytest.mark.parametrize("name", ["PSpline", "NadarayaWatson"])
def test_gradients_pass_through_a_batch_with_weights_of_its_own(name):
    def outcome(weights):
        return js.fit(X, Y, CASES[name].smoother, weights=weights).df

    weights, direction = np.stack([W, W[::-1]]), np.sin(50 * X)
    gradient = jax.jit(jax.grad(lambda weights: outcome(weights).sum()))(weights)
    expected = [(outcome(w + 1e-4 * direction) - outcome(w - 1e-4 * direction)) / 2e-4 for w in weights]
    assert_allclose(gradient @ direction, expected, rtol=2e-5)


def test_new_data_of_a_similar_size_do_not_compile(case, compiles):
    def run(n):
        fit = js.fit(inputs[n], sample(n, seed=n)[1], case.smoother)
        return fit.fitted, fit.df, fit.residuals, fit.predict(inputs[n][: n // 2])

    inputs = {n: np.asarray(case.inputs(sample(n, seed=n)[0])) for n in (48, 61, 130)}
    run(48)
    assert not compiles(lambda: (run(61), run(130)))


@pytest.mark.usefixtures("accelerator_by_default")
def test_lowers_for_cuda(case):
    def outcome(x, y):
        fit = js.fit(case.inputs(x), y, case.smoother)
        return fit.fitted, fit.leverage, fit.predict(case.inputs(jnp.asarray(X_NEW)))

    big = jax.ShapeDtypeStruct((20_000,), float)
    assert jax.export.export(jax.jit(outcome), platforms=["cuda"])(big, big).platforms == ("cuda",)


def test_bad_values_under_jit_give_nan_and_a_status(case):
    x, bad = case.inputs(X), np.arange(len(X)) == 5
    curves = np.stack([Y, np.where(bad, np.inf, Y), Y, np.nan * Y])
    weights = np.stack([W, W, np.where(bad, -1, W), W])
    fit = jax.jit(js.fit)(x, curves, fixed(case), weights=weights)
    assert fit.converged.tolist() == [True, False, False, False]
    assert fit.status[1:3].tolist() == [js.Status.INFINITE_DATA, js.Status.BAD_WEIGHTS]
    assert np.isfinite(fit.fitted[0]).all()
    assert np.isnan(fit.fitted[1:]).all()
