"""Drawn designs, settings and routes, against the definitions in `js.dense`.

A case fixes all that is static, so it compiles once, and then draws many data sets. The rows lie on a
fixed number of distinct x, so the definition is small however many rows there are.
DIFFERENTIAL=4x25 draws 4 times the cases, with 25 times the data sets for each.
"""

import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import laplace
import numpy as np
import pytest
import quadratic
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from smoothers import cosines, dense_adaptive, dense_penalized, spline_matrices

import jaxsmooth as js
from jaxsmooth.dense.kernels import KERNELS
from jaxsmooth.errors.model import ErrorModel, Findings, solutions
from jaxsmooth.seam.problem import reweight
from jaxsmooth.trees import pytree

ROUNDS, REPEATS = map(int, os.environ.get("DIFFERENTIAL", "1x1").split("x"))
DRAWS = 5 * REPEATS
pytestmark = pytest.mark.filterwarnings("ignore:.*residuals are correlated")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


# Designs.


def draw_levels(rng, count):
    """Distinct values that lie within (0, 1), and perhaps fill only a part of it."""
    u = (np.arange(count) + rng.uniform(0.1, 0.9, count)) / count
    clusters = rng.integers(2, 7)
    u = pick(
        rng,
        u,
        (np.arange(count) + 0.5) / count,
        np.expm1(5 * u) / np.expm1(5),
        1 - np.expm1(3 * u) / np.expm1(3),
        (np.floor(clusters * u) + clusters * u % 1 * pick(rng, 0.03, 0.3)) / clusters,
    )
    width = pick(rng, 1, rng.uniform(0.15, 1))
    return rng.permutation(pick(rng, 0, 1 - width, rng.uniform(0, 1 - width)) + width * u)


def draw_weights(rng, u):
    """Weights, with 0 at scattered rows, along a stretch, or nowhere."""
    weights = pick(rng, np.ones(len(u)), rng.uniform(0.5, 2, len(u)), rng.lognormal(0, 2, len(u)))
    start = pick(rng, 0, 0.6, rng.uniform(0, 0.6))
    low, high = np.quantile(u, [start, start + 0.4])
    return weights * pick(rng, 1, rng.uniform(size=len(u)) > 0.3, (u < low) | (u > high))


class Units(NamedTuple):
    shift: float
    scale: float

    def __call__(self, u):
        return self.shift + self.scale * np.asarray(u)


# Smoothers. Each function draws what is static, and returns a Model.


class Model(NamedTuple):
    settings: Callable  # (rng, units) → the smoother with its value open, and a value
    dense: Callable  # (x, filled-in smoother, weights) → L
    columns: int = 0  # of a matrix x
    inputs: Callable = lambda u, units: units(u)
    levels: int = 96


def separated(x, spline):
    """The basis, with the constant first, and the diagonal of λP. P itself loses digits on uneven knots."""
    basis, order = np.asarray(spline_matrices(x, spline)[0]), spline.order
    if spline.penalty == "difference":
        root = np.diff(np.eye(basis.shape[1]), order, axis=0)
    else:
        columns = js.basis.bspline if spline.period is None else js.basis.periodic
        root = np.asarray(
            js.penalty.derivative_root(spline.knots, spline.bounds, spline.degree, order, columns)
        )
    axes = null_space(np.ones((1, basis.shape[1])))
    _, singular, turn = np.linalg.svd(root @ axes)
    diagonal = np.pad(singular[: basis.shape[1] - spline.nullity] ** 2, (1, spline.nullity - 1))
    return np.column_stack([np.ones(len(x)), basis @ axes @ turn.T]), spline.lam * diagonal


def dense_splines(x, smoother, weights):
    splines = getattr(smoother, "terms", [smoother])
    bases, diagonals = zip(*map(separated, x.reshape(len(x), -1).T, splines), strict=True)
    basis = np.column_stack([np.ones(len(x)), *(basis[:, 1:] for basis in bases)])
    return js.dense.penalized(basis, np.diag(np.hstack([0, *(own[1:] for own in diagonals)])), 1.0, weights)


