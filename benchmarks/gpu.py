"""Run the numerical core of the tests on the default device, and print a table of every timed job there."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks import first, mcmc
from benchmarks.__main__ import JOBS
from benchmarks.harness import measure

CORE = "bands definitions differential errors families local projection pspline reference search"
CORE += " several smoothing_spline terms"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[""], help="beginnings of names, to run only those jobs")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the device
    failed = 0
    if not arguments.no_tests:
        files = [Path(__file__).parents[1] / "tests" / f"test_{name}.py" for name in CORE.split()]
        command = [sys.executable, "-m", "pytest", "-q", *files]
        failed = subprocess.run(command, env={"XLA_FLAGS": ""} | os.environ).returncode

    print(f"\n{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Job | Time | First call | Error |\n|---|---|---|---|")
    for name, job in JOBS.items():
        if name.startswith(tuple(arguments.jobs)):
            found = measure(job, next(iter(job.tools.values())))
            print(
                f"| {job.title} | {found.seconds * 1e3:,.1f} ms | {found.first:.1f} s | {found.error:.4f} |",
                flush=True,
            )
    for name, module in {"mcmc": mcmc, "first": first}.items():
        if name.startswith(tuple(arguments.jobs)):
            module.run(False)
    sys.exit(failed)


if __name__ == "__main__":
    main()
