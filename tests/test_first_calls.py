"""The size of what a first call compiles, which decides how long it takes."""

import functools
import os
import re
import subprocess
import sys

import pytest

# In a process of its own, with the settings that users have. JAX writes out each program that it compiles.
START = """
import sys, jax, numpy as np, jaxsmooth as js
jax.config.update("jax_dump_ir_to", sys.argv[1])
rng = np.random.default_rng(0)
x = rng.uniform(size=(2000, 3))
y = np.sin(8 * x[:, 0]) + rng.normal(size=2000)
"""
# The script, the most programs, and the most equations. Those are about 4% above the counts on jax 0.10.2.
CALLS = {
    "readme": (
        "fit = js.fit(*js.datasets.mcycle()); repr(fit), fit.plot()\n"
        "fit.predict([10, 20], deriv=1), fit.band([10, 20])",
        6,
        6000,
    ),
    "chunked": ("fit = js.fit(x[:, 0], y); repr(fit), fit.plot()", 5, 5500),
    "local": (
        "fit = js.fit(x[:, 0], y, js.LocalPolynomial(), criterion='cv'); repr(fit), fit.plot()",
        5,
        18900,
    ),
    "additive": (
        "fit = js.fit(x, y, js.Additive([js.PSpline(knots=16)] * 3)); repr(fit), fit.plot()",
        8,
        10800,
    ),
    "ragged": (
        "gaps = np.where(rng.uniform(size=(600, 200)) < 0.1, np.nan, 0)\n"
        "fit = js.fit(x[:200, 0], y[:200] + gaps, js.PSpline(knots=30)); fit.fitted",
        4,
        4250,
    ),
}


def test_a_first_plot_loads_nothing_that_only_formulas_and_surfaces_need():
    script = "import sys, jaxsmooth as js; js.fit(*js.datasets.mcycle()).plot(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert not {"pandas", "formulaic", "scipy.optimize", "scipy.spatial"} & set(loaded.split())


def count_equations(text):
    """In a StableHLO module, with each function counted at every call, since XLA compiles it at each."""
    bodies = {part[: part.index("(")].split("@")[1]: part for part in text.split("func.func ")[1:]}

    @functools.cache
    def count(name):
        own = len(re.findall(r'[= ]"?(?:stablehlo|chlo)\.(?!constant|return)', bodies[name]))
        return own + sum(map(count, re.findall(r"(?<!_)call @([^(]+)\(", bodies[name])))

    return count("main")


@pytest.mark.parametrize("name", CALLS)
def test_a_first_call_compiles_no_more_than_it_did(name, tmp_path):
    script, most_programs, most_equations = CALLS[name]
    command = [
        sys.executable,
        "-c",
        START + script + "\nassert not np.any(np.asarray(fit.status))",
        str(tmp_path),
    ]
    subprocess.run(command, check=True, env=os.environ | {"XLA_FLAGS": ""})
    sizes = {path.name: count_equations(path.read_text()) for path in sorted(tmp_path.glob("*.mlir"))}
    assert len(sizes) <= most_programs, sizes
    assert 0.8 * most_equations < sum(sizes.values()) <= most_equations, sizes
