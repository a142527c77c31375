"""Factors, `By`, `Interaction` and random effects on plain arrays, against their dense definition."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag, null_space
from smoothers import spline_matrices
from test_several import defined_reml

import jaxsmooth as js
from jaxsmooth.engines.penalized.mixed import MixedProblem
from jaxsmooth.smoothers.terms import additive

SPLINE, LEVELS, N = js.PSpline(knots=3), 40, 230
# Its two terms on the subjects are eliminated, and that on the sites is not.
MIXED = js.Additive(
    [
        js.Random(LEVELS, factor="subject"),
        SPLINE,
        js.Random(5),
        js.Random(LEVELS, slope=True, factor="subject"),
        js.Factor(3),
    ]
)
VARYING = js.Additive(
    [
        js.By(SPLINE, levels=3),
        js.Factor(3),
        js.Factor(2),
        js.Factor((3, 2)),
        js.By(SPLINE),
        js.By(js.Linear(), levels=2),
        js.Interaction([js.PSpline(knots=1), js.PSpline(knots=0)]),
    ]
)


def study(seed=0, n=N):
    rng = np.random.default_rng(seed)
    subject, site, t = rng.integers(LEVELS - 1, size=n), rng.integers(5, size=n), rng.uniform(size=n)
    y = np.sin(5 * t) + rng.normal(size=LEVELS)[subject] + rng.normal(size=LEVELS)[subject] * t
    y += rng.normal(size=5)[site] + subject % 3 + 0.3 * rng.normal(size=n)
    return np.column_stack([subject, t, site, t, subject % 3]), y, rng.uniform(0.5, 2, n)


def survey(seed=0):
    rng = np.random.default_rng(seed)
    (a, b, c, d, z), g, h = rng.uniform(size=(5, N)), rng.integers(3, size=N), rng.integers(2, size=N)
    y = np.sin((3 + g) * a) + g * h + z * np.cos(5 * b) + c * h + np.sin(4 * c * d) + 0.2 * rng.normal(size=N)
    return np.column_stack([a, g, g, h, g, h, b, z, c, h, c, d]), y, rng.uniform(0.5, 2, N)


def centred(x, data, spline):
    """A spline's basis at x that sums to zero over the data, and its penalty without λ."""
    basis, penalty = map(np.asarray, spline_matrices(data, spline))
    axes = null_space(basis.sum(axis=0)[None])
    return np.asarray(spline_matrices(x, spline)[0]) @ axes, axes.T @ penalty @ axes, axes


def term_matrices(term, x, data):
    """The basis at x, and the penalty with its λ."""
    if isinstance(term, js.Random):
        codes = np.where((x[:, 0] >= 0) & (x[:, 0] < term.levels), x[:, 0], term.levels)
        basis = (codes[:, None] == np.arange(term.levels + 1)) * (x[:, 1:] if term.slope else 1.0)
        return basis, float(term.lam) * np.eye(term.levels + 1)
    if isinstance(term, js.Factor):
        cells = list(product(*(range(1, count) for count in np.ravel(term.levels))))
        return np.all(x[:, None] == np.array(cells)[None], axis=2) * 1.0, np.zeros((len(cells),) * 2)
    if isinstance(term, js.Interaction):
        bases, penalties, axes = zip(*map(centred, x.T, data.T, term.margins), strict=True)
        masses = [np.asarray(spline_matrices(x[:, 0], replace(m, order=0))[1]) for m in term.margins]
        masses = [
            z.T @ (m - np.outer(m.sum(0), m.sum(0)) / m.sum()) @ z for m, z in zip(masses, axes, strict=True)
        ]
        each = np.kron(penalties[0], masses[1]), np.kron(masses[0], penalties[1])
        return np.asarray(js.basis.row_products(*bases)), np.tensordot(np.array(term.lam), each, 1)
    if isinstance(term, js.PSpline):
        basis, penalty, _ = centred(x[:, 0], data[:, 0], term)
        return basis, float(term.lam) * penalty
    if term.levels is None:
        basis, penalty = map(np.asarray, spline_matrices(x[:, 0], term.term))
        return basis * x[:, 1:], float(term.lam[0]) * penalty
    dummies = np.eye(term.levels)[x[:, 1].astype(int)]
    if isinstance(term.term, js.Linear):
        return dummies * (x[:, :1] - data[:, 0].mean()), np.zeros((term.levels,) * 2)
    basis, penalty, _ = centred(x[:, 0], data[:, 0], term.term)
    lams = np.broadcast_to(np.array(term.lam), term.levels)
    return np.asarray(js.basis.row_products(dummies, basis)), np.kron(np.diag(lams), penalty)