def dense_tensor(x, smoother, weights):
    """With each margin orthonormal and its penalty diagonal, so that the two λ may lie far apart."""

    def margin(x, spline):
        root, mass = (
            js.penalty.derivative_root(spline.knots, spline.bounds, spline.degree, k)
            for k in (spline.order, 0)
        )
        unit = np.linalg.inv(np.linalg.qr(np.asarray(mass), "r"))
        _, singular, turn = np.linalg.svd(np.asarray(root) @ unit)
        diagonal = np.pad(singular[: len(unit) - spline.order] ** 2, (0, spline.order))
        return np.asarray(spline_matrices(x, spline)[0]) @ unit @ turn.T, spline.lam * diagonal

    bases, diagonals = zip(*map(margin, x.T, smoother.margins), strict=True)
    penalty = np.diag(np.add.outer(*diagonals).ravel())
    return js.dense.penalized(js.basis.row_products(*bases), penalty, 1.0, weights)


def spline_settings(rng, fixed, counts=(3, 12, 30), plain=False):
    """A PSpline. If `fixed`, its basis does not depend on the data."""
    degree = pick(rng, 2, 3, 3) if plain else pick(rng, 1, 2, 3, 3, 5)
    order, count = int(rng.integers(1, min(degree, 2 if plain else 3) + 1)), pick(rng, *counts)
    kind = pick(rng, "array", "array", *["count"] * (not fixed), *["difference", "periodic"] * (not plain))
    bounded = fixed or kind != "count" or pick(rng, True, False)

    def settings(rng, units):
        low, high = pick(rng, (0, 1), (0, 1), (-0.5, 1.25), *[(0.125, 1)] * (not plain and order < 3))
        knots = low + (high - low) * (
            np.arange(1, count + 1) + pick(rng, 0, rng.uniform(-0.4, 0.4, count))
        ) / (count + 1)
        spline = js.PSpline(
            knots=count if kind in ("count", "difference") else units(knots),
            bounds=units([low, high]) if bounded else None,
            degree=degree,
            order=order,
            penalty="difference" if kind == "difference" else None,
            period=units.scale * (high - low) if kind == "periodic" else None,
        )
        unit = 1 if kind == "difference" else (units.scale / (count + 1)) ** (2 * order - 1)
        return spline, unit * 10 ** rng.uniform(-3, 4)

    return settings


def pspline(rng, fixed):
    return Model(spline_settings(rng, fixed), dense_splines)


def banded_pspline(rng, fixed):
    return Model(spline_settings(rng, fixed, (5, 12), plain=True), dense_splines)


def many_knots(rng, fixed):
    return Model(spline_settings(rng, True, (260,), plain=True), dense_splines)


def several(build, *parts):
    def settings(rng, units):
        splines, lams = zip(*(part(rng, units) for part in parts), strict=True)
        return build(*splines), np.array(lams)

    return settings


def additive(rng, fixed):
    parts = spline_settings(rng, fixed), spline_settings(rng, fixed, (3, 12), plain=True)
    return Model(several(lambda *splines: js.Additive(splines), *parts), dense_splines, columns=2)


def tensor(rng, fixed):
    parts = [spline_settings(rng, True, (2, 4), plain=True) for _ in range(2)]
    settings = several(lambda *splines: js.Tensor(splines), *parts)

    def per_area(rng, units):
        smoother, lams = settings(rng, units)
        return smoother, lams / units.scale

    return Model(per_area, dense_tensor, columns=2)


def with_codes(count):
    """A column in its units, the codes of a factor, and a number near 1."""
    return lambda u, units: np.column_stack([units(u[:, 0]), np.argsort(u[:, 1]) % count, 0.5 + u[:, 1]])


