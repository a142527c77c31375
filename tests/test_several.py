"""Several penalties: additive models, surfaces, periodic and adaptive splines, and their search."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space
from smoothers import CASES, additive_matrices, dense_additive, dense_pspline, dense_tensor, sample

import jaxsmooth as js
from jaxsmooth.engines.bases.basis import Basis
from jaxsmooth.smoothers.terms.term import Block, Term
from jaxsmooth.support import loops
from jaxsmooth.trees import pytree, static, traced

PAIR = CASES["Additive"].smoother
SMALL = js.PSpline(knots=8)
MIXED = js.Additive(
    [
        SMALL,
        js.Linear(),
        js.Tensor([js.PSpline(knots=1), js.PSpline(knots=3, period=1.0)]),
        js.PSpline(knots=8, lam=0.01),
    ]
)


def columns(n=150, count=5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, count))
    y = np.sin(6 * x[:, 0]) + x[:, 1] + x[:, -3 % count] ** 2 * np.cos(2 * np.pi * x[:, -2])
    return x, y + 0.3 * rng.normal(size=n), rng.uniform(0.5, 2, n)


X, Y, W = columns()


@pytest.fixture(scope="module")
def mixed():
    return js.fit(X, Y, MIXED, weights=W)


def defined_reml(basis, penalty, nullity, y, weights):
    inner = basis.T @ (weights[:, None] * basis) + penalty
    coef = np.linalg.solve(inner, basis.T @ (weights * y))
    squares, (values, vectors) = weights @ (y * (y - basis @ coef)), np.linalg.eigh(penalty)
    null, free = basis @ vectors[:, :nullity], len(y) - nullity
    logs = np.linalg.slogdet(inner)[1] - np.log(values[nullity:]).sum() - np.log(weights).sum()
    logs -= np.linalg.slogdet(null.T @ (weights[:, None] * null) / weights.mean())[1]
    return free * (1 + np.log(2 * np.pi * squares / free)) + logs


def test_mixed_terms_match_the_definition_term_by_term(mixed):
    assert mixed.smoother.terms[3].lam == 0.01
    assert_allclose(mixed.fitted, dense_additive(X, mixed.smoother, W) @ Y, atol=1e-8)

    bases, penalties = zip(*additive_matrices(X, mixed.smoother), strict=True)
    centred = [null_space(np.sum(basis, axis=0)[None]) for basis in bases]
    parts = [np.ones((len(X), 1)), *map(np.matmul, bases, centred)]
    basis = np.hstack(parts)
    penalty = block_diag(0, *(z.T @ p @ z for z, p in zip(centred, penalties, strict=True)))
    inverse = np.linalg.inv(basis.T @ (W[:, None] * basis) + penalty)
    solver, ends = inverse @ basis.T * W, np.cumsum([part.shape[1] for part in parts])
    assert_allclose(mixed.reml, defined_reml(basis, penalty, 5, Y, W), atol=1e-6)

    for j, x in [(1, X[:, 1]), (2, X[:, 2:4]), (3, X[:, 4])]:
        term, own, rows = mixed.terms[j], slice(ends[j], ends[j + 1]), parts[j + 1]
        assert_allclose(term.predict(x), rows @ solver[own] @ Y, atol=1e-8)
        assert_allclose(term.df, np.trace((solver @ basis)[own, own]), rtol=1e-7)
    assert_allclose(term.matrix(x), rows @ solver[own], atol=1e-8)
    variance = jax.jit(lambda term: term.problem.variance(term.choice.value, x, 0))(term)
    assert_allclose(variance, np.einsum("ij,jk,ik->i", rows, inverse[own, own], rows), rtol=1e-7)
    assert_allclose(term.residuals, mixed.residuals)
    assert_allclose(term.fitted, term.predict(x), atol=1e-12)

    slope = np.ptp(np.asarray(mixed.terms[1].predict([0, 1])))
    assert_allclose(mixed.coef[0], np.mean(mixed.fitted))
    assert_allclose(mixed.coef[13], slope)
    assert_allclose(bases[3] @ mixed.coef[-12:], term.fitted, atol=1e-9)


def test_terms_have_derivatives(mixed):
    curve, surface, x = mixed.terms[3], mixed.terms[2], X[:5, 2:4]
    slope = (curve.predict(x[:, 0] + 1e-5) - curve.predict(x[:, 0] - 1e-5)) / 2e-5
    assert_allclose(curve.predict(x[:, 0], deriv=1), slope, atol=1e-7)
    step = np.array([0, 1e-5])
    slope = (surface.predict(x + step) - surface.predict(x - step)) / 2e-5
    assert_allclose(surface.predict(x, deriv=(0, 1)), slope, atol=1e-6)
    with pytest.raises(ValueError, match="tuple"):
        surface.predict(x, deriv=1)


def test_each_term_is_drawn(mixed):
    axes = mixed.plot()
    curve, points = axes[3].lines[:2]
    assert_allclose(points.get_ydata(), mixed.terms[3].fitted + mixed.residuals)
    assert_allclose(curve.get_ydata(), mixed.terms[3].predict(curve.get_xdata()))
    levels, surface = axes[2].collections[0].levels, mixed.terms[2].predict(X[:, 2:4])
    assert levels[0] < surface.min() < surface.max() < levels[-1]


def test_straight_terms_alone_are_least_squares_for_each_curve_of_a_batch():
    curves = np.stack([Y, W])
    fit = js.fit(X[:, :2] + 1e3, curves, js.Additive([js.Linear()] * 2))
    slopes = np.linalg.lstsq(np.column_stack([X[:, :2], np.ones(len(X))]), curves.T)[0][:2]
    assert_allclose(fit.coef, np.column_stack([curves.mean(axis=1), slopes.T]), atol=1e-10)
    assert_allclose(fit.terms[1].predict(0.0, deriv=1), slopes[1], atol=1e-10)


def test_chunks_cover_each_row_once():
    x, weights = np.random.default_rng(0).uniform(size=(2, 2501))
    total = loops.fold_chunks(lambda total, x, weights: total + x @ weights, 0.0, x, weights, width=2**19)
    assert_allclose(total, x @ weights)
    assert_allclose(loops.map_chunks(jnp.sin, x, 1000), np.sin(x))


@pytest.mark.usefixtures("cpu_routes")
def test_no_whole_basis_is_held():
    """It would have 127 columns."""

    def outcome(x, y):
        fit = js.fit(x, y, js.Additive([js.PSpline(knots=60, lam=1.0)] * 2))
        return fit.fitted, fit.leverage

    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(10**6, 2), (10**6,)]]
    assert jax.jit(outcome).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 8 * 30 * 10**6


def test_a_surface_in_three_variables_matches_its_definition():
    margins = [js.PSpline(knots=k, degree=d, lam=lam) for k, d, lam in [(1, 3, 0.1), (1, 1, 2), (0, 2, 0.01)]]
    fit = js.fit(X[:, :3], Y, js.Tensor(margins), weights=W)
    assert_allclose(fit.fitted, dense_tensor(X[:, :3], fit.smoother, W) @ Y, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"degree": 2, "order": 1, "knots": 1}])
def test_a_periodic_spline_matches_its_definition_and_repeats(options):
    x, y, weights = sample()
    fit = js.fit(3 * x, y, js.PSpline(period=1.1, lam=1e-3, **options), weights=weights)
    assert_allclose(fit.fitted, dense_pspline(3 * x, fit.smoother, weights) @ y, atol=1e-9)
    seam = fit.smoother.bounds[0] + np.array([-1e-9, 1e-9, 7 * 1.1])
    for deriv in range(fit.smoother.degree):
        assert np.ptp(np.asarray(fit.predict(seam, deriv))) < 1e-5
    assert_allclose(fit.to_scipy()(3 * x), fit.fitted, atol=1e-9)


def test_a_periodic_difference_penalty_wraps_around():
    x, y, _ = sample()
    fit = js.fit(x, y, js.PSpline(knots=7, period=0.5, penalty="difference", lam=2.0))
    bounds, steps = fit.smoother.bounds, np.eye(8) - np.roll(np.eye(8), 1, axis=0)
    basis = js.basis.periodic(x, np.linspace(*bounds, 9)[1:-1], bounds)
    assert_allclose(
        fit.fitted, js.dense.penalized(basis, (steps @ steps).T @ steps @ steps, 2.0) @ y, atol=1e-9
    )
    assert_allclose(basis @ fit.coef, fit.fitted, atol=1e-9)


def test_a_periodic_fit_matches_mgcv():
    """gam(y ~ s(x, bs="cc", k=8), knots=list(x=c(0, knots, 1)), method="REML") in mgcv 1.8-41."""
    steps = np.arange(1, 41)
    x = steps * 0.618 % 1 * 3 - 1
    y = np.sin(2 * np.pi * x) + np.cos(17 * steps) / 3
    fit = js.fit(x, y, js.PSpline(period=1, knots=[0.1, 0.25, 0.3, 0.55, 0.7, 0.9]))
    assert_allclose([fit.smoother.lam, fit.df], [5.298625311e-6, 6.9342632038], rtol=1e-5)
    assert_allclose(fit.predict([0.05, 0.4, 0.95]), [0.6335617875, 0.5744843262, -0.1139788464], atol=1e-6)


def overlapping(seed=0):
    """A basis, and three penalties that no coordinates make diagonal. They leave two directions free."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(8, 10))
    roots = [rng.normal(size=(rank, 8)) @ shared for rank in (3, 4, 5)]
    basis = rng.normal(size=(len(Y), 10))
    return basis, roots, basis @ rng.normal(size=10) / 12 + rng.normal(size=len(Y))


