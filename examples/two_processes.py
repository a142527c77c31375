"""One spline through rows that two processes hold, on this machine: python examples/two_processes.py

Each process makes only its own half of the rows, and both run the same `js.fit`. On a cluster, start
`work` once on each host, and give `initialize` the address of the first.
"""

import multiprocessing
import socket

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxsmooth as js

PROCESSES, ROWS = 2, 10_000
SPLINE = js.PSpline(knots=np.arange(1, 9) / 9, bounds=(0, 1))
POINTS = np.linspace(0, 1, 5)


def load(rank):
    """The rows of one process. A real job would read its own files."""
    rng = np.random.default_rng(rank)
    x = rng.uniform(size=ROWS)
    return x, np.sin(4 * x) + rng.normal(size=ROWS)


def work(rank, address):
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,  # the default would listen on every interface
        cluster_detection_method="deactivate",
    )
    by_row = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    x, y = (jax.make_array_from_process_local_data(by_row, column) for column in load(rank))
    tuned, given = js.fit(x, y, SPLINE), js.fit(x, y, SPLINE.with_value(0.01))
    curves = tuned.predict(POINTS), given.predict(POINTS)  # every process takes part in every step
    if rank == 0:
        print("λ by REML:", *curves[0].tolist())
        print("λ = 0.01:", *curves[1].tolist())
    jax.distributed.shutdown()


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))  # finds a free port
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=work, args=(rank, address)) for rank in range(PROCESSES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    raise SystemExit(main())