class Defined(NamedTuple):
    smoother: js.Additive
    data: np.ndarray

    def parts(self, x):
        pairs = zip(self.smoother.terms, map(np.ravel, self.smoother.term_columns), strict=True)
        return [(np.ones((len(x), 1)), np.zeros((1, 1)))] + [
            term_matrices(term, x[:, own], self.data[:, own]) for term, own in pairs
        ]

    def rows(self, x, kept=None):
        """`kept` counts the intercept as −1."""
        parts = enumerate(self.parts(x), -1)
        return np.hstack([basis * (kept is None or j in kept) for j, (basis, _) in parts])

    @property
    def penalty(self):
        return block_diag(*(penalty for _, penalty in self.parts(self.data)))

    def solve(self, y, precision):
        basis = self.rows(self.data)
        inverse = np.linalg.inv(basis.T @ precision @ basis + self.penalty)
        return inverse @ basis.T @ precision @ y, inverse


@pytest.fixture(scope="module", params=["mixed", "varying"])
def case(request):
    (x, y, weights), model = (study(), MIXED) if request.param == "mixed" else (survey(), VARYING)
    fit = js.fit(x, y, model, weights=weights)
    assert isinstance(fit.problem, MixedProblem) == (request.param == "mixed")
    return fit, Defined(fit.smoother, x), y, weights


def test_the_fit_matches_the_definition(case):
    fit, defined, y, weights = case
    x, basis, (theta, inverse) = defined.data, defined.rows(defined.data), defined.solve(y, np.diag(weights))
    hat = basis @ inverse @ basis.T * weights
    assert_allclose(fit.fitted, basis @ theta, atol=1e-8)
    assert_allclose(fit.leverage, np.diag(hat), atol=1e-8)
    assert_allclose(fit.matrix(x[:4]), hat[:4], atol=1e-8)
    assert_allclose(fit.coef[0], theta[0], atol=1e-8)
    shares = np.diag(inverse @ basis.T * weights @ basis)
    ends = np.cumsum([len(p) for _, p in defined.parts(x)])
    assert_allclose([term.df for term in fit.terms], np.add.reduceat(shares, ends[:-1]), atol=1e-6)
    likelihood = -0.5 * np.sum(np.log(2 * np.pi * fit.rss / N / weights) + 1)
    assert_allclose(fit.aic, -2 * likelihood + 2 * (np.trace(hat) + 1))


def test_parts_and_differences_match_the_definition(case):
    fit, defined, y, weights = case
    (theta, inverse), count = defined.solve(y, np.diag(weights)), len(fit.terms)
    a, b = defined.data[:6].copy(), defined.data[[0, 7, 8, 9, 10, 11]].copy()
    if isinstance(fit.problem, MixedProblem):
        a[1, 0], a[2, 2], a[3, 0], b[4, 0], b[0, 1] = -1, 17, LEVELS - 1, a[4, 0], 0.5  # new, idle and alike

    def check(estimate, se, rows):
        assert_allclose(estimate, rows @ theta, atol=1e-7)
        assert_allclose(
            np.square(se), fit.sigma2 * np.sum(rows @ inverse * rows, axis=1), rtol=1e-6, atol=1e-12
        )

    for exclude in ([], [0, 3]):
        kept = set(range(-1, count)) - set(exclude)
        check(fit.predict(a, exclude=exclude), fit.se(a, exclude=exclude), defined.rows(a, kept))
    gap = fit.difference(a, b)
    check(gap.estimate, gap.se, defined.rows(a) - defined.rows(b))
    for j in (0, count - 1):
        own = np.array(fit.smoother.term_columns[j])
        check(fit.terms[j].predict(a[:, own]), fit.terms[j].se(a[:, own]), defined.rows(a, [j]))


def test_reml_is_at_the_minimum_of_its_definition(case):
    fit, defined, y, weights = case
    best, rng = np.minimum(np.asarray(fit.smoother.lam), 1e3), np.random.default_rng(0)

    def score(lams):
        at = defined._replace(smoother=fit.smoother.with_value(lams))
        return defined_reml(at.rows(at.data), at.penalty, int(fit.problem.df_limits()[0]), y, weights)

    assert_allclose(js.reml(fit.problem, best), score(best), atol=1e-5)
    assert fit.reml <= min(score(best * np.exp(0.2 * rng.normal(size=len(best)))) for _ in range(4))


