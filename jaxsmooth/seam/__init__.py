"""What a smoother supplies. Criteria, searches, results, plots and batching know only this.

Everything here is written for one curve, as pure JAX; the layers above map it over batches.
"""

from jaxsmooth.seam.design import Design
from jaxsmooth.seam.problem import Curve, Problem
from jaxsmooth.seam.scoring import Noise, ScanPlan, Scorable, Totals, block_size
from jaxsmooth.seam.smoother import Smoother

__all__ = ["Curve", "Design", "Noise", "Problem", "ScanPlan", "Scorable", "Smoother", "Totals", "block_size"]
