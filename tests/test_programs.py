"""What is compiled, when it is compiled again, and how much of it is kept."""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxsmooth as js
from jaxsmooth.support import programs

X, Y = js.datasets.mcycle()


def miss(target, problem, lam):
    return (js.df(problem, lam) - target) ** 2


@pytest.mark.parametrize("options", [{}, {"errors": js.Robust()}, {"shared": True}], ids=str)
def test_a_criterion_reads_what_it_captures_afresh(options):
    scale, target, y = {}, np.zeros(2), [Y, -Y] if "shared" in options else Y

    def criterion(problem, lam):
        return miss(scale["now"] * (target * np.ones(2)).sum() * problem.n / len(X), problem, lam)

    for scale["now"], target[:] in [(1, 3), (2, 3), (2, 4)]:
        fit = js.fit(X, np.sin(np.array(y)) + X, js.PSpline(knots=20), criterion=criterion, **options)
        assert_allclose(fit.df, scale["now"] * target.sum(), rtol=1e-4)


def test_an_unchanged_criterion_and_a_partial_do_not_compile_again(compiles):
    def df(criterion):
        return js.fit(X, Y, js.PSpline(), criterion=criterion).df

    def nine(problem, lam):
        return miss(9.0, problem, lam)

    assert_allclose([df(Partial(miss, 10.0)), df(nine)], [10, 9], rtol=1e-5)
    assert not compiles(lambda: assert_allclose([df(Partial(miss, 12.0)), df(nine)], [12, 9], rtol=1e-5))


def test_a_prior_reads_what_it_captures_afresh(compiles):
    def mean_df(prior):
        return np.mean(np.asarray(js.sample(jax.random.key(0), X, Y, js.PSpline(), prior=prior, draws=50).df))

    def near(centre, df):
        return -20 * (df - centre) ** 2

    centre = {}
    prior = js.Prior(df=lambda df: near(centre["now"], df))
    for centre["now"] in (11.0, 16.0):
        assert abs(mean_df(prior) - centre["now"]) < 0.3
    mean_df(js.Prior(df=Partial(near, 11.0)))
    assert not compiles(lambda: assert_allclose(mean_df(js.Prior(df=Partial(near, 16.0))), 16, atol=0.3))


@pytest.mark.usefixtures("cpu_routes")
def test_batches_of_a_similar_length_do_not_compile(compiles):
    def run(n):
        fit = js.fit(X[:n], [Y[:n], -Y[:n], 2 * Y[:n]])
        return fit.fitted, fit.residuals, fit.df

    run(133)
    assert not compiles(lambda: (run(90), run(61)))


@pytest.mark.parametrize("errors", [None, js.Robust()], ids=str)
def test_each_class_of_sizes_compiles_once(errors, compiles):
    def run(n):
        x = np.linspace(0, 1, n)
        fit = js.fit(x, np.sin(9 * x**2) + np.cos(np.arange(n) ** 2.0), spline, errors=errors)
        return fit.fitted, fit.df, fit.predict(x)

    spline = js.PSpline(lam=0.1, knots=13)  # no other test has compiled it
    for first, last in [(257, 1024), (4097, 8192)]:
        assert compiles(partial(run, first))
        assert not compiles(partial(run, last))


@pytest.mark.usefixtures("cpu_routes")
def test_a_program_is_compiled_in_haste_and_then_once_more_in_full(compiles, monkeypatch):
    monkeypatch.setattr("jaxsmooth.support.programs.PAYBACK", 250_000)
    sine = programs.compiled(work=lambda x: 100_000)(lambda x: jax.numpy.sin(x))
    calls = [compiles(lambda: assert_allclose(sine(X), np.sin(X))) for _ in range(5)]
    assert calls == [True, False, True, False, False]

    # Options are refused inside a transformation, even where no argument is traced.
    fresh = programs.compiled(work=lambda x: 1)(lambda x: jax.numpy.sin(x))
    assert_allclose(jax.jit(jax.grad(lambda a: a * fresh(1.0) + fresh(a)))(2.0), np.sin(1) + np.cos(2))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the memory maps.")
def test_old_programs_give_up_their_memory_maps():
    """In a process of its own, and with a low limit that a few programs reach."""
    script = """
import jaxsmooth as js
from jaxsmooth.support import programs
x, y = js.datasets.mcycle()
js.fit(x, y, js.PSpline(lam=1.0)).df
programs._MOST_MAPS, programs._LEAST_ROOM = programs.count_maps() + 1, 1
for knots in range(3, 9):
    assert 2 < js.fit(x, y, js.PSpline(lam=1.0, knots=knots)).df < knots + 4
    print(programs.count_maps() - programs._MOST_MAPS)
print(programs._MOST_MAPS - programs._uncleared)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True).stdout
    *excess, one_setting = map(int, output.split())
    assert max(excess) < 2 * one_setting


def test_a_repeated_small_fit_becomes_one_program_and_keeps_its_form(compiles, monkeypatch):
    monkeypatch.setattr("jaxsmooth.core.repeats.THRESHOLD", 2.5 * (256 + programs.CALL))
    x, y = js.datasets.mcycle()
    fits = []

    def fit(spline=js.PSpline(knots=7)):  # noqa: B008
        fits.append(js.fit(x, y, spline))
        return fits[-1].fitted

    assert [compiles(fit) for _ in range(4)][1:] == [False, True, False]
    assert jax.tree.structure(fits[0]) == jax.tree.structure(fits[-1])
    assert_allclose(fits[-1].fitted, fits[0].fitted, rtol=1e-7)
    assert [fit(js.PSpline(knots=7, lam=[1.0, 2])).shape for _ in range(4)] == [(2, len(x))] * 4


def test_a_huge_batch_is_read_inside_a_jit_that_closes_over_it(monkeypatch):
    x, y = js.datasets.mcycle()
    fit = js.fit(x, np.outer(np.arange(1.0, 22), y), js.PSpline(knots=7, lam=1.0))
    monkeypatch.setattr("jaxsmooth.core.read._HUGE", 16 * fit.problem.y.shape[-1])
    assert_allclose(jax.jit(lambda scale: scale * fit.fitted)(2.0), 2 * fit.predict(x), rtol=1e-9)
