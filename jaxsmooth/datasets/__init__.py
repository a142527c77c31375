"""Two real data sets, each as NumPy arrays (x, y)."""

from importlib.resources import files
from typing import Any

import numpy as np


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