@given(logs=st.lists(st.integers(-6, 12), min_size=3, max_size=3))
def test_a_list_of_penalties_stays_exact_however_far_apart_the_lambdas(logs):
    (basis, roots, y), lams = overlapping(), 10.0 ** np.array(logs)
    roots = [np.round(root * 64) / 64 for root in roots[:2]] + [np.eye(10)[:5]]  # so that products are exact
    penalties = [root.T @ root for root in roots]
    fit = js.fit(basis, y, js.Penalized(penalties, lam=lams))
    with mpmath.workdps(50):
        inner = sum((float(lam) * mpmath.matrix(p) for lam, p in zip(lams, penalties, strict=True)), 0)
        coef = mpmath.lu_solve(inner + mpmath.matrix(basis.T @ basis), mpmath.matrix(basis.T @ y))
    assert_allclose(fit.coef, np.array(coef.tolist(), float)[:, 0], atol=1e-8)


@pytest.mark.parametrize("criterion", ["reml", "gcv", "cv"])
def test_a_list_of_penalties_is_tuned_to_the_minimum(criterion):
    basis, roots, y = overlapping()
    penalties = [root.T @ root for root in roots]
    fit = js.fit(basis, y, js.Penalized(penalties), weights=W, criterion=criterion)

    def score(lams):
        if criterion == "reml":
            return defined_reml(basis, np.tensordot(lams, penalties, 1), 2, y, W)
        return getattr(js.dense, criterion)(js.dense.penalized(basis, penalties, lams, W), y, W)

    best, rng = np.asarray(fit.smoother.lam), np.random.default_rng(0)
    others = np.vstack([best * np.exp(0.1 * rng.normal(size=(20, 3))), 10 ** rng.uniform(-3, 2, (50, 3))])
    assert fit.converged
    assert_allclose(getattr(fit, criterion), score(best), rtol=1e-7)
    assert score(best) <= min(map(score, others)) + 1e-5


