"""Which axis of the input is spread over devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxsmooth.seam import Design
from jaxsmooth.support.devices import Split


def is_sharded(leaf: Any) -> bool:
    """Whether reading a concrete array on the host would gather it from several devices."""
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and isinstance(leaf.sharding, NamedSharding) and not leaf.is_fully_replicated


def with_auto_axes(array: Any) -> Any:
    """A spread or traced array, in place, on a mesh that leaves the layout of results to the compiler."""
    mesh: Any = jax.typeof(array).sharding.mesh
    if AxisType.Explicit not in mesh.axis_types:
        return array
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ValueError(
            "The current mesh has explicit axes, which jaxsmooth cannot work under. Call it outside "
            "jax.set_mesh, or make the mesh with axis_types=(jax.sharding.AxisType.Auto, …)."
        )
    if isinstance(array, jax.core.Tracer):
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        return jax.sharding.reshard(array, NamedSharding(auto, PartitionSpec()))
    mesh = array.sharding.mesh
    auto = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    shards = [shard.data for shard in array.addressable_shards]
    sharding = NamedSharding(auto, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def split_of(array: Any, axis: int) -> Split | None:
    """How an axis is spread. A traced array shows only its mesh, so its axis is spread over all of that."""
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        if mesh.size < 2 or set(mesh.axis_types) != {AxisType.Auto} or array.shape[axis] % mesh.size:
            return None
        return Split(mesh, mesh.axis_names)
    if not is_sharded(array):
        return None
    axes = (*array.sharding.spec, *[None] * array.ndim)[axis % array.ndim]
    return Split(array.sharding.mesh, axes if isinstance(axes, tuple) else (axes,)) if axes else None


def first_split(*candidates: tuple[Any, int]) -> Split | None:
    return next(filter(None, (split_of(array, axis) for array, axis in candidates)), None)


def gathered(array: Any) -> Any:
    """Rows on the host, for a smoother that needs them all together."""
    if not is_sharded(array):
        return array
    if not array.is_fully_addressable:
        raise ValueError(
            "The rows are spread over processes, and this smoother needs them together. Use Penalized, or "
            "PSpline, Additive or Tensor with `bounds` and an array of `knots`."
        )
    return np.asarray(array)


def agreed(design: Design) -> Design:
    """One design for all the curves, if they are concrete and have the same weights and gaps."""
    weights = design.weights
    if isinstance(weights, jax.core.Tracer) or weights.size == weights.shape[-1]:
        return design
    same, first = _compare(design)
    return design if isinstance(same, jax.core.Tracer) or not everywhere(same) else first


@jax.jit
def _compare(design: Design) -> tuple[jax.Array, Design]:
    # Reductions need no gather. Where the curves agree, the greatest entry is that of each.
    axes = range(design.weights.ndim - 1)
    top = jax.tree.map(lambda leaf: leaf.max(axis=axes, keepdims=True), design)
    return (design.weights == top.weights).all(), top


def everywhere(array: Any) -> Any:
    """A small array that every process can read."""
    if not is_sharded(array) or array.is_fully_addressable:
        return array
    return jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