@pytest.fixture(scope="module")
def both():
    """One model, with its effects eliminated and not."""
    x, y, weights = study()
    eliminated = js.fit(x, y, MIXED, weights=weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(additive, "_FEW_EFFECTS", 100)
        renamed = [replace(t, factor="id") if getattr(t, "factor", None) else t for t in MIXED.terms]
        return eliminated, js.fit(x, y, js.Additive(renamed), weights=weights)


def test_elimination_changes_no_result(both):
    eliminated, dense = both
    assert not isinstance(dense.problem, MixedProblem)
    assert_allclose(eliminated.smoother.lam, dense.smoother.lam, rtol=1e-6)
    assert_allclose(eliminated.coef, dense.coef, atol=1e-7)
    assert_allclose(eliminated.cov, dense.cov, atol=1e-7)
    assert_allclose(eliminated.terms[3].cov, dense.cov[53:93, 53:93], atol=1e-7)
    for name in ("smooths", "coefficients", "factors", "variances"):
        assert_allclose(*(getattr(fit.summary(), name) for fit in both), rtol=1e-5)
    x = study()[0][:20]
    for exclude, tolerance in (([0, 2, 3], 1e-5), ([], 0.03)):
        assert_allclose(*(np.subtract(*fit.band(x, exclude=exclude)) for fit in both), rtol=tolerance)


def test_draws_keep_the_levels_apart(both):
    x, fit = study()[0][:6], both[0]
    draws = np.asarray(fit.draws(jax.random.key(0), x, count=4000, noise="constant"))
    gaps = fit.difference(x[:3], x[3:]).se
    assert_allclose(np.std(draws[:, :3] - draws[:, 3:], axis=0), gaps, rtol=0.1)


@given(logs=st.lists(st.floats(-6, 6), min_size=4, max_size=4))
def test_the_traces_over_levels_give_two_derivatives_of_every_total(both, logs):
    mine, dense = (expansion(fit.problem.frozen(), np.exp(logs)) for fit in both)
    for one, other in zip(mine, dense, strict=True):
        assert_allclose(one, other, rtol=1e-6, atol=1e-7)


@jax.jit
def expansion(problem, lam):
    def totals(lam):
        return jnp.stack(near.totals(lam))

    near = problem.near(lam)
    return (
        totals(lam),
        jax.jacfwd(totals)(lam) * lam[None],
        jax.hessian(totals)(lam) * jnp.outer(lam, lam)[None],
    )


SMALL = js.Additive([js.Random(70), js.By(SPLINE, levels=2, shared=True), js.Factor(2)])


def small_study(seed=0):
    rng = np.random.default_rng(seed)
    subject, t = np.arange(N) % 70, rng.uniform(size=N)
    y = np.sin(5 * t + subject % 2) + rng.normal(size=70)[subject] + 0.3 * rng.normal(size=N)
    return np.column_stack([subject, t, subject % 2, subject % 2]), y


def test_a_tuned_fit_has_the_gradient_of_finite_differences():
    (x, y), rng = small_study(), np.random.default_rng(1)

    def outcome(t, y, weights):
        fit = js.fit(jnp.asarray(x).at[:, 1].set(t), y, SMALL, weights=weights)
        return fit.predict(x[:3]) @ np.array([1, -2, 3])

    point = x[:, 1], y, rng.uniform(0.5, 2, N)
    gradients = jax.jit(jax.grad(outcome, (0, 1, 2)))(*point)
    for index, gradient in enumerate(gradients):
        steps = [rng.normal(size=N) * (i == index) for i in range(3)]
        ahead, behind = (
            outcome(*(a + h * s for a, s in zip(point, steps, strict=True))) for h in (1e-6, -1e-6)
        )
        assert_allclose(gradient @ steps[index], (ahead - behind) / 2e-6, rtol=1e-4)


def test_a_map_and_a_batch_give_each_curve_its_own_fit():
    x, curves = small_study()[0], np.stack([small_study(seed)[1] for seed in range(2)])
    alone = [js.fit(x, y, SMALL) for y in curves]
    assert_allclose(
        alone[0].fitted,
        (defined := Defined(alone[0].smoother, x)).rows(x) @ defined.solve(curves[0], np.eye(N))[0],
    )
    for fits in (js.fit(x, curves, SMALL), jax.jit(jax.vmap(lambda y: js.fit(x, y, SMALL)))(curves)):
        assert_allclose(fits.predict(x, exclude=0), [fit.predict(x, exclude=0) for fit in alone], atol=1e-7)
    assert_allclose(fits[1].summary().smooths, alone[1].summary().smooths, rtol=1e-6)


def test_the_panels_of_unpenalised_terms_show_their_fits():
    x, y, weights = survey()
    fit = js.fit(x, y, VARYING, weights=weights)
    cells, lines = (fit.terms[j].plot() for j in (3, 5))
    points = [[0, 1], [1, 1], [2, 1]]
    assert_allclose(cells.lines[1].get_ydata(), fit.terms[3].predict(points), atol=1e-12)
    lengths = [np.ptp(segment[:, 1]) for segment in cells.collections[1].get_segments()]
    assert_allclose(lengths, 2 * stats.t.isf(0.025, N - fit.df) * fit.terms[3].se(points), atol=1e-12)
    assert_allclose([np.polyfit(*line.get_data(), 1)[0] for line in lines.lines[::2]], fit.terms[5].coef)


def test_the_levels_get_more_knots_even_if_their_misfits_cancel():
    x, level = np.repeat(np.linspace(0, 1, 1000), 2), np.arange(2000) % 2
    truth = np.sin(130 * x) * (2 * level - 1)
    y = truth + 0.3 * np.random.default_rng(0).normal(size=2000)
    fit = js.fit(np.column_stack([x, level]), y, js.Additive([js.By(js.PSpline(), levels=2)]))
    assert np.std(fit.fitted - truth) < 0.15


def test_labels_of_any_kind_give_the_fit_of_their_codes():
    x, y = small_study()
    order, coded = np.random.default_rng(0).permutation(70), js.fit(x, y, SMALL)
    frame = pd.DataFrame({"id": 1000 + 7 * order[x[:, 0].astype(int)], "t": x[:, 1], "arm": x[:, 2] > 0})
    frame["kind"] = np.where(frame.arm, "treated", "control")
    fit = js.fit(frame, y, js.Additive([js.Random(), js.By(SPLINE, shared=True), js.Factor()]))
    assert_allclose(fit.band(frame[:9]), coded.band(x[:9]), atol=1e-7)
    assert fit.terms.keys() == ["re(id)", "s(t, by=arm)", "kind"]
    assert_allclose(fit.terms["kind"].predict(["control", "treated"]), [0, coded.coef[-1]], atol=1e-7)
    assert list(fit.to_frame().kind) == list(frame.kind)
    with pytest.raises(ValueError, match=r"level 'treatd'.*Did you mean 'treated'"):
        fit.predict(frame.assign(kind="treatd"))


def test_correlated_errors_within_levels_match_the_definition():
    x, y = small_study()
    fit = js.fit(x, y, SMALL, errors=js.AR1(length=0.2, floor=0, column=1, by=x[:, 0]))
    precision = np.linalg.inv(np.exp(-np.abs(x[:, 1:2] - x[:, 1]) / 0.2) * (x[:, :1] == x[:, 0]))
    defined = Defined(fit.smoother, x)
    basis, (theta, inverse) = defined.rows(x), defined.solve(y, precision)
    assert_allclose(fit.fitted, basis @ theta, atol=1e-7)
    assert_allclose(fit.leverage, np.diag(basis @ inverse @ basis.T @ precision), atol=1e-7)
    assert_allclose(
        fit.aic - 2 * fit.df - 2, N * np.log(2 * np.pi * np.e * fit.rss / N) - np.linalg.slogdet(precision)[1]
    )
    with pytest.raises(ValueError, match="as `by`"):
        js.fit(x, y, SMALL, errors=js.AR1(length=0.2, floor=0, column=1, by=x[:, 2]))


@pytest.mark.usefixtures("cpu_routes")
def test_memory_is_linear_in_the_levels():
    def outcome(x, y):
        fit = js.fit(x, y, js.Additive([js.PSpline(), js.Random(10**5)]))
        return fit.fitted, fit.se(x[:100])

    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(10**6, 2), (10**6,)]]
    assert jax.jit(outcome).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 10**9


def test_a_bad_code_never_gives_a_number():
    x, y = small_study()
    bad = np.where(np.arange(N)[:, None] == 3, [0, 0.5, 0, 2], x)
    assert jax.jit(lambda x: js.fit(x, y, SMALL).status)(bad) == js.Status.BAD_CODES
    fit = js.fit(x, y, SMALL)
    assert np.isnan(jax.jit(fit.predict)(bad[:5])).tolist() == [False, False, False, True, False]
    with pytest.raises(ValueError, match="Column 3 holds a factor"):
        fit.predict(bad)
    with pytest.raises(ValueError, match="3 labels, but `levels` is 2"):
        js.fit(bad, y, SMALL)
    with pytest.raises(ValueError, match="needs its number of `levels`"):
        jax.jit(lambda x: js.fit(x[:, :1], y, js.Additive([js.Random()])).df)(x)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        js.fit(x[:, :2], y, js.Additive([js.Random(10**6), js.PSpline(knots=200)]))
