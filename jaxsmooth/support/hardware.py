"""Which device a program runs on. A CPU wants its work to fit the cache, and an accelerator wants few steps.

Either kind of route is right on either kind of device, and only its speed depends on the choice.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax

_on_cpu = jax.make_user_context(None)  # a key of JAX's caches, so an inner `jit` has a trace for each kind


def is_cpu(device: Any) -> bool:
    """Of a device, or of a platform's name."""
    return getattr(device, "platform", device) == "cpu"


def _chosen_default() -> Any:
    """What `jax.default_device` has set: a device, a platform's name or None."""
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def on_cpu() -> bool:
    """While tracing: whether to take a CPU's routes."""
    if _on_cpu.value is None:
        return is_cpu(_chosen_default() or jax.default_backend())
    return _on_cpu.value


def unroll(steps: int) -> int:
    """How many steps of a short loop to fuse. An accelerator would launch kernels for each."""
    return 1 if on_cpu() else steps


def devices_of(tree: Any) -> list:
    """Those to which the arrays are committed, if any. A traced array does not show its own."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return list(leaf.sharding.device_set)
    return []


def beside(tree: Any, other: Any) -> Any:
    """The arrays on the device to which the others are committed, or else on the default one."""
    devices = devices_of(other)
    return jax.device_put(tree, devices[0] if len(devices) == 1 else None)


def routes_for(tree: Any) -> AbstractContextManager:
    """Take the routes of the device on which JAX will run a function of these arguments."""
    devices = devices_of(tree)
    return _on_cpu(is_cpu(devices[0]) if devices else on_cpu())


def is_resident(leaf: Any) -> bool:
    """Whether a concrete array lies on one accelerator, or was put on a CPU other than the default."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or leaf.sharding.num_devices > 1:
        return False
    (device,), default = leaf.sharding.device_set, _chosen_default()
    if not (is_cpu(device) and leaf.committed):
        return not is_cpu(device)
    return device != (default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0])


def following(array: Any, leader: Any) -> Any:
    """The array, moved if it is resident on another device than the leader's."""
    return beside(array, leader) if is_resident(array) and len(devices_of(leader)) == 1 else array
