"""`gam`: its formulas, frames, tables, figures and refusals."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxsmooth as js
from jaxsmooth.inference import significance
from jaxsmooth.sklearn import SmoothingRegressor

KNOTS = np.arange(1, 5) / 5
GROWTH = "weight ~ s(day, knots=4, by=diet) + diet + re(chick)"
CHICKS = js.datasets.chicks()


def weak(levels=20):
    """Effects so small that their p-values are moderate, with no random numbers."""
    steps = np.arange(1, 6 * levels + 1)
    noise, z = (np.sin(k * steps**2 * 0.37 + steps) for k in (1, 3))
    g, x, u, site, arm = steps % levels, steps * 0.618 % 1, steps * 0.414 % 1, steps % 7, steps // 3 % 2
    y = 0.25 * np.sin(5 * x) * (arm == 0) + 0.15 * np.sin(g**2) + 0.22 * np.cos(g**3) * z + noise
    y += 0.12 * np.cos(site**2) + 0.12 * np.sin(6 * u)
    return pd.DataFrame(
        {"y": y, "x": x, "u": u, "z": z, "g": g, "site": site, "arm": np.array(["a", "b"])[arm]}
    )


DATA = weak()


@pytest.fixture(scope="module")
def growth():
    return js.gam(GROWTH, CHICKS)


def test_the_tables_match_mgcv():
    """mgcv 1.8-41, by REML, with bs="bs", "cc" and "re" on the same knots."""
    smooths = "s(x, knots=KNOTS, bounds=(0, 1), by=arm) + s(u, knots=KNOTS, period=1)"
    summary = js.gam(f"y ~ {smooths} + arm + re(g) + re(g, z) + re(site)", weak(60)).summary()
    names = ["s(x, by=arm)[a]", "s(x, by=arm)[b]", "s(u)", "re(g)", "re(g, z)", "re(site)"]
    assert list(summary.smooths.index) == names
    assert_allclose(summary.smooths.df, [2.05754, 1, 0, 0, 9.64827, 4.14714], atol=5e-3)
    assert_allclose(summary.smooths.p, [0.0015632, 0.83359, 0.45130, 0.90963, 0.14567, 0.0041462], rtol=2e-3)
    assert_allclose(
        summary.coefficients[["estimate", "se"]], [[0.038603, 0.078020], [-0.018192, 0.076058]], atol=1e-5
    )
    assert_allclose(summary.adjusted_r2, 0.098526, atol=1e-5)


def test_unpenalised_terms_are_least_squares():
    data = DATA.assign(w=1 + DATA.u, year=2000 + DATA.site, flag=DATA.z > 0, kind=DATA.g % 3)
    fit = js.gam("y ~ C(kind) * flag + year + offset(2 * x) + offset(u)", data, weights="w")
    kinds, flag = np.eye(3)[data.kind][:, 1:], data.flag.to_numpy()[:, None]
    basis = np.column_stack([np.ones(120), kinds, flag, data.year, kinds * flag])
    y = data.y - 2 * data.x - data.u
    roots = np.sqrt(data.w.to_numpy())
    solver = np.linalg.pinv(roots[:, None] * basis)
    coef = solver @ (roots * y)
    rss = data.w @ (y - basis @ coef) ** 2
    cov, summary = rss / 113 * solver @ solver.T, fit.summary()
    t = coef / np.sqrt(np.diag(cov))
    assert_allclose(summary.coefficients.T, [coef, coef / t, t, 2 * stats.t.sf(abs(t), 113)], rtol=1e-7)
    assert_allclose(fit.coef, coef, rtol=1e-7)
    assert_allclose(fit.cov, cov, rtol=1e-6)
    statistic = coef[-2:] @ np.linalg.solve(cov[-2:, -2:], coef[-2:]) / 2
    assert list(summary.factors.index) == ["C(kind)", "flag", "C(kind):flag"]
    assert_allclose(summary.factors.iloc[-1], [2, statistic, stats.f.sf(statistic, 2, 113), 113])
    assert_allclose(summary.r2, 1 - rss / (data.w @ (y - np.average(y, weights=data.w)) ** 2))
    assert_allclose(fit.predict(data), basis @ coef + 2 * data.x + data.u)
    assert_allclose(fit.predict(data.drop(columns="u"), exclude="offset(u)"), basis @ coef + 2 * data.x)
    with pytest.raises(ValueError, match="level 7"):
        fit.predict(data.assign(kind=7))


def test_an_effect_between_subjects_is_judged_against_the_subjects():
    """In a balanced study it is the t test on their means."""
    rng, subject = np.random.default_rng(0), np.arange(80) % 8
    y = 0.7 * rng.normal(size=8)[subject] + rng.normal(size=80)
    summary = js.gam("y ~ arm + re(subject)", {"y": y, "subject": subject, "arm": subject < 4}).summary()
    means = np.bincount(subject, y) / 10
    assert_allclose(summary.factors.p, stats.ttest_ind(means[:4], means[4:]).pvalue, rtol=1e-3)
    within = np.sum((y - means[subject]) ** 2) / 72
    between = (np.var(means[:4], ddof=1) + np.var(means[4:], ddof=1)) / 2 - within / 10
    assert_allclose(summary.variances.variance, [between, within], rtol=1e-5)


def test_a_nested_effect_is_found():
    rng, rows = np.random.default_rng(0), np.arange(54)
    worker, machine = rows % 6, rows // 18
    y = 5 * rng.normal(size=6)[worker] + 4 * rng.normal(size=(6, 3))[worker, machine] + rng.normal(size=54)
    data = {"y": y, "w": worker, "m": machine}
    fit = js.gam("y ~ C(m) + re(w) + re(interaction(w, m))", data)
    means = y.reshape(3, 3, 6).mean(axis=1)
    crossed = 3 * np.sum((means - means.mean(0) - means.mean(1, keepdims=True) + means.mean()) ** 2) / 10
    within = np.sum((y - means[machine, worker]) ** 2) / 36
    assert_allclose(fit.summary().variances.variance[1:], [(crossed - within) / 3, within], rtol=1e-5)
    assert fit.summary().variances.p.iloc[1] < 1e-10
    assert_allclose(fit.summary().factors.error_df, 10, rtol=1e-4)
    assert_allclose(fit.predict({"w": 1.0, "m": 0}), fit.fitted[1])


def test_absent_effects_are_rarely_found_and_the_population_band_covers():
    rng, subject, t = np.random.default_rng(0), np.arange(150) % 10, np.linspace(0, 1, 150)
    x = np.column_stack([t, rng.uniform(size=150), subject % 2, subject, rng.integers(8, size=150)])
    curves = np.sin(6 * t) + rng.normal(size=(1000, 10))[:, subject] + 0.5 * rng.normal(size=(1000, 150))
    spline = js.PSpline(knots=6)
    fits = js.fit(x, curves, js.Additive([spline, spline, js.Factor(2), js.Random(10), js.Random(8)]))
    lower, upper = np.asarray(fits.band(x[::5], exclude=[1, 2, 3, 4]))
    assert 0.92 < np.mean((lower < np.sin(6 * t[::5])) & (np.sin(6 * t[::5]) < upper)) < 0.99
    fits = jax.device_get(fits)
    p = [[*(s := fits[i].summary()).smooths.p.iloc[[1, 3]], s.factors.p.iloc[0]] for i in range(300)]
    assert_allclose(np.mean(np.array(p) < 0.05, axis=0), 0.055, atol=0.035)


def test_two_moments_serve_for_many_levels(monkeypatch):
    fit = js.gam("y ~ x + re(g) + re(g, z)", weak(150))
    exact = fit.summary().smooths.p
    monkeypatch.setattr(significance, "_MOST_EIGENVALUES", 100)
    assert_allclose(np.log10(fit.summary().smooths.p), np.log10(exact), atol=0.2)


@given(
    count=st.sampled_from([1, 2, 7, 3000]),
    freedom=st.sampled_from([1, 5, 200, 1e7]),
    logp=st.floats(-30, -0.01),
)
def test_the_tail_of_equal_weights_is_fishers(count, freedom, logp):
    statistic = min(stats.f.isf(10**logp, count, freedom), 1e30)
    expected = stats.f.sf(statistic, count, freedom)
    assert_allclose(
        significance.tail(2 * count * statistic, np.full(count, 2.0), 1, freedom),
        expected,
        rtol=1e-5,
        atol=1e-40,
    )


def test_the_tail_of_unequal_weights_is_their_convolution():
    expected = integrate.quad(
        lambda x: stats.chi2.pdf(x, 2) * stats.chi2.sf(6 - 0.3 * x, 1), 0, 80, points=[20]
    )[0]
    assert_allclose(significance.tail(6, np.array([1, 0.3]), np.array([1, 2]), np.inf), expected, rtol=1e-6)


def as_text(frame):
    return frame.astype({"chick": int, "diet": int}).astype({"chick": str, "diet": str})


def with_gaps(frame):
    """More rows, each with something missing, and with levels that no other row has."""
    more = {
        "weight": [np.nan, 1, 2],
        "day": [3, np.nan, 4],
        "chick": ["new", "1", None],
        "diet": ["9", "1", "1"],
    }
    return pd.concat([pd.DataFrame(more), as_text(frame)], ignore_index=True)


FRAMES = {
    "text": as_text,
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
    "gaps": with_gaps,
    "unused": lambda frame: frame.assign(diet=frame.diet.cat.set_categories([0, 1, 2, 3, 4])),
    "dates": lambda frame: frame.assign(
        day=pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(frame.day, "D")
    ),
    "dictionary": lambda frame: {name: list(column) for name, column in as_text(frame).items()},
    "polars": lambda frame: pl.from_pandas(with_gaps(frame)).cast({"chick": pl.Categorical}),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_data_as_they_are_held_give_one_fit(growth, kind):
    data = FRAMES[kind](CHICKS)
    fit, extra = js.gam(GROWTH, data), 3 * (kind in ("gaps", "polars"))
    summary, expected = fit.summary(), growth.summary()
    assert (summary.n, summary.left_out) == (578, extra)
    assert ("3 more left out" in repr(summary)) == bool(extra)
    assert_allclose(summary.coefficients, expected.coefficients, rtol=1e-5)
    assert_allclose(summary.smooths.df, expected.smooths.df, rtol=1e-5)
    table = fit.to_frame()[extra:]
    assert_allclose(np.sort(table.upper), np.sort(growth.to_frame().upper), rtol=1e-5)
    assert_allclose(fit.predict(data[extra:] if extra else data), table.estimate)


def test_an_enum_keeps_its_order_and_a_date_serves_twice():
    days = pl.Series(np.datetime64("2020-01-01") + 9 * np.arange(120))
    data = pl.from_pandas(DATA).with_columns(pl.col("arm").cast(pl.Enum(["c", "b", "a"])), when=days)
    fit = js.gam("y ~ when + s(when, knots=4, period=pd.Timedelta(days=365)) + arm", data)
    assert list(fit.summary().coefficients.index) == ["Intercept", "when (days)", "arm[T.a]"]
    x = np.column_stack([days.to_numpy().astype(float)] * 2 + [DATA.arm == "a"])
    plain = js.fit(x, DATA.y, js.Additive([js.Linear(), js.PSpline(knots=4, period=365), js.Factor(2)]))
    assert_allclose(fit.fitted, plain.fitted, atol=1e-7)
    assert_allclose(fit.predict(days[:3], exclude="arm"), plain.predict(x[:3], exclude=2), atol=1e-7)
    with pytest.raises(TypeError, match="holds numbers"):
        fit.predict({"when": [1.0], "arm": "a"})


def test_transformations_keep_what_they_learned_and_survive_a_pickle():
    data = DATA.rename(columns={"x": "dose (mg)", "z": "class"})
    with np.errstate(invalid="ignore"):
        fit = js.gam("y ~ s(scale(`dose (mg)`), knots=4) + poly(u, 2) + np.log(Q('class') + 0.9)", data)
    kept = data[data["class"] > -0.9]
    assert fit.n == len(kept) < len(data)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(kept[:5]), np.asarray(fit.fitted)[kept.index[:5]])


def test_what_a_term_takes_from_a_whole_column_is_fixed():
    data = DATA.assign(small=(3 * DATA.g).astype("int8"), y=DATA.y.where(DATA.u < DATA.u.max()))
    terms = "s(x / np.std(x), knots=4) + I((small - small.median()) ** 2) + I(small**3) + bs(u, df=4)"
    fit, kept = js.gam(f"y ~ {terms}", data), data.dropna()
    assert_allclose(fit.predict(data[:2]), fit.fitted[:2])
    assert_allclose(fit.terms[2].predict({"small": 57}), 57**3 * fit.terms[2].coef)
    name = "I((small - small.median()) ** 2)"
    assert_allclose(
        fit.terms[name].predict([0.0]), kept.small.median() ** 2 * fit.summary().coefficients.estimate[name]
    )


def test_a_new_subject_adds_its_variance_to_the_population(growth):
    new, other = ({"day": [0, 10], "diet": diet} for diet in (2, 1))
    population, stranger = growth.to_frame(new, exclude="re(chick)"), growth.to_frame(new | {"chick": 99})
    assert list(population) == ["day", "diet", "estimate", "se", "lower", "upper"]
    assert_allclose(stranger.estimate, population.estimate)
    assert_allclose(stranger.se**2 - population.se**2, growth.summary().variances.variance["re(chick)"])
    gap = growth.difference(new, other, exclude="re(chick)", kind="simultaneous")
    assert_allclose(gap.estimate, population.estimate - np.asarray(growth.predict(other, exclude=2)))
    assert np.all(gap.upper > growth.difference(new, other, exclude="re(chick)").upper)
    assert_allclose(growth.coef[0] + sum(term.fitted for term in growth.terms), growth.fitted)
    assert growth.terms["s(day,knots=4,by=diet)"].name == "s(day, by=diet)"


@pytest.mark.parametrize("term", ["g", "C(g)", "I(g)", "flag", "I(flag * x)", "g:x", "C(g, contr.sum)"])
def test_new_labels_need_not_come_as_categories(term):
    data = DATA.assign(g=pd.Categorical(DATA.g % 3 + 2), flag=DATA.z > 0)
    fit = js.gam(f"y ~ {term}", data)
    for row in range(3):
        new = {"g": int(data.g[row]), "flag": int(data.flag[row]), "x": data.x[row]}
        assert_allclose(fit.predict(new), fit.fitted[row])


def test_each_term_has_its_panel(growth):
    curves, diets, chicks = growth.plot(color=["k", "r"], ls="--")
    assert [ax.get_title().split(", df")[0] for ax in (curves, diets, chicks)] == growth.terms.keys()
    lines = [line for line in curves.lines if line.get_linestyle() == "--"]
    assert [(line.get_label(), line.get_color()) for line in lines] == list(zip("1234", "krkr", strict=True))
    expected = growth.terms[0].predict({"day": lines[2].get_xdata(), "diet": 3})
    assert_allclose(lines[2].get_ydata(), expected)
    assert_allclose(diets.lines[0].get_ydata()[1:], growth.summary().coefficients.estimate[1:])
    assert_allclose(chicks.lines[1].get_ydata(), np.sort(growth.terms[2].coef))
    dots = growth.terms[0].plot(residuals=True, rug=False).lines[1]
    assert_allclose(dots.get_ydata(), np.add(growth.terms[0].fitted, growth.residuals)[CHICKS.diet == 1])


def test_far_from_the_data_a_surface_is_blank_and_sets_no_colour():
    data = DATA.assign(u=DATA.x + 0.2 * DATA.u, y=DATA.y / 20 + 2 * DATA.u + DATA.x**2)
    fit = js.gam("y ~ te(x, u) + z:arm + z:site", data)
    surface, slopes, _ = fit.plot(cmap="magma")
    contours, fitted = surface.collections[0], np.asarray(fit.terms[0].fitted)
    assert np.ptp(contours.levels) < 2 * np.ptp(fitted) < abs(fit.terms[0].predict([0.0, 1.2]))
    assert not any(path.contains_point((0.1, 1.0)) for path in contours.get_paths())
    assert (contours.cmap.name, len(slopes.get_legend().texts)) == ("magma", 2)


def test_labels_stay_text():
    data = DATA.assign(arm=np.where(DATA.arm == "a", "<b>_$x", r"$\bad{$ + __import__('x')"))
    fit = js.gam("y ~ s(x, knots=4, by=arm) + arm", data)
    assert "<b>_" not in fit.summary()._repr_html_()
    assert "&lt;b&gt;_$x" in fit.summary()._repr_html_()
    fit.plot()[0].figure.canvas.draw()


def test_compare_names_formulas_and_keeps_every_digit(growth):
    table = js.compare([growth])
    assert table.loc[GROWTH, "aic"] == growth.aic
    assert f"{float(growth.cv):,.1f}" in repr(table)


def test_shuffled_subjects_do_not_look_correlated():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(1000, size=3000), "noise": rng.normal(size=3000)})
    data["y"] = data.noise + 3 * rng.normal(size=1000)[data.g]
    for rows in (data, data.sort_values("g")):
        assert "correlated" not in repr(js.gam("y ~ re(g)", rows).summary())


def test_errors_take_the_names_of_columns():
    named = js.gam("y ~ x + re(g)", DATA, errors=js.AR1(0.01, floor=0, column="x", by="g"))
    model, errors = js.Additive([js.Linear(), js.Random()]), js.AR1(0.01, floor=0, column=0, by=DATA.g)
    assert_allclose(named.fitted, js.fit(DATA[["x", "g"]], DATA.y, model, errors=errors).fitted, atol=1e-7)


def test_the_regressor_takes_categories_as_factors():
    frame = DATA[["x", "arm"]].assign(again=pd.Categorical(np.where(DATA.arm == "a", 0, DATA.g % 2 + 1)))
    model = SmoothingRegressor().fit(frame, DATA.y)
    assert_allclose(
        model.predict(frame), js.gam("y ~ s(x) + arm + re(again)", frame.assign(y=DATA.y)).fitted, atol=1e-6
    )


REFUSED = {
    "y ~ s(sit)": "Did you mean 'site'",
    "y ~ np.log(arms)": "Did you mean 'arm'",
    "y ~ s(KNOTS[0] + outside)": "'outside'.*no such column",
    "y ~ tee(x, u)": "Did you mean 'te'",
    "y ~ sqrt(x)": "Did you mean 'np.sqrt'",
    "y ~ s(np.logg(x))": "Did you mean 'log'",
    "y ~ s(x, knot=3)": "Did you mean 'knots'",
    "y ~ s(x, k=10)": "knots=k − 4",
    "y ~ factor(g)": "Did you mean 'C'",
    "y ~ I(g^2)": "Write a power",
    "y ~ re(g / site)": "interaction",
    "y ~ re(g:site)": "interaction",
    "y ~ s(x.rank())": "depends on other rows",
    "y ~ lag(x)": "depends on other rows",
    "y ~ pd.cut(x, 3)": "depends on other rows",
    "y ~ s(x, u)": r"te\(a, b\)",
    "y ~ s(x):arm": "by=g",
    "y ~ I(2 * s(x))": "term of its own",
    "y ~ s(arm)": "holds text",
    "arm ~ s(x)": "response arm",
    "y ~ 0 + x": "always has an intercept",
    "s(x)": "y ~ terms",
    "y ~ x + (1 | g)": r"re\(g\)",
    "y ~ s(x": "cannot be read",
    "y ~ te(x, u, knots=[1, 2, 3])": "one for each variable",
    "y ~ s(1 / site)": "1 / site is inf in row 6",
    "y ~ x + C(0 * g)": "has one level",
    "y ~ x + re(y)": r"one row in each.*lies in re\(y\)",
    "y ~ arm + re(g) + re(arm)": r"collinear with.*lies in re\(arm\)\.",
    "y ~ x + s(x, knots=4) + u": r"terms x and s\(x\) are collinear",
    "y ~ C(g) + C(g % 2)": r"C\(g\) and C\(g % 2\) are collinear, through C\(g\)\[T.1\]",
}


@pytest.mark.parametrize("formula", REFUSED)
def test_a_bad_formula_is_named(formula):
    outside = np.arange(120)  # noqa: F841
    with pytest.raises((ValueError, TypeError), match=REFUSED[formula]):
        js.gam(formula, DATA)


def test_a_response_that_is_constant_within_levels_warns():
    with pytest.warns(UserWarning, match="one row for each"):
        js.gam("np.sin(g) ~ x + re(g)", DATA)


def test_a_random_slope_in_dates_pivots_about_the_first():
    dated = DATA.assign(x=np.datetime64("2020-01-01") + pd.to_timedelta(DATA.site, "D"))
    assert_allclose(js.gam("y ~ re(g, x)", dated).fitted, js.gam("y ~ re(g, site)", DATA).fitted)


def test_a_bad_question_is_named(growth):
    with pytest.raises(ValueError, match=r"Did you mean 're\(chick\)'"):
        growth.predict(CHICKS, exclude="re(chik)")
    with pytest.raises(ValueError, match="no column 'chick'"):
        growth.predict({"day": 1, "diet": 1})
    with pytest.raises(TypeError, match="level is 1"):
        growth.predict({"day": 1, "diet": 1, "chick": "1"})
    assert np.isnan(growth.predict({"day": None, "diet": 1, "chick": None}))
    with pytest.raises(ValueError, match="level 5"):
        growth.predict({"day": 1, "diet": 5, "chick": 1})
    with pytest.raises(ValueError, match="as many of each"):
        growth.difference(CHICKS[:2], CHICKS[:3])
    with pytest.raises(ValueError, match="indexes"):
        js.gam(GROWTH, CHICKS, weights=CHICKS.day[::-1])