def mixed(rng, fixed):
    def settings(rng, units):
        (spline, lam) = part(rng, units)
        effects = [js.Random(40, slope=slope, factor="g") for slope in (False, True)]
        return js.Additive([spline, *effects]), np.append(lam, 10 ** rng.uniform(-2, 3, 2))

    def dense(x, smoother, weights):
        (basis, diagonal), dummies = separated(x[:, 0], smoother.terms[0]), np.eye(40)[x[:, 1].astype(int)]
        penalty = np.diag(np.append(diagonal, np.repeat(smoother.lam[1:], 40)))
        return js.dense.penalized(np.hstack([basis, dummies, dummies * x[:, 2:]]), penalty, 1.0, weights)

    part = spline_settings(rng, fixed, plain=True)
    return Model(settings, dense, columns=2, inputs=with_codes(40))


def by_level(rng, fixed):
    def settings(rng, units):
        spline, lam = part(rng, units)
        return js.Additive([js.By(spline, levels=2), js.Factor(2)]), lam * 10 ** rng.uniform(-1, 1, 2)

    def dense(x, smoother, weights):
        by = smoother.terms[0]
        bases, diagonals = zip(*(separated(x[:, 0], by.term.with_value(lam)) for lam in by.lam), strict=True)
        basis = np.hstack([own * (x[:, 1:2] == code) for code, own in enumerate(bases)])
        return js.dense.penalized(basis, np.diag(np.hstack(diagonals)), 1.0, weights)

    part = spline_settings(rng, fixed, plain=True)
    return Model(settings, dense, columns=2, inputs=lambda u, units: with_codes(2)(u, units)[:, [0, 1, 1]])


def adaptive(rng, fixed):
    def settings(rng, units):
        smoother = js.AdaptiveSpline(knots=units(np.arange(1, 16) / 16), bounds=units([0, 1]), penalties=3)
        return smoother, (units.scale / 16) ** 3 * 10 ** rng.uniform(-2, 3, 3)

    return Model(settings, dense_adaptive)


def penalized(rng, fixed):
    def hats(u, units):
        return np.maximum(1 - np.abs(13 * u[:, None] - np.arange(14)), 0)

    def settings(rng, units):
        penalty = js.penalty.difference(14, pick(rng, 1, 2)) if local else np.diag(np.arange(14.0) ** 4)
        return js.Penalized(penalty), 10 ** rng.uniform(-3, 3)

    local = pick(rng, True, True, False)
    return Model(settings, dense_penalized, inputs=hats if local else lambda u, _: np.asarray(cosines(u)))


def smoothing_spline(rng, fixed):
    def dense(x, smoother, weights):  # a knot of no weight changes nothing, and keeps the shapes fixed
        return js.dense.smoothing_spline(x, smoother.lam, np.maximum(weights, 1e-200))

    return Model(lambda rng, units: (js.SmoothingSpline(), units.scale**3 * 10 ** rng.uniform(-7, 1)), dense)


def local(rng, fixed, kernels=tuple(KERNELS), levels=96):
    kernel, degree = pick(rng, *kernels), pick(rng, 0, 1, 1, 2)
    smoother = js.LocalPolynomial(degree=degree, kernel=kernel)
    return Model(
        lambda rng, units: (smoother, units.scale * 10 ** rng.uniform(-2, 0.5)),
        lambda x, s, w: js.dense.local_polynomial(x, s.bandwidth, degree, kernel, w),
        levels=levels,
    )


def gaussian_tree(rng, fixed):
    return local(rng, fixed, ["gaussian"], levels=600)


def compact_tree(rng, fixed):
    return local(rng, fixed, [name for name in KERNELS if name != "gaussian"], levels=600)


def smooth_compact_tree(rng, fixed):
    return local(rng, fixed, ["biweight", "tricube"], levels=600)


def regressogram(rng, fixed):
    return Model(
        lambda rng, units: (js.Regressogram(), rng.integers(1, 200)),
        lambda x, s, w: js.dense.regressogram(x, s.bins, s.bounds, w),
    )


def polynomial(rng, fixed):
    return Model(
        lambda rng, units: (js.Polynomial(max_degree=6), rng.integers(0, 7)),
        lambda x, s, w: js.dense.polynomial(x, s.degree, w, max_degree=6),
    )


