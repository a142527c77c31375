"""An array axis that is spread over devices, and maps that keep the work where the data lie."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes over which an array axis is spread. It is static."""

    mesh: Any
    axes: tuple[str, ...]

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, function: Callable[[Any, Any], Any], shared: Any, own: Any) -> Any:
        """function(shared, own) on each device's part of `own`. Both are split on their leading axes."""
        return self._run(function, PartitionSpec(self.axes), shared, own)

    def collect(self, function: Callable[[Any, Any], Any], shared: Any, own: Any) -> Any:
        """The same, for small results, which every device receives stacked along a new leading axis."""

        def everywhere(leaf: jax.Array) -> jax.Array:
            slots = jnp.zeros((self.count, *leaf.shape), leaf.dtype)
            return jax.lax.psum(slots.at[jax.lax.axis_index(self.axes)].set(leaf), self.axes)

        return self._run(lambda *a: jax.tree.map(everywhere, function(*a)), PartitionSpec(), shared, own)

    def _run(self, function: Callable[[Any, Any], Any], result: PartitionSpec, shared: Any, own: Any) -> Any:
        # The engines start their loops from constants, which the check of varying axes would refuse.
        specs = (PartitionSpec(), PartitionSpec(self.axes))
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False)
        return mapped(shared, own)
