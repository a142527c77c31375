"""Run each job beside its peers. Peers that are not installed are skipped. `coverage` runs only if named."""

import argparse
import subprocess
from functools import partial

import jax

from benchmarks import (
    centiles,
    coverage,
    errors,
    families,
    first,
    formulas,
    local,
    mcmc,
    scale,
    several,
    splines,
)
from benchmarks.harness import Job, installed, measure

JOBS = splines.JOBS | several.JOBS | formulas.JOBS | families.JOBS | local.JOBS | errors.JOBS
JOBS |= centiles.JOBS | scale.JOBS


def report(job: Job, peers: bool) -> None:
    print(f"\n{job.title}\n  {'':<22}{'time':>12}{'first call':>12}{'peak':>10}{'RMS error':>11}{'ratio':>9}")
    ours = None
    for name, tool in list(job.tools.items())[: None if peers else 1]:
        if not installed(tool):
            print(f"  {name:<22}skipped: needs {tool.needs}{' in R' * hasattr(tool, 'code')}")
            continue
        try:
            timing = measure(job, tool)
        except (ValueError, subprocess.CalledProcessError) as error:
            if ours is None:
                raise
            print(f"  {name:<22}failed: {(getattr(error, 'stderr', '') or str(error)).splitlines()[0]}")
            continue
        ours = ours or timing
        print(
            f"  {name:<22}{timing.seconds * 1e3:>9,.1f} ms{timing.first:>10.2f} s{timing.megabytes:>7,.0f} MB"
            f"{timing.error:>11.4f}{timing.seconds / ours.seconds:>8.1f}×",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    simulations = [f"coverage-{name}" for name in ("bands", *errors.SIMULATIONS)]
    names = [*JOBS, "mcmc", "first", *simulations]
    parser.add_argument("jobs", nargs="*", help=f"names, or their beginnings: {', '.join(names)}")
    parser.add_argument("--no-peers", action="store_true", help="run jaxsmooth alone")
    arguments = parser.parse_args()
    for start in arguments.jobs:
        if not any(name.startswith(start) for name in names):
            parser.error(f"no job begins with {start!r}; the jobs are {', '.join(names)}")
    peers = not arguments.no_peers
    runs = {name: partial(report, job, peers) for name, job in JOBS.items()} | {
        "mcmc": partial(mcmc.run, peers),
        "first": partial(first.run, peers),
    }
    timings = tuple(runs)
    runs |= dict(zip(simulations, [partial(coverage.run, peers), *errors.SIMULATIONS.values()], strict=True))
    print(f"jax {jax.__version__}")
    for name, run in runs.items():
        if name.startswith(tuple(arguments.jobs or timings)):
            run()


if __name__ == "__main__":
    main()
