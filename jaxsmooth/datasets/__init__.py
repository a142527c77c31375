"""Three real data sets."""

from importlib.resources import files
from typing import Any

import numpy as np

from jaxsmooth.support.optional import load


def _columns(name: str, x_type: str) -> Any:
    lines = files(__name__).joinpath(f"{name}.csv").read_text().splitlines()
    x, y = np.genfromtxt(lines, dtype=f"{x_type},float64", delimiter=",", skip_header=1, unpack=True)
    return x.copy(), y.copy()


def mcycle() -> tuple[np.ndarray, np.ndarray]:
    """Milliseconds after a simulated motorcycle crash, and the acceleration of the head in g (133 rows).

    From B. W. Silverman (1985), Journal of the Royal Statistical Society B 47, by way of the R
    package MASS.
    """
    return _columns("mcycle", "float64")


def co2() -> tuple[np.ndarray, np.ndarray]:
    """Years, and weekly mean CO₂ in ppm at Mauna Loa, 1958 to 2001 (2,284 rows; NaN marks a missing week).

    From C. D. Keeling and T. P. Whorf (2004), Carbon Dioxide Information Analysis Center, by way of
    statsmodels. The data are in the public domain.
    """
    dates, ppm = _columns("co2", "datetime64[D]")
    return 1970 + dates.astype(float) / 365.2425, ppm


def chicks() -> Any:
    """A pandas frame of the `weight` in grams of 50 chicks, by `day` since hatching and `diet` (578 rows).

    `chick` and `diet` are categorical. From M. Crowder and D. Hand (1990), Analysis of Repeated Measures,
    by way of R's `ChickWeight`.
    """
    with files(__name__).joinpath("chicks.csv").open() as file:
        return load("pandas", extra="pandas").read_csv(file).astype({"chick": "category", "diet": "category"})
