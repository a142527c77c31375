"""Errors that are correlated and include outliers, which are set aside before ρ is chosen."""

from dataclasses import replace

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.ar1 import AR1
from jaxsmooth.errors.model import ErrorModel, Findings, Solution
from jaxsmooth.errors.robust import Robust, set_aside
from jaxsmooth.seam import Smoother
from jaxsmooth.status import Status
from jaxsmooth.trees import Several, pytree, traced


@pytree
class RobustAR1(ErrorModel):
    """What `errors=[AR1(), Robust()]` stands for."""

    errors: AR1 = traced(ndim=0)

    def check(self, smoother: Smoother, tuning: Tuning) -> "RobustAR1":
        return replace(self, errors=self.errors.check(smoother, tuning))

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        batches, outliers = zip(*set_aside(batches, tuning), strict=True)

        def joined(solution: Solution, outliers: Findings) -> Solution:
            own = solution.findings
            errors, parts = Several([own.errors, Robust()]), (replace(own, averages=None), outliers)
            findings = _Findings(errors=errors, kept=outliers.kept, averages=own.averages, parts=parts)
            return solution._replace(findings=findings)

        return list(map(joined, self.errors.solve(batches, tuning), outliers))


@pytree
class _Findings(Findings):
    parts: tuple[Findings, Findings]
    weighed_correlation = True

    def summary(self) -> list[str]:
        return [line for part in self.parts for line in part.summary()]

    def advice(self, status: Status) -> str | None:
        return self.parts[1].advice(status)
