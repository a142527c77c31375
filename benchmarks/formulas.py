"""Jobs for formulas with random effects. `python -m benchmarks.formulas` checks their tests and bands."""

import argparse
import warnings
from collections import defaultdict
from functools import partial

import numpy as np

import jaxsmooth as js
from benchmarks.harness import Job, Python, R


def subjects(n: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uniform x and a subject, sin(2πx) + its N(0, 1) effect + N(0, 1) noise, and the mean of that."""
    rng = np.random.default_rng(0)
    x, subject = rng.uniform(size=n), rng.integers(count, size=n)
    truth = np.sin(2 * np.pi * x) + rng.normal(size=count)[subject]
    return np.column_stack([x, subject]), truth + rng.normal(size=n), truth


def mixed(x, y):
    return js.gam("y ~ s(x, knots=16) + re(g)", {"y": y, "x": x[:, 0], "g": x[:, 1]}).fitted


_BAM = """fitted(bam(y ~ s(x, bs = "cr", k = 20) + s(g, bs = "re"), discrete = TRUE, nthreads = 2,
  data = data.frame(y, x = x[, 1], g = factor(x[, 2]))))"""
JOBS = {
    "subjects-1e3": Job(
        "A smooth and 1,000 subjects, n = 10⁵",
        partial(subjects, 10**5, 1000),
        {"jaxsmooth": Python(mixed), "mgcv bam": R(_BAM, "mgcv")},
    ),
    "subjects-1e5": Job(
        "A smooth and 10⁵ subjects, n = 10⁶", partial(subjects, 10**6, 10**5), {"jaxsmooth": Python(mixed)}
    ),
}


def study(seed: int, count: int, visits: int, sd: float = 1.0) -> dict[str, np.ndarray]:
    """y follows t and the subject. Nothing else has an effect."""
    rng, n = np.random.default_rng(seed), count * visits
    subject, t = np.arange(n) % count, rng.uniform(size=n)
    y = np.sin(2 * np.pi * t) + sd * rng.normal(size=count)[subject] + 0.5 * rng.normal(size=n)
    others = {name: rng.uniform(size=n) for name in "uvz"} | {"site": np.arange(n) // count % 8}
    arm, batch = np.array(["a", "b"])[subject % 2], np.array(["p", "q", "r"])[rng.integers(3, size=n)]
    return {"y": y, "t": t, "subject": subject, "arm": arm, "batch": batch} | others


# The terms beside s(t), the subjects, their visits and their s.d.
NULLS = [
    ("s(u) + batch + arm + re(subject)", 10, 20, 1),
    ("s(u, knots=8, by=arm) + arm + re(subject)", 20, 10, 1),
    ("s(u, knots=8, by=z) + s(v, period=1, knots=8) + re(subject)", 20, 10, 1),
    ("s(u, knots=8) + s(v, knots=8) + ti(u, v) + re(subject)", 20, 10, 1),
    ("re(subject) + re(subject, u) + re(site)", 40, 16, 1),
    ("arm + re(subject)", 20, 10, 0),
    ("re(subject)", 2000, 3, 0),
]


def check_tests(repeats: int) -> None:
    for terms, count, visits, sd in NULLS:
        found = defaultdict(list)
        for seed in range(repeats):
            summary = js.gam(f"y ~ s(t, knots=8) + {terms}", study(seed, count, visits, sd)).summary()
            printed = {**summary.smooths.p, **summary.factors.p, **summary.variances.p.dropna()}
            for name, p in printed.items():
                found[name].append(p < 0.05)
        absent = [name for name in found if name != "s(t)" and not (name == "re(subject)" and sd)]
        shares = ", ".join(f"{name} {np.mean(found[name]):.3f}" for name in absent)
        print(f"p < 0.05, {count} subjects × {visits}: {shares}", flush=True)


def check_bands(repeats: int) -> None:
    t = np.linspace(0.02, 0.98, 50)
    a, b, curve = {"t": t, "arm": "a"}, {"t": t, "arm": "b"}, np.sin(2 * np.pi * t)
    for count, sd in [(10, 1), (10, 0.2), (100, 1)]:
        covered = []
        for seed in range(repeats):
            data = study(seed, count, 20, sd)
            fit = js.gam("y ~ s(t) + re(subject)", data)
            lower, upper = fit.band(a, exclude="re(subject)")
            fit = js.gam("y ~ s(t, by=arm) + arm + re(subject)", data)
            gap = fit.difference(a, b, kind="simultaneous", exclude="re(subject)")
            covered.append([np.mean((lower < curve) & (curve < upper)), np.all(gap.lower * gap.upper < 0)])
        population, gap = np.mean(covered, axis=0)
        print(
            f"{count} subjects of s.d. {sd}: population {population:.3f}, whole difference {gap:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formulas", description=__doc__)
    parser.add_argument("study", choices=["tests", "bands"])
    parser.add_argument("--repeats", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    (check_tests if arguments.study == "tests" else check_bands)(arguments.repeats)
