"""Values from R packages and from high-precision arithmetic. Each case's `about` gives its source."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxsmooth as js

FOLDER = Path(__file__).parent / "reference"
CASES = [case for name in ("hard", "mcycle") for case in json.loads((FOLDER / f"{name}.json").read_text())]


def column(values):
    """Whole numbers stay whole, as a user would pass them, and null is NaN."""
    return np.array([np.nan if value is None else value for value in values])


def run(case):
    if "data" in case:
        x, y, weights = np.loadtxt(FOLDER / "mcycle.csv", delimiter=",", skiprows=1, unpack=True)
        weights = weights if case["weighted"] else None
    else:
        x, y, weights = (column(case[name]) if name in case else None for name in ("x", "y", "weights"))
    search = js.Grid(case["grid"]) if "grid" in case else None
    smoother = getattr(js, case["smoother"])(**case["args"])
    return js.fit(x, y, smoother, weights=weights, search=search, **case["fit"])


def measure(fit, quantity, case):
    match quantity:
        case "lam" | "bandwidth" | "degree" | "bins":
            return fit.smoother.value
        case "rmse":
            return np.sqrt(np.mean((np.asarray(fit.fitted) - case["truth"]) ** 2))
        case "predict" | "se":
            return getattr(fit, quantity)(case["x_new"])
        case "deriv1" | "deriv2":
            return fit.predict(case["x_new"], deriv=int(quantity[-1]))
    return getattr(fit, quantity)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_case(case):
    if "error" in case:
        with pytest.raises(ValueError, match=case["error"]):
            run(case)
        return
    fit = run(case)
    for quantity, expected in case["expect"].items():
        found, wanted = np.asarray(measure(fit, quantity, case), float), np.asarray(expected["value"], float)
        assert found.shape == wanted.shape
        assert np.isclose(found, wanted, rtol=0, atol=expected["atol"], equal_nan=True).all(), quantity
