"""The definitions: smoother matrices L with ŷ = Ly, and the scores that follow from them.

They take O(n²) memory. Use them to learn, to draw L and to check; `jaxsmooth.fit` never forms L.
"""

from jaxsmooth.dense.local import local_average, local_polynomial, loess, nadaraya_watson
from jaxsmooth.dense.projection import polynomial, regressogram
from jaxsmooth.dense.scores import cv, df, gcv, rss
from jaxsmooth.dense.splines import additive, penalized, smoothing_spline

__all__ = ["additive", "penalized", "polynomial", "regressogram", "smoothing_spline"]
__all__ += ["local_average", "local_polynomial", "loess", "nadaraya_watson"]
__all__ += ["cv", "df", "gcv", "rss"]
