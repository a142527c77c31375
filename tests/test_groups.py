"""Groups and shared smoothing, against single fits and the dense definitions."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.optimize import minimize_scalar

import jaxsmooth as js
from jaxsmooth.inputs.groups import blocks, read_labels

RNG = np.random.default_rng(0)
SIZES = {"a": 9, "b": 30, "c": 60}
GROUPS = RNG.permutation(np.repeat(list(SIZES), list(SIZES.values())))
X, W = RNG.uniform(size=len(GROUPS)), RNG.uniform(0.5, 2, len(GROUPS))
Y = np.sin(6 * X + (GROUPS == "b")) + 0.25 * RNG.normal(size=len(X))
NOT_NUMBERS = {
    "summary",
    "difference",
    "errors",
    "family",
    "findings",
    "in_days",
    "inverse",
    "labels",
    "path",
    "smoother",
    "terms",
    "to_frame",
    "to_scipy",
}
NOT_NUMBERS |= {"known_fitted"} | {name for name in dir(js.Fit) if name.startswith("plot")}


def test_each_group_gets_the_fit_that_it_gets_alone():
    x, y, groups = X.copy(), Y.copy(), GROUPS.astype(object)
    x[0], y[1], groups[2], groups[3] = np.nan, np.nan, None, "lone"
    with pytest.warns(UserWarning, match="1 of 4 groups gave NaN, first 'lone'"):
        fits = js.fit_groups(x, y, groups, weights=W)
    jax.eval_shape(lambda: fits.fitted)  # a read under a trace must leave no tracer behind
    assert list(fits) == ["a", "b", "c", "lone"]
    assert np.isnan(np.asarray(fits.fitted)[[0, 2, 3]]).all()
    for j, label in enumerate(SIZES):
        rows = groups == label
        alone = js.fit(x[rows], y[rows], weights=W[rows])
        assert_allclose(np.asarray(fits.fitted)[rows], alone.fitted, atol=1e-6)
        assert_allclose(np.asarray(fits.residuals)[rows], alone.residuals, atol=1e-6)
        assert_allclose(fits[label].fitted, alone.fitted, atol=1e-6)
        assert_allclose(fits.value[j], alone.smoother.lam, rtol=1e-5)


def test_groups_have_every_result_of_a_single_fit():
    spline, points, key = js.PSpline(lam=1e-3, knots=4), np.array([0.4, 0.5]), jax.random.key(0)
    fits, rows = js.fit_groups(X, Y, GROUPS, spline, weights=W), GROUPS == "b"
    alone = js.fit(X[rows], Y[rows], spline, weights=W[rows])
    calls = dict.fromkeys(["predict", "se", "band", "noise"], (points,)) | {"draws": (key, points)}
    for name in [name for name in dir(js.Fit) if name[0] != "_" and name not in NOT_NUMBERS]:
        own, expected = (getattr(fit, name) for fit in (fits["b"], alone))
        if callable(expected):
            own, expected = (method(*calls.get(name, ())) for method in (own, expected))
        assert_allclose(own, expected, rtol=1e-7, err_msg=name)
        if name == "draws":  # the groups draw independently, so each has a key of its own
            assert fits.draws(key, points).shape == (len(fits), *expected.shape)
        elif name != "matrix":
            every = getattr(fits, name)(*calls[name]) if name in calls else getattr(fits, name)
            every = np.stack(every, axis=1) if name == "band" else np.asarray(every)
            assert_allclose(every[rows if len(every) == len(X) else 1], expected, rtol=1e-7, err_msg=name)
    assert_allclose(fits.smoother.knots[1], alone.smoother.knots)
    assert_allclose(fits["b"].to_scipy()(points), alone.predict(points))
    assert_allclose(fits["b"].to_frame(), alone.to_frame(), rtol=1e-7)
    for name in [name for name in dir(js.Fit) if name.startswith("plot")]:
        getattr(fits["b"], name)()
    plt.close("all")
    with pytest.raises(AttributeError, match=r"fits\[label\].matrix"):
        fits.matrix()


def test_a_groups_terms_have_its_own_rows():
    x, model = np.column_stack([X, W]), js.Additive([js.PSpline(lam=1e-3, knots=4), js.Linear()])
    term, rows = js.fit_groups(x, Y, GROUPS, model)["b"].terms[0], GROUPS == "b"
    alone = js.fit(x[rows], Y[rows], model).terms[0]
    assert_allclose([term.fitted, term.residuals], [alone.fitted, alone.residuals], atol=1e-9)


@pytest.mark.parametrize("criterion", ["gcv", "reml"])
def test_shared_groups_minimise_the_score_of_the_whole_table(criterion, monkeypatch):
    monkeypatch.setattr("jaxsmooth.inputs.groups._SPARE_ROWS", 0)  # so that they form two batches
    knots, bounds = np.linspace(0.2, 0.8, 4), (0, 1)
    fits = js.fit_groups(
        X, Y, GROUPS, js.PSpline(knots=knots, bounds=bounds), criterion=criterion, shared=True
    )
    order, basis = np.argsort(GROUPS, kind="stable"), np.asarray(js.basis.bspline(X, knots, bounds))
    basis, y, n = block_diag(*(basis[label == GROUPS] for label in SIZES)), Y[order], len(Y)
    penalty = np.kron(np.eye(3), js.penalty.derivative(knots, bounds))

    def dense(t):
        matrix = basis.T @ basis + np.exp(t) * penalty
        hat = basis @ np.linalg.solve(matrix, basis.T)
        residuals, slack = y - hat @ y, n - np.trace(hat)
        reml = (n - 6) * np.log(y @ residuals) + np.linalg.slogdet(matrix)[1] - (len(penalty) - 6) * t
        return {
            "gcv": residuals @ residuals / slack**2,
            "reml": reml,
            "sigma2": residuals @ residuals / slack,
        }

    start = min(range(-22, 3), key=lambda t: dense(t)[criterion])
    best = minimize_scalar(
        lambda t: dense(t)[criterion], bounds=(start - 1, start + 1), options={"xatol": 1e-8}
    ).x
    assert_allclose(np.log(fits.value), best, atol=1e-5)
    assert_allclose(fits.sigma2, dense(best)["sigma2"], rtol=1e-5)


def test_a_shared_batch_leaves_out_a_hopeless_curve():
    curves = np.stack([Y, np.where(X < 0.9, Y + X**2, np.nan), np.nan * Y])
    grid = np.geomspace(0.02, 0.5, 12)
    with pytest.warns(UserWarning, match="1 of 3 curves gave NaN"):
        fit = js.fit(X, curves, js.PSpline(knots=4), criterion="cv", search=js.Grid(grid**4), shared=True)
    alone = [js.cv(js.prepare(X, y, js.PSpline(knots=4)), grid**4) for y in curves[:2]]
    assert_allclose(fit.path.scores[0], sum(alone), rtol=1e-9)
    assert_allclose(fit.smoother.lam, [grid[np.argmin(sum(alone))] ** 4] * 2 + [np.nan])


@pytest.mark.usefixtures("cpu_routes")
def test_one_huge_group_does_not_multiply_the_memory():
    codes = np.repeat(np.arange(20_001), [10**6] + [7] * 20_000)
    for whole in (False, True):
        cut = list(blocks(codes, whole))
        assert sum(batch.rows.size for batch in cut) < 1.3 * len(codes)
        rows = np.concatenate([batch.rows[: len(batch.members)].ravel() for batch in cut])
        assert np.array_equal(np.sort(rows[rows >= 0]), np.arange(len(codes)))


@pytest.mark.parametrize(
    ("groups", "labels", "codes"),
    [
        ([2, "a", np.nan, 2], [2, "a"], [0, 1, -1, 0]),
        (np.array([2.5, np.nan, 1, 1]), [1, 2.5], [1, -1, 0, 0]),
        ([("b", 1), ("a", 2), None, ("b", 1)], [("a", 2), ("b", 1)], [1, 0, -1, 1]),
        (np.ma.array([3, 3, 1, 9], mask=[0, 0, 0, 1]), [1, 3], [1, 1, 0, -1]),
    ],
)
def test_labels(groups, labels, codes):
    found = read_labels(groups, 4)
    assert (found[0], found[1].tolist()) == (labels, codes)


def test_bad_tables():
    with pytest.raises(ValueError, match="one label for each"):
        js.fit_groups(X, Y, GROUPS[1:])
    with pytest.raises(ValueError, match=r"y\[5\] is inf"):
        js.fit_groups(X, np.where(np.arange(len(Y)) == 5, np.inf, Y), GROUPS)
    with pytest.raises(ValueError, match="`lam` has shape"):
        js.fit(X, np.stack([Y, Y]), js.PSpline(lam=[1, 2]), shared=True)


@pytest.mark.usefixtures("accelerator_by_default")
def test_shared_groups_lower_for_cuda():
    def fitted(x, y):
        return js.fit_groups(x, y, GROUPS, js.PSpline(knots=4), shared=True).fitted

    assert jax.export.export(jax.jit(fitted), platforms=["cuda"])(X, Y).platforms == ("cuda",)