# Routes. Each takes three curves with weights, and gives (fit, y, weights) for those that it fitted.


def alone(fit, x, curves, weights):
    return [(fit(js.fit, x, curves[0], weights=weights[0]), curves[0], weights[0])]


def in_haste(fit, x, curves, weights):
    """As `alone`. The test has the programs take the routes of a first call."""
    return alone(fit, x, curves, weights)


def repeated(fit, x, curves, weights):
    """As `alone`, in the one program that a long loop ends with."""
    with mock.patch("jaxsmooth.core.repeats.THRESHOLD", 0):
        return alone(fit, x, curves, weights)


def jitted(fit, x, curves, weights, function=jax.jit(js.fit, static_argnames="criterion")):  # noqa: B008
    return [(fit(function, x, curves[0], weights=weights[0]), curves[0], weights[0])]


def accelerated(route):
    """The route with its data on what passes for an accelerator."""

    def on_device(fit, *data):
        def placed(function, x, y, *rest, weights):
            x, y, weights = jax.device_put((x, y, weights), jax.devices("cpu")[1])
            return fit(function, x, y, *rest, weights=weights)

        return route(placed, *data)

    on_device.__name__ = f"accelerated_{route.__name__}"
    return on_device


def batch(fit, x, curves, weights):
    fits = fit(js.fit, x, curves, weights=weights[0])
    return [(fits[i], y, weights[0]) for i, y in enumerate(curves)]


def batch_in_parts(fit, x, curves, weights):
    """The fitted values of a huge batch are read a few curves at a time: here two, and then the last two."""
    fits = fit(js.fit, x, np.tile(curves, (7, 1)), weights=weights[0])
    with mock.patch("jaxsmooth.core.read._HUGE", 16 * fits.problem.y.shape[-1]):
        assert_allclose(fits.fitted, fits.predict(x), rtol=1e-12, atol=1e-12)
    return [(fits[i - 3], y, weights[0]) for i, y in enumerate(curves)]


def ragged(fit, x, curves, weights, copies=1):
    gapped = np.where(weights > 0, curves, np.nan)
    scaled = np.where(weights > 0, weights, 1) * np.array([[1], [2], [3]])  # so no two curves agree
    fits = fit(js.fit, x, np.tile(gapped, (copies, 1)), weights=np.tile(scaled, (copies, 1)))
    return [(fits[i - 3], curves[i], scaled[i] * (weights[i] > 0)) for i in range(3)]


def several_ragged(*data):
    return ragged(*data, copies=3)


def many_ragged(*data):
    return ragged(*data, copies=171)


def groups(fit, x, curves, weights):
    labels = np.tile(["a", "b", "c"], len(x))
    fits = fit(js.fit_groups, np.repeat(x, 3, axis=0), curves.T.ravel(), labels, weights=weights.T.ravel())
    return list(zip(fits.values(), curves, weights, strict=True))


def stream(fit, x, curves, weights):
    order = np.argsort(x.reshape(len(x), -1)[:, 0])  # so that each chunk leaves most intervals empty
    chunks = [(x[rows], curves[0, rows], weights[0, rows]) for rows in np.array_split(order, 3)]

    def in_parts(smoother, **options):
        return js.fit_stream([js.stream_sums(chunks[:1], smoother), *chunks[1:]], smoother, **options)

    return [(fit(in_parts), curves[0], weights[0])]


def sharded(fit, x, curves, weights):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    x, y, w = jax.device_put((x, curves[0], weights[0]), NamedSharding(mesh, PartitionSpec("rows")))
    return [(fit(js.fit, x, y, weights=w), curves[0], weights[0])]


@jax.jit
def thin(problem):
    shares = jnp.arange(len(problem.y)) % 5 / 4
    return reweight(problem, problem.design.weights * shares), Findings(kept=shares)


