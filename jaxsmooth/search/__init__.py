"""Ways to choose the tuned value of one curve, written once against the seam."""

from jaxsmooth.search.base import Choice, Path, Search
from jaxsmooth.search.descent import Descent
from jaxsmooth.search.grid import Grid
from jaxsmooth.search.method import Method
from jaxsmooth.search.newton import Newton
from jaxsmooth.search.scan import Scan

__all__ = ["Choice", "Descent", "Grid", "Method", "Newton", "Path", "Scan", "Search"]
