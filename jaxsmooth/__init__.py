"""Nonparametric regression with linear smoothers, in JAX. Importing it turns on float64."""

import jax

jax.config.update("jax_enable_x64", True)

from jaxsmooth import basis, datasets, dense, penalty, theory, xarray
from jaxsmooth.errors import AR1, Robust
from jaxsmooth.fitting import fit, prepare
from jaxsmooth.groups import GroupFits, fit_groups
from jaxsmooth.inference.posterior import Prior
from jaxsmooth.plugin import plugin_bandwidth
from jaxsmooth.result import Fit
from jaxsmooth.sampling import Posterior, sample
from jaxsmooth.scores import aicc, cv, df, gcv, gcv_taylor, reml, rss
from jaxsmooth.search import Descent, Grid
from jaxsmooth.smoothers.adaptive import AdaptiveSpline
from jaxsmooth.smoothers.additive import Additive, Linear
from jaxsmooth.smoothers.local import LocalAverage, LocalPolynomial, NadarayaWatson
from jaxsmooth.smoothers.penalized import Penalized
from jaxsmooth.smoothers.projection import Polynomial, Regressogram
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.smoothers.tensor import Tensor
from jaxsmooth.status import Status
from jaxsmooth.streams import Sums, fit_stream, stream_sums
from jaxsmooth.tables import compare

__all__ = [
    "AR1",
    "AdaptiveSpline",
    "Additive",
    "Descent",
    "Fit",
    "Grid",
    "GroupFits",
    "Linear",
    "LocalAverage",
    "LocalPolynomial",
    "NadarayaWatson",
    "PSpline",
    "Penalized",
    "Polynomial",
    "Posterior",
    "Prior",
    "Regressogram",
    "Robust",
    "SmoothingSpline",
    "Status",
    "Sums",
    "Tensor",
    "aicc",
    "basis",
    "compare",
    "cv",
    "datasets",
    "dense",
    "df",
    "fit",
    "fit_groups",
    "fit_stream",
    "gcv",
    "gcv_taylor",
    "penalty",
    "plugin_bandwidth",
    "prepare",
    "reml",
    "rss",
    "sample",
    "stream_sums",
    "theory",
    "xarray",
]
