"""Run each job beside its peers. Peers that are not installed are skipped."""

import argparse
import subprocess

import jax

from benchmarks import local, several, splines
from benchmarks.harness import Job, installed, measure

JOBS = splines.JOBS | several.JOBS | local.JOBS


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
    parser.add_argument("jobs", nargs="*", help=f"names, or their beginnings: {', '.join(JOBS)}")
    parser.add_argument("--no-peers", action="store_true", help="time jaxsmooth alone")
    arguments = parser.parse_args()
    for start in arguments.jobs:
        if not any(name.startswith(start) for name in JOBS):
            parser.error(f"no job begins with {start!r}; the jobs are {', '.join(JOBS)}")
    print(f"jax {jax.__version__}")
    for name, job in JOBS.items():
        if name.startswith(tuple(arguments.jobs or [""])):
            report(job, not arguments.no_peers)


if __name__ == "__main__":
    main()
