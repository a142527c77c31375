"""Nonparametric regression with linear smoothers, in JAX. Importing it turns on float64."""

import jax

jax.config.update("jax_enable_x64", True)

from jaxsmooth import basis, datasets, dense, penalty, theory, xarray
from jaxsmooth.errors.ar1 import AR1
from jaxsmooth.errors.model import Independent
from jaxsmooth.errors.neighbours import Neighbours
from jaxsmooth.errors.robust import Robust
from jaxsmooth.families.family import Family
from jaxsmooth.families.quantile import Quantile
from jaxsmooth.families.standard import Binomial, Gamma, NegativeBinomial, Poisson
from jaxsmooth.inference.posterior import Prior
from jaxsmooth.results.family import FamilyFit
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.groups import GroupFits
from jaxsmooth.results.inverse import Inverse
from jaxsmooth.results.quantiles import QuantileFit
from jaxsmooth.results.summary import Summary
from jaxsmooth.results.tables import compare
from jaxsmooth.search import Descent, Grid
from jaxsmooth.smoothers.adaptive import AdaptiveSpline
from jaxsmooth.smoothers.local import LocalAverage, LocalPolynomial, NadarayaWatson
from jaxsmooth.smoothers.loess import Loess
from jaxsmooth.smoothers.penalized import Penalized
from jaxsmooth.smoothers.projection import Polynomial, Regressogram
from jaxsmooth.smoothers.pspline import PSpline
from jaxsmooth.smoothers.smoothing_spline import SmoothingSpline
from jaxsmooth.smoothers.terms.additive import Additive
from jaxsmooth.smoothers.terms.by import By
from jaxsmooth.smoothers.terms.factor import Factor
from jaxsmooth.smoothers.terms.linear import Linear
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.smoothers.terms.tensor import Interaction, Tensor
from jaxsmooth.status import Status
from jaxsmooth.verbs.fit import fit, prepare
from jaxsmooth.verbs.gam import gam
from jaxsmooth.verbs.groups import fit_groups
from jaxsmooth.verbs.plugin import plugin_bandwidth
from jaxsmooth.verbs.sample import Posterior, sample
from jaxsmooth.verbs.scores import aicc, cv, df, gcv, gcv_taylor, reml, rss
from jaxsmooth.verbs.streams import Sums, fit_stream, stream_sums

__all__ = ["compare", "fit", "fit_groups", "fit_stream", "gam", "plugin_bandwidth", "sample", "stream_sums"]
__all__ += ["Fit", "GroupFits", "Inverse", "Posterior", "Status", "Summary", "Sums"]
__all__ += ["By", "Factor", "Interaction", "Random"]
__all__ += ["AdaptiveSpline", "Additive", "Linear", "PSpline", "Penalized", "SmoothingSpline", "Tensor"]
__all__ += ["LocalAverage", "LocalPolynomial", "Loess", "NadarayaWatson", "Polynomial", "Regressogram"]
__all__ += ["AR1", "Descent", "Grid", "Independent", "Neighbours", "Prior", "Robust"]
__all__ += [
    "Binomial",
    "Family",
    "FamilyFit",
    "Gamma",
    "NegativeBinomial",
    "Poisson",
    "Quantile",
    "QuantileFit",
]
__all__ += ["aicc", "cv", "df", "gcv", "gcv_taylor", "prepare", "reml", "rss"]
__all__ += ["basis", "datasets", "dense", "penalty", "theory", "xarray"]
