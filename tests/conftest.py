import gc
import os
from importlib.metadata import version
from pathlib import Path

# Compilation is most of the suite's time. These flags change the machine code, not the algorithms.
# To test the code that users get, set XLA_FLAGS, even to nothing.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10."),
]
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, and starve the other workers
os.environ["MPLBACKEND"] = "Agg"

import hypothesis
import jax
import pytest

from jaxsmooth.support import hardware, programs

programs.PAYBACK = 0  # each program compiles once, with the flags above
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's deep stacks are slow to lower
if os.environ.get("ROUTES") == "accelerator":  # every test then takes those routes, on whatever device
    hardware.is_cpu = lambda device: False
gc.set_threshold(200_000)  # tracing makes millions of objects that stay alive
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def accelerator(monkeypatch):
    """A CPU device that passes for an accelerator, so that data on it take an accelerator's routes."""
    device, is_cpu = jax.devices("cpu")[1], hardware.is_cpu
    monkeypatch.setattr(hardware, "is_cpu", lambda other: other != device and is_cpu(other))
    return device


@pytest.fixture
def accelerator_by_default(accelerator):
    with jax.default_device(accelerator):
        yield


@pytest.fixture
def cpu_routes():
    """For a test of what only a CPU does, or of the memory that its blocks take."""
    if not hardware.on_cpu():
        pytest.skip("An accelerator takes other routes.")


@pytest.fixture
def compiles(caplog):
    """A function that says whether a call compiles anything."""

    def compiles(call):
        caplog.clear()
        with jax.log_compiles():
            call()
        return any("Finished XLA compilation" in record.message for record in caplog.records)

    assert compiles(lambda: jax.jit(lambda x: x + 1)(1.0)), "JAX has changed how it logs."
    return compiles