@pytree
class Thinned(ErrorModel):
    """It takes away some or all of each row's weight."""

    def solve(self, batches, tuning):
        return solutions(tuning, tuple(map(thin, batches)))


def reweighted(fit, x, curves, weights):
    found = fit(js.fit, x, curves[0], weights=weights[0], errors=Thinned())
    assert 0 < found.n < np.count_nonzero(weights[0])
    return [(found, curves[0], np.asarray(found.weights))]


# The smoother, the route, the number of rows, and whether the value is tuned. A comment names the size
# beyond which another engine takes over.
CASES = [
    (pspline, alone, 96, True),
    (pspline, alone, 240, False),
    (pspline, alone, 4200, False),  # 4,096 rows: sums by pieces
    (pspline, alone, 20_000, True),  # 8,192 rows: sums in chunks
    (pspline, jitted, 96, True),
    (pspline, batch, 96, False),
    (pspline, ragged, 240, True),
    (pspline, groups, 96, False),
    (pspline, stream, 240, True),
    (pspline, stream, 500_000, False),  # 262,144 rows: a second block
    (pspline, sharded, 240, True),
    (banded_pspline, many_ragged, 96, True),  # 512 curves: banded elimination
    (many_knots, alone, 240, False),  # 256 knots: binary search
    (penalized, alone, 96, True),
    (penalized, stream, 240, False),
    (additive, alone, 96, True),
    (additive, ragged, 240, False),
    (additive, stream, 240, False),
    (additive, sharded, 20_000, False),
    (tensor, alone, 240, True),
    (adaptive, alone, 240, True),
    (smoothing_spline, alone, 96, True),
    (smoothing_spline, alone, 20_000, True),  # 16,384 rows: a sketch for the scan
    (smoothing_spline, jitted, 1200, False),
    (smoothing_spline, ragged, 240, False),
    (smoothing_spline, groups, 96, False),
    (local, alone, 240, True),
    (local, ragged, 96, False),
    (gaussian_tree, alone, 600, False),  # 256 rows: a tree for the scores
    (gaussian_tree, alone, 70_000, True),  # 65,536 rows: a coarser tree for the scan
    (compact_tree, alone, 1200, False),  # 1,024 rows: a tree for the fitted values
    (regressogram, groups, 240, True),
    (polynomial, batch, 240, True),
    (adaptive, stream, 240, False),
    (pspline, reweighted, 480, False),
    (additive, reweighted, 480, False),
    (smoothing_spline, reweighted, 480, False),
    (local, reweighted, 240, False),
    (smoothing_spline, in_haste, 1200, True),  # one chunk
    (gaussian_tree, in_haste, 1200, True),  # every leaf, point by point
    (pspline, in_haste, 240, True),
    (additive, in_haste, 96, True),
    (smooth_compact_tree, in_haste, 1200, False),
    (pspline, accelerated(alone), 4200, True),
    (pspline, accelerated(batch), 96, False),
    (pspline, accelerated(several_ragged), 240, False),  # 8 designs: Jacobi's SVD
    (banded_pspline, accelerated(many_ragged), 96, True),
    (additive, accelerated(alone), 96, True),
    (smoothing_spline, accelerated(alone), 1200, True),
    (smoothing_spline, accelerated(groups), 96, False),
    (gaussian_tree, accelerated(alone), 1200, True),
    (compact_tree, accelerated(alone), 1200, False),
    (pspline, repeated, 96, True),
    (pspline, batch_in_parts, 96, True),
    (additive, batch, 96, False),  # one product for all the curves
    (mixed, alone, 240, True),  # 64 effects: elimination
    (mixed, reweighted, 20_000, False),
    (mixed, accelerated(batch), 240, False),
    (by_level, alone, 240, True),
    (by_level, alone, 4200, False),  # 4,096 rows: a pass for each level
    (by_level, in_haste, 240, False),
]


class BeyondFloat64(Exception):
    """The definition itself changes with the order of the rows, so it can judge nothing."""


