"""Compiled programs: the effort spent on them, a bound on those kept, and a key for users' functions."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, get_opaque_trace_state
from jax.tree_util import Partial

from jaxsmooth.support.hardware import on_cpu, routes_for
from jaxsmooth.support.progress import task

# Linux allows a process 65,530 memory maps, and a program holds from ten to a few thousand. Past that
# limit, compiling is a segmentation fault.
_MAPS = Path("/proc/self/maps")
_MOST_MAPS, _LEAST_ROOM = 40_000, 10_000
_uncleared = 0  # the maps that were left the last time

# These cut the time to compile to a third, and the program then runs two to ten times slower.
_HASTE = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_disable_hlo_passes": "simplify-while-loops,while-loop-invariant-code-motion",
}
if jax.__version_info__ < (0, 11):
    _HASTE["xla_cpu_use_fusion_emitters"] = False
PAYBACK, CALL = 2**20, 2**12  # in rows. Counts decide, and never the clock, so that a script repeats exactly
_LONG = 2**22  # rows that may take seconds
with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()
_haste = jax.make_user_context(False)  # a key of JAX's caches, so an inner `jit` has a trace for each tier


def in_haste() -> bool:
    """While tracing: whether the program will do so little work that the shortest code is best."""
    return _haste.value


def is_tracing() -> bool:
    """Whether the call is inside a transformation, even if none of its arguments is traced."""
    return get_opaque_trace_state() != _UNTRACED


def count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def _make_room() -> None:
    """Before a new program can use up the maps, the old ones go."""
    global _uncleared
    if count_maps() > max(_MOST_MAPS, _uncleared + _LEAST_ROOM):
        jax.clear_caches()
        _uncleared = count_maps()


def compiled(*static: str, work: Callable[..., float] | None = None) -> Callable[[Callable], Any]:
    """`jit` with the named arguments static, for each of the library's programs.

    `work` takes the function's arguments, and gives about as many rows as a spline fit of the same cost.
    Then the program is compiled in haste, and again in full once it has done enough work to repay that.
    """

    def decorate(function: Callable) -> Any:
        def tier(haste: bool) -> Callable:
            @partial(jax.jit, static_argnames=static, compiler_options=_HASTE if haste else None)
            @wraps(function)
            def traced(*args: Any, **kwargs: Any) -> Any:
                _make_room()
                with task("computing") as job, _haste(haste or in_haste()):
                    job.compiling = True
                    job.may_be_long()
                    return function(*args, **kwargs)

            return traced

        full, hasty = tier(False), tier(True)
        done: dict[tuple, float] = defaultdict(float)

        def run(*args: Any, **kwargs: Any) -> Any:
            if is_tracing():  # the caller's options apply
                return full(*args, **kwargs)
            rows, chosen = 0 if work is None else work(*args, **kwargs), full
            if work is not None and on_cpu():  # on a GPU, haste has not been measured
                program = rows, *[arg if isinstance(arg, FunctionType) else type(arg) for arg in args]
                done[program] += rows + CALL
                chosen = full if done[program] > PAYBACK else hasty
            with task("computing") as job:
                if rows > _LONG:
                    job.may_be_long()
                result = chosen(*args, **kwargs)
                job.compiling = False
                return jax.block_until_ready(result) if rows > _LONG else result

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with routes_for((args, kwargs)):
                return run(*args, **kwargs)

        return call

    return decorate


@dataclasses.dataclass(frozen=True)
class _Snapshot:
    """A function that equals another only if it traced to the same operations on the same values."""

    function: Callable = dataclasses.field(compare=False)
    operations: tuple

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_partial(function: Callable) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def snapshot(function: Partial, *example: Any) -> Partial:
    """A user's function as an argument of `jit`, keyed by what it computes now on arguments like these.

    `jit` knows a function by its identity, so it would keep the values that it captured at its first
    call. The arguments that a `Partial` holds are traced, and so are no part of the key.
    """
    if isinstance(function.func, _Snapshot):
        return function
    # The new lambda gets past JAX's own cache of traces.
    traced = jax.make_jaxpr(lambda function, *args: function(*args))(function, *example)
    return Partial(_Snapshot(function.func, _describe(traced)), *function.args, **function.keywords)


def _describe(closed: Any) -> tuple:
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars, *(var for step in jaxpr.eqns for var in step.outvars)]
    places = {var: place for place, var in enumerate(inputs)}

    def operands(variables: list) -> tuple:
        return tuple(_value(var.val) if isinstance(var, Literal) else places[var] for var in variables)

    def settings(params: Any) -> Any:
        if isinstance(params, tuple):
            return tuple(map(settings, params))
        return _describe(params) if hasattr(params, "consts") else params

    # An inner `jit` keeps its own trace, which is long, and which its identity stands for.
    def parameters(step: Any) -> Any:
        return step.params["jaxpr"] if step.primitive.name == "jit" else settings(tuple(step.params.values()))

    steps = tuple((step.primitive, operands(step.invars), parameters(step)) for step in jaxpr.eqns)
    return steps, operands(jaxpr.outvars), tuple(map(_value, closed.consts))


def _value(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        return object()  # it belongs to one trace, and so equals nothing
    if jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return jax.typeof(array), np.asarray(array).tobytes()