def test_reml_has_the_gradient_of_a_users_penalty():
    basis, roots, y = overlapping()
    turn = np.random.default_rng(1).normal(size=(10, 10))

    def penalties(step):
        moved = [root + step * root @ turn for root in roots]
        return [root.T @ root for root in moved]

    def defined(step):
        return defined_reml(basis, np.tensordot([1, 2, 3], penalties(step), 1), 2, y, W)

    def reml(step):
        return js.fit(basis, y, js.Penalized(penalties(step), lam=[1, 2, 3]), weights=W).reml

    assert_allclose(jax.jit(jax.jacfwd(reml))(0.0), (defined(1e-5) - defined(-1e-5)) / 2e-5, rtol=1e-6)


def test_the_traces_give_two_derivatives_of_every_total(mixed):
    def derivatives(problem, t):
        def totals(t):
            return jnp.stack(problem.totals(jnp.exp(t)))

        return jax.jacfwd(totals)(t), jax.jacfwd(jax.jacfwd(totals))(t)

    problem, t = mixed.problem.frozen(), np.array([-4.0, -2, -5])
    found = jax.jit(lambda problem: derivatives(problem.near(np.exp(t)), t))(problem)
    for one, other in zip(found, jax.jit(derivatives)(problem, t), strict=True):
        assert_allclose(one, other, atol=1e-9)


