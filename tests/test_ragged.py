"""Many curves with a design each, and work that runs in blocks."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.core.tuning import choose
from jaxsmooth.engines.penalized.banded import BandedProblem
from jaxsmooth.search.criteria import CRITERIA

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(size=120))
X[60:100] = X[60] + 1e-9 * np.arange(40)  # a curve that keeps these has nearly tied knots
pytestmark = pytest.mark.filterwarnings("ignore:.*gave NaN")


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr("jaxsmooth.core.build._MANY_DESIGNS", 2)


def ragged(seed):
    """Four ordinary curves; then nearly tied knots, almost no noise, 6 rows and no rows."""
    rng = np.random.default_rng(seed)
    curves = np.sin(6 * X) + 0.3 * rng.normal(size=(8, len(X)))
    curves[1], curves[2], curves[5] = curves[1] + 1e6, X + rng.normal(size=len(X)), X**2 + 1e-7 * curves[5]
    curves[rng.uniform(size=curves.shape) < 0.1] = np.nan
    curves[:4, 61:100] = curves[5, 61:100] = curves[6, 6:] = curves[7] = np.nan
    return curves, rng.poisson(2.0, size=curves.shape)


@pytest.mark.parametrize("seed", range(5))
def test_each_curve_gets_the_fit_that_it_gets_alone(seed):
    (curves, weights), spline = ragged(seed), js.PSpline(knots=8)
    batch = js.fit(X, curves, spline, weights=weights)
    assert np.delete(batch.problem.system.trusted, 4).tolist() == [True] * 4 + [False] * 3
    assert np.isnan(batch.fitted[7]).all()
    for i in range(7):
        alone = js.fit(X, curves[i], spline, weights=weights[i])
        assert_allclose(np.asarray(batch.fitted)[i], alone.fitted, atol=1e-7, rtol=1e-9)
        assert_allclose(np.asarray(batch.df)[i], alone.df, rtol=1e-6)
        assert_allclose(np.asarray(batch.path.values)[i], alone.path.values, rtol=1e-6)
        assert_allclose(np.asarray(batch.path.scores)[i], alone.path.scores, rtol=1e-6)


def test_other_penalties_and_derivatives():
    (curves, weights), spline = (
        ragged(0),
        js.PSpline(lam=0.3, knots=5, degree=2, penalty="difference", order=1),
    )
    curves, weights = curves[:2], weights[:2]

    def slopes(curves):
        return js.fit(X, curves, spline, weights=weights).predict(X[::30], deriv=1)

    assert isinstance(
        jax.eval_shape(lambda y: js.fit(X, y, spline, weights=weights), curves).problem, BandedProblem
    )
    change = RNG.normal(size=curves.shape)
    found, moved = jax.jit(lambda y: jax.jvp(slopes, (y,), (change,)))(curves)
    alone = js.fit(X, curves[0], spline, weights=weights[0])
    assert_allclose(found[0], alone.predict(X[::30], deriv=1), atol=1e-9)
    assert_allclose(moved[0], alone.matrix(X[::30], deriv=1) @ change[0], atol=1e-9)


@pytest.mark.usefixtures("accelerator_by_default")
def test_it_lowers_for_cuda():
    def fitted(y, weights):
        return js.fit(X, y, js.PSpline(knots=8), weights=weights).fitted

    assert jax.export.export(jax.jit(fitted), platforms=["cuda"])(*ragged(0)).platforms == ("cuda",)


@pytest.mark.parametrize(("criterion", "size"), [("cv", 10**4), ("gcv", 10**7)])
def test_large_grids_run_in_bounded_memory(criterion, size):
    def chosen(problem, grid):
        return choose(problem, js.Grid(grid), CRITERIA[criterion])

    rows = jax.ShapeDtypeStruct((10**5,), float)
    problem = jax.eval_shape(lambda x, y: js.prepare(x, y, js.PSpline()), rows, rows)
    use = jax.jit(chosen).lower(problem, jax.ShapeDtypeStruct((size,), float)).compile().memory_analysis()
    assert use.temp_size_in_bytes + use.output_size_in_bytes + use.argument_size_in_bytes < 5e8