def check(fit, model, levels, level, y, weights):
    """Compare a fit with the definition on the weighted means at each distinct x."""
    total = np.bincount(level, weights, len(levels))
    offset, live = y[0], total > 0
    means = np.bincount(level, weights * (y - offset), len(levels)) / np.where(live, total, 1)
    smoother = jax.device_get(fit.smoother)
    matrix = np.asarray(model.dense(levels, smoother, total))
    curve = matrix[:, live] @ means[live]
    tolerance = 1e-8 * np.ptp(y) + 1e-12 * abs(offset)
    predicted = np.asarray(fit.predict(levels)) - offset
    if np.abs(predicted - curve)[live].max() > tolerance:
        again = np.flip(np.asarray(model.dense(levels[::-1], smoother, total[::-1])))[:, live] @ means[live]
        if np.abs(again - curve)[live].max() > 10 * tolerance:
            raise BeyondFloat64
    assert_allclose(predicted[live], curve[live], atol=tolerance, rtol=0)
    assert_allclose(fit.df, np.diag(matrix)[live].sum(), rtol=1e-7)
    used = weights > 0
    residuals = (y - offset - curve[level])[used]
    slack = 2 * tolerance * weights[used] @ (np.abs(residuals) + tolerance)
    assert_allclose(fit.rss, weights[used] @ residuals**2, atol=slack, rtol=0)
    if fit.layout.size:  # a stream has no rows
        assert_allclose(np.asarray(fit.residuals)[used], residuals, atol=tolerance, rtol=0)
        leverage = weights[used] / total[level[used]] * np.diag(matrix)[level[used]]
        assert_allclose(np.asarray(fit.leverage)[used], leverage, atol=1e-7)


def run(case, seed, draw):
    family, route, rows, tuned = CASES[case]
    model = family(np.random.default_rng([case, seed]), fixed=route in (stream, sharded))
    rng = np.random.default_rng([case, seed, draw])
    units = Units(*pick(rng, (0, 1), (0, 1), (-3, 2.0**-10), (1.7e9, 2.0**20)))
    smoother, value = model.settings(rng, units)

    u = np.column_stack([draw_levels(rng, model.levels) for _ in range(model.columns or 1)])
    levels = model.inputs(u if model.columns else u[:, 0], units)
    level = pick(rng, np.arange(rows) % model.levels, rng.integers(model.levels, size=rows))
    signal = np.sin(rng.uniform(2, 9) * (u - u.min(0)) / np.ptp(u, axis=0)).sum(1)[level]
    curves = pick(rng, 0, 0, 1e6) + signal + pick(rng, 0.3, 0.3, 1e-3) * rng.normal(size=(3, rows))
    weights = pick(rng, 1, 1, 1e6) * np.stack([draw_weights(rng, u[level, 0]) for _ in curves])

    if smoother.penalized:
        value *= weights[0].mean() * rows / model.levels
    options = {} if tuned else {"smoother": smoother.with_value(value)}

    def fit(function, *data, **more):
        return function(*data, **{"smoother": smoother} | options | more)

    for found, y, own in route(fit, levels[level], curves, weights):
        check(found, model, levels, level, y, own)
        assert found.converged


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(
    "case", range(len(CASES)), ids=[f"{f.__name__}-{route.__name__}-{rows}" for f, route, rows, _ in CASES]
)
def test_agrees_with_the_definition(case, seed, monkeypatch, accelerator):
    if CASES[case][1] is in_haste:
        monkeypatch.setattr("jaxsmooth.support.programs.PAYBACK", np.inf)
    failures, unjudged = [], []
    for draw in range(DRAWS):
        try:
            run(case, seed, draw)
        except BeyondFloat64:
            unjudged.append(draw)
            print(f"run({case}, {seed}, {draw}) is beyond float64.")
        except (AssertionError, ValueError, UserWarning) as error:
            failures.append(f"run({case}, {seed}, {draw}): {' '.join(str(error).split())[:400]}")
    if failures:
        pytest.fail(f"{len(failures)} of {DRAWS} data sets fail.\n" + "\n".join(failures[:10]), pytrace=False)
    assert len(unjudged) <= DRAWS // 100


