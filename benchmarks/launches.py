"""Count the kernels that the main jobs launch on an H100, and the times that the host waits for it.

It needs no GPU, only `pip install jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12`.
A loop whose length the data decide counts as three turns, and a branch as its longer side.
"""

import argparse
import functools
import math
import os
import re
from typing import NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}

import jax
from jax.experimental.topologies import get_topology_desc

import jaxsmooth as js

TURNS = 3
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_352 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
NO_KERNEL = [
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
    "copy-done",
    "async-done",
]
ROWS, CURVES = (10**6,), (10**4, 500)
JOBS = {
    "pspline": (lambda x, y: js.fit(x, y, js.PSpline()).fitted, ROWS, ROWS),
    "grid": (
        lambda x, y, lams: js.fit(x, y, js.PSpline(), criterion="gcv", search=js.Grid(lams)).fitted,
        *[ROWS] * 3,
    ),
    "additive": (lambda x, y: js.fit(x, y, js.Additive([js.PSpline(knots=16)] * 5)).fitted, (*ROWS, 5), ROWS),
    "spline": (lambda x, y: js.fit(x, y, criterion="reml").fitted, ROWS, ROWS),
    "ar1": (lambda x, y: js.fit(x, y, errors=js.AR1()).fitted, ROWS, ROWS),
    "local": (lambda x, y: js.fit(x, y, js.LocalPolynomial(), criterion="cv").fitted, ROWS, ROWS),
    "genes": (
        lambda x, y: js.fit(x, y, js.PSpline(knots=6), family="negative_binomial").fitted,
        (500,),
        (2000, 500),
    ),
    "weighted": (lambda x, y, w: js.fit(x, y, js.PSpline(), weights=w).se(x), CURVES[1:], CURVES, CURVES),
}


class Counts(NamedTuple):
    launches: int
    waits: int


def count(module: str) -> Counts:
    """From the text of a compiled program."""
    bodies = {
        head[2]: (bool(head[1]), block.splitlines()[1:])
        for block in module.split("\n\n")
        if (head := re.match(r"(ENTRY )?%([\w.-]+) \(", block))
    }

    def of_line(line: str) -> Counts:
        step = re.search(r" = (.*?) ([a-z][a-z-]*)\(", line)
        if step is None or step[2] in NO_KERNEL:
            return Counts(0, 0)
        if step[2] == "while":
            body, fixed = (
                of_body(re.search(r"body=%([\w.-]+)", line)[1]),
                re.search(r'count":\{"n":"(\d+)', line),
            )
            turns = int(fixed[1]) if fixed else TURNS
            return Counts(turns * body.launches, turns * body.waits + (0 if fixed else turns + 1))
        if step[2] in ("conditional", "call"):
            longest = max(of_body(name) for name in re.findall(r"%([\w.-]+)", line) if name in bodies)
            return Counts(longest.launches, longest.waits + (step[2] == "conditional"))
        if solver := re.search(r"cusolver_(gesvd|syevd|orgqr)", line):  # it loops over all but small matrices
            shape = [int(size) for size in re.search(r"\[([\d,]+)", step[1])[1].split(",")]
            return Counts(1 if solver[1] == "syevd" and shape[-1] <= 32 else math.prod(shape[:-2]), 0)
        return Counts(1, 0)

    @functools.cache
    def of_body(name: str) -> Counts:
        return Counts(*map(sum, zip(*map(of_line, bodies[name][1]), strict=True)))

    return of_body(next(name for name, (is_entry, _) in bodies.items() if is_entry))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    names = parser.parse_args().jobs or JOBS
    jax.devices()  # which loads the plugin
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" runtime_version {{ major: 12 minor: 8 }}'
    (device,) = get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    print("| Job | Launches | Waits | Working memory |\n|---|---|---|---|")
    for name in names:
        job, *shapes = JOBS[name]
        arguments = [
            jax.ShapeDtypeStruct(shape, float, sharding=jax.sharding.SingleDeviceSharding(device))
            for shape in shapes
        ]
        with jax.default_device(device):
            program = jax.jit(job).lower(*arguments).compile({"xla_gpu_autotune_level": "0"})
        (launches, waits), memory = count(program.as_text()), program.memory_analysis().temp_size_in_bytes
        print(f"| {name} | {launches:,} | {waits} | {memory / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