@given(seed=st.integers(0, 2**16))
def test_the_search_finds_the_best_of_a_fine_grid(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(80, 2))
    y = rng.uniform(0, 1.5) * np.sin(rng.uniform(0, 20) * x[:, 0]) + x[:, 1] + rng.normal(size=80)
    logs = np.linspace(-8, 6, 29)
    grid = js.fit(x, y, PAIR, search=js.Grid(10 ** np.stack(np.meshgrid(logs, logs), -1).reshape(-1, 2)))
    fit = js.fit(x, y, PAIR)
    assert fit.converged
    assert fit.reml <= grid.reml + 1e-6
    assert_allclose(grid.reml, grid.path.scores.min())


def curve_and_line():
    x, noise = X[:, :2], np.random.default_rng(3).normal(size=len(X))
    basis = np.hstack([js.basis.bspline(column, 30, (0, 1)) for column in x.T])
    noise -= basis @ np.linalg.lstsq(basis, noise)[0]  # so that chance cannot bend the line
    y = np.sin(6 * x[:, 0]) + x[:, 1] + 0.3 * noise
    return x, y


def test_forward_mode_passes_through_the_tuned_lambdas_beside_one_at_infinity():
    def outcome(x, y, weights):
        return js.fit(x, y, PAIR, weights=weights).predict(0.9 * X[:3, :2])

    point, rng = (*curve_and_line(), W), np.random.default_rng(0)
    tangent = jax.jit(lambda *directions: jax.jvp(outcome, point, directions)[1])
    for index in range(3):
        steps = [0.02 * rng.normal(size=a.shape) * (i == index) for i, a in enumerate(point)]
        ahead, behind = (
            outcome(*(a + h * s for a, s in zip(point, steps, strict=True))) for h in (1e-4, -1e-4)
        )
        assert_allclose(tangent(*steps), (ahead - behind) / 2e-4, rtol=1e-5)


def test_an_optimum_at_infinity_converges_under_every_search():
    x, y = curve_and_line()
    fit, descent = js.fit(x, y, PAIR), js.fit(x, y, PAIR, search=js.Descent())
    assert fit.converged & descent.converged & fit.at_bound
    assert_allclose(fit.terms[1].df, 1, atol=1e-6)
    assert_allclose(descent.fitted, fit.fitted, atol=1e-3)
    line = js.fit(x, 1e9 + x @ [2, 3], PAIR)
    assert_allclose(line.df, 3, atol=1e-2)
    assert_allclose(line.fitted - 1e9, x @ [2, 3], atol=1e-6)


@pytest.mark.parametrize("kind", ["skewed", "few levels", "far point", "nearly tied"])
def test_awkward_columns_match_a_single_spline(kind):
    """A model of one term is that spline."""
    x = {
        "skewed": np.exp(12 * X[:, 0]),
        "few levels": np.round(4 * X[:, 0]),
        "far point": np.append(X[1:, 0], 1e6),
        "nearly tied": np.round(4 * X[:, 0]) + 1e-9 * X[:, 1],
    }[kind]
    alone = js.fit(x, Y, js.PSpline())
    fit = js.fit(x[:, None], Y, js.Additive([js.PSpline(lam=alone.smoother.lam)]))
    assert_allclose(fit.fitted, alone.fitted, atol=1e-8)
    assert js.fit(x, Y, js.AdaptiveSpline()).converged


def test_the_adaptive_spline_follows_a_doppler_curve():
    x = np.linspace(0, 1, 1000)
    truth = np.sqrt(x * (1 - x)) * np.sin(2.25 * np.pi / (x + 0.125))
    sigma, rng = 0.4 * truth.std(), np.random.default_rng(0)
    fits = [js.fit(x, truth + sigma * rng.normal(size=1000), js.AdaptiveSpline()) for _ in range(10)]
    assert np.mean([(fit.fitted - truth) ** 2 for fit in fits]) < 0.6 * 0.097 * sigma**2