@pytest.mark.parametrize("draw", [(19, 0, 46), (18, 3, 75), (11, 3, 31)], ids=["tensor", "sharded", "banded"])
def test_a_rare_draw_where_the_normal_equations_lose_digits(draw):
    run(*draw)


@pytest.mark.parametrize("period", [None, 0.75])
def test_long_untied_data_agree_with_the_normal_equations(period):
    """With equal weights, their Gram matrix is summed over runs of sorted x, unless a period wraps them."""
    for draw in range(DRAWS):
        rng = np.random.default_rng(draw)
        x = draw_levels(rng, 12_000)
        y, weights = np.sin(9 * x) + rng.normal(size=len(x)), 3.0 * (draw_weights(rng, x) > 0)
        bounds = np.quantile(x, pick(rng, [0, 1], [0.1, 0.8])) if period is None else None
        fit = js.fit(
            x, y, js.PSpline(knots=5, lam=1e-3, bounds=bounds, period=period, order=2), weights=weights
        )
        basis, diagonal = separated(x, jax.device_get(fit.smoother))
        gram = basis.T @ (weights[:, None] * basis)
        expected = basis @ np.linalg.solve(gram + np.diag(diagonal), basis.T @ (weights * y))
        assert_allclose(fit.fitted, expected, atol=1e-7)