@pytest.mark.parametrize(
    ("x", "smoother", "options", "message"),
    [
        (X[:, :3], PAIR, {}, "3 columns, but the `terms` take 2"),
        (X[:, :3], CASES["Tensor"].smoother, {}, "3 columns, but Tensor has 2"),
        (X[:, :3], js.Tensor([js.PSpline()] * 3), {}, "39,304 functions.*fewer `knots`"),
        (X[:, [0, 0]] * [1, -3], PAIR, {}, r"Columns \[0, 1\] of `x`.* collinear"),
        (X[:, :2] * [1, 0], PAIR, {}, "Column 1 of `x` is constant"),
        (X[:, :2] * [0, 1], CASES["Tensor"].smoother, {}, "Column 0 of `x` is constant"),
        (X[:, :2], PAIR, {"df": 5}, "One `df` cannot"),
        (X[:, :2], PAIR, {"search": js.Grid([1, 2, 3])}, "last axis length 2"),
        (X[:, :2], js.Additive([SMALL, js.PSpline(lam=-1)]), {}, r"lam\[1\] is -1"),
        (X[:, :2], js.Penalized([np.eye(2), np.eye(3)]), {}, r"`penalty\[1\]` has shape \(3, 3\)"),
        (X[:, :2], js.Penalized([np.eye(2)] * 2, lam=1), {}, "2 penalties"),
        (X[:, 0], js.PSpline(period=-1, lam=1), {}, "`period` must be positive"),
    ],
)
def test_bad_input_is_named(x, smoother, options, message):
    with pytest.raises(ValueError, match=message):
        js.fit(x, Y, smoother, **options)


@pytest.mark.parametrize("bad", [np.triu(np.ones((10, 10))), np.diag(np.arange(10.0) - 1)])
def test_a_bad_penalty_in_a_list_is_named(bad):
    basis, _, y = overlapping()
    with pytest.raises(ValueError, match=r"symmetric and positive semi-definite.*`penalty\[1\]`"):
        js.fit(basis, y, js.Penalized([np.eye(10), bad, np.eye(10)]))


@pytree
class Dummies(Basis):
    count: int = static()

    @property
    def size(self):
        return self.count + 1

    def rows(self, x, deriv):
        return jnp.column_stack([jnp.ones(len(x)), x[:, None] == np.arange(self.count)[None]])

    def coefficients(self, theta):
        return theta[1:]


@pytree
class RandomEffect(Term):
    """A term from outside the package, which is not centred."""

    lam: object = traced(default=None, ndim=0)
    size, centred = 5, False

    def block(self, design):
        basis, held = Dummies(count=4), jnp.arange(5) > 0
        status = jnp.array(0, "int32")
        return Block(
            self, status, basis, basis.own_gram(design), ~held, held[None] * 1.0, jnp.zeros((1, 5, 5))
        )


def test_an_additive_model_takes_any_term():
    x, category = X[:, 0], np.arange(len(X)) % 7 % 4
    y = Y + category
    fit = js.fit(np.column_stack([x, category]), y, js.Additive([js.PSpline(knots=5), RandomEffect()]))
    spline, effect = fit.smoother.terms
    curve, dummies = np.asarray(js.basis.bspline(x, spline.knots, spline.bounds)), np.eye(4)[category]
    basis = np.hstack([curve, dummies])
    penalty = block_diag(
        spline.lam * js.penalty.derivative(spline.knots, spline.bounds), effect.lam * np.eye(4)
    )
    coef = np.linalg.solve(basis.T @ basis + penalty, basis.T @ y)
    assert_allclose(fit.fitted, basis @ coef, atol=1e-8)
    assert_allclose(fit.terms[1].fitted, dummies @ coef[-4:], atol=1e-8)
    assert_allclose(fit.coef[np.r_[0, -4:0]], np.append(np.mean(curve @ coef[:-4]), coef[-4:]), atol=1e-8)