@pytest.mark.parametrize(("count", "placed"), [(96, False), (600, False), (600, True)])  # 256 rows: chunks
def test_a_spline_under_shared_errors_agrees_with_its_gaussian_process(count, placed, accelerator):
    for draw in range(DRAWS):
        rng = np.random.default_rng([count, draw])
        u = np.sort(draw_levels(rng, count))
        level = rng.permutation(np.append(np.arange(count), rng.integers(count, size=count // 2)))
        y, weights = np.sin(9 * u[level]) + rng.normal(size=len(level)), draw_weights(rng, u[level])
        rho, tied, lam = pick(rng, 0.3, 0.95), pick(rng, 0, 0.5, 1), 10 ** rng.uniform(-5, 0)
        options = {"weights": weights, "errors": js.Neighbours(rho, tied)}
        given = jax.device_put(y, accelerator) if placed else y
        fit = js.fit(u[level], given, js.SmoothingSpline(lam=lam), **options)

        sums, rows, totals = (np.bincount(level, part) for part in (weights, weights > 0, weights * y))
        u, sums, rows, totals = (part[sums > 0] for part in (u, sums, rows, totals))
        sd, ranks = np.sqrt((1 + (rows - 1) * tied) / sums), np.arange(len(u))
        noise = rho ** np.abs(ranks[:, None] - ranks) * np.outer(sd, sd)
        contrasts = null_space(np.vander(u, 2).T)
        covariance = contrasts.T @ (np.abs(u[:, None] - u) ** 3 / 12 / lam + noise) @ contrasts
        matrix = np.eye(len(u)) - noise @ contrasts @ np.linalg.solve(covariance, contrasts.T)
        assert_allclose(fit.predict(u), matrix @ (totals / sums), atol=1e-7)
        assert_allclose(fit.df, np.trace(matrix), rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "route", "rows"),
    [
        ("poisson", "spline", 400),
        ("negative_binomial", "batch", 192),
        ("gamma", "parts", 9000),
        ("poisson", "bins", 66_000),
        ("binomial", "accelerated", 192),
        ("poisson", "haste", 192),
    ],
)
def test_a_family_agrees_with_its_dense_likelihood(name, route, rows, accelerator, monkeypatch):
    if route == "haste":
        monkeypatch.setattr("jaxsmooth.support.programs.PAYBACK", np.inf)
    for draw in range(DRAWS):
        rng = np.random.default_rng([rows, draw])
        u = draw_levels(rng, 48)[np.arange(rows) % 48]
        weights = rng.integers(1, 20, rows) * 1.0
        offset, live = rng.normal(0, pick(rng, 0, 1), rows), draw_weights(rng, u) > 0
        eta = pick(rng, 0, 2) + np.sin(rng.uniform(5, 9) * (u - u.min()) / np.ptp(u)) + offset
        y = laplace.draw(rng, name, np.tile(eta, (40, 1)) if route == "batch" else eta, weights)
        given = jax.device_put(y, accelerator) if route == "accelerated" else y
        smoother = js.SmoothingSpline() if route == "spline" else js.PSpline(knots=6, order=2)
        fit = js.fit(u, given, smoother, family=name, weights=weights * live, offset=offset, criterion="reml")
        fitted, df = (np.asarray(own)[-1] if y.ndim == 2 else own for own in (fit.fitted, fit.df))
        fit, y = (fit[-1], y[-1]) if y.ndim == 2 else (fit, y)
        spline, family = jax.device_get((fit.smoother, fit.family))
        if route == "spline":
            knots = np.unique(u[live])
            spline = js.PSpline(lam=spline.lam, knots=knots[1:-1], bounds=knots[[0, -1]], order=2)
        basis, diagonal = separated(u[live], spline)
        expected, up, down = (
            laplace.dense_fit(family, basis, diagonal * np.exp(step), y[live], weights[live], offset[live])
            for step in (0, 0.003, -0.003)
        )
        assert_allclose(np.asarray(fitted)[live], family.mean(expected.eta), rtol=1e-6)
        assert_allclose(df, expected.leverage.sum(), rtol=1e-6)
        assert abs(up.score - down.score) / 0.006 < 1e-3


@pytest.mark.parametrize(("rows", "route"), [(200, alone), (1200, alone), (1200, accelerated(alone))])
def test_loess_agrees_with_its_definition(rows, route, accelerator):
    """Beyond 256 rows it takes running sums, and the tree across a gap."""
    for draw in range(2 * DRAWS):
        rng = np.random.default_rng([rows, draw])
        u = draw_levels(rng, pick(rng, rows, 96))[
            rng.integers(96, size=rows) if draw % 3 == 2 else slice(None)
        ]
        u = np.resize(u + pick(rng, 0, 1e3) * (u > np.median(u)), rows)
        x, weights = Units(*pick(rng, (0, 1), (1.7e9, 2.0**20)))(u), draw_weights(rng, u)
        y, span = np.sin(9 * u) + rng.normal(size=rows), rng.uniform(0.15, 1)

        def fit(function, *data, span=span, **more):
            return function(*data, js.Loess(span=span), **more)

        ((found, _, _),), live = route(fit, x, y[None], weights[None]), weights > 0
        matrix = np.asarray(js.dense.loess(x, span, 2, weights))[live]
        assert_allclose(np.asarray(found.fitted)[live], matrix @ y, atol=1e-8 * np.ptp(y), rtol=0)
        assert_allclose(np.asarray(found.predict(x))[live], matrix @ y, atol=1e-8 * np.ptp(y), rtol=0)
        assert_allclose(np.asarray(found.leverage)[live], np.diag(matrix[:, live]), atol=1e-8)


def test_a_batch_of_shaped_curves_agrees_with_bounded_least_squares():
    for draw in range(DRAWS):
        rng = np.random.default_rng(draw)
        u = draw_levels(rng, 96)
        curves = np.sin(rng.uniform(-9, 9, (3, 1)) * (u - u.min()) / np.ptp(u)) + 0.3 * rng.normal(
            size=(3, 96)
        )
        weights = np.stack([draw_weights(rng, u) for _ in curves])
        fits = js.fit(u, curves, js.PSpline(knots=12, shape=("increasing", "concave")), weights=weights)
        for i, (y, own) in enumerate(zip(curves, weights, strict=True)):
            fitted, _ = quadratic.solve(*quadratic.matrices(u, jax.device_get(fits[i].smoother)), y, own)
            assert_allclose(np.asarray(fits.fitted)[i, own > 0], fitted[own > 0], atol=1e-8)
