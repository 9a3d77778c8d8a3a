"""One JAX primitive that runs any workload, with its rules for differentiation, batching and sharding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from tvmconv.jax.custom_calls import call_kernel
from tvmconv.workloads import Conv2d, MaxPool2d, MaxPool2dSelection, Workload
from tvmconv.workloads.derivatives import get_cotangent_rules

Arrays = Sequence[jax.Array]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "hardswish": jax.nn.hard_swish,
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
}

workload_p = Primitive("tvmconv")
workload_p.multiple_results = True


def get_partitions(array: jax.Array) -> tuple[Any, ...]:
    """Return the explicit mesh axes that shard each axis of `array`, or None for an axis that is not sharded."""
    return tuple(jax.typeof(array).sharding.spec.partitions)


def run_workload(op: Workload, *arrays: jax.Array) -> Arrays:
    """Return the outputs of `op` for arrays that match its inputs."""
    if any(any(get_partitions(array)) for array in arrays):
        return _run_sharded(op, arrays)
    # Inside shard_map, a primitive's inputs must all vary over the same mesh axes.
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    inputs = [lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)]
    return workload_p.bind(*inputs, op=op)


def _run_sharded(op: Workload, arrays: Arrays) -> Arrays:
    """Run each device's shard of the batch, and gather any other axis. JAX then shards each cotangent as its primal."""
    mesh = next(jax.typeof(array).sharding.mesh for array in arrays if any(get_partitions(array)))
    batched = [array for array, operand in zip(arrays, op.inputs, strict=True) if operand.batched]
    batch_axes = next(filter(None, (get_partitions(array)[0] for array in batched)), None)
    in_specs, out_specs = (
        [jax.P(batch_axes) if operand.batched else jax.P() for operand in operands]
        for operands in (op.inputs, op.outputs)
    )
    inputs = jax.sharding.reshard(list(arrays), [jax.NamedSharding(mesh, spec) for spec in in_specs])
    if batch_axes is None:
        return run_workload(op, *inputs)

    def run_shard(*shards: jax.Array) -> list[jax.Array]:
        results = zip(run_workload(op.with_batch(len(shards[0])), *shards), op.outputs, strict=True)
        # An output without a batch axis is a sum over the batch.
        return [y if output.batched else lax.psum(_widen(y), batch_axes).astype(y.dtype) for y, output in results]

    return jax.shard_map(
        run_shard, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=set(mesh.explicit_axes)
    )(*inputs)


def _widen(array: jax.Array) -> jax.Array:
    """Cast half precision to float32. The transpose of a broadcast is a sum, which XLA accumulates in its dtype."""
    return array.astype("float32") if array.dtype.name in ("float16", "bfloat16") else array


def _infer_output_types(first: ShapedArray, *_: ShapedArray, op: Workload) -> list[ShapedArray]:
    replicated = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=output.shape, dtype=jnp.dtype(output.dtype), weak_type=False, sharding=replicated)
        for output in op.outputs
    ]


def _compute_jvp(primals: Arrays, tangents: Sequence[Any], *, op: Workload) -> tuple[Arrays, Sequence[Any]]:
    if isinstance(op, MaxPool2d):
        return _compute_max_pool_jvp(op, *primals, *tangents)
    if isinstance(op, Conv2d) and op.activation:
        # The derivative needs the activation's input, which the fused kernel does not store.
        y, dy = jax.jvp(ACTIVATIONS[op.activation], *_compute_jvp(primals, tangents, op=replace(op, activation=None)))
        return [y], [dy]
    # Without a bias, every remaining workload is linear in each of its floating-point inputs.
    product = replace(op, bias=False) if isinstance(op, Conv2d) else op
    terms = []
    for index, (operand, tangent) in enumerate(zip(op.inputs, tangents, strict=True)):
        if isinstance(tangent, ad.Zero):
            continue
        if isinstance(op, Conv2d) and operand.name == "bias":
            terms.append(
                lax.broadcast_in_dim(_widen(tangent), op.output_shape, [op.layout.index("C")]).astype(op.dtype)
            )
        else:
            terms += run_workload(product, *primals[:index], tangent, *primals[index + 1 : len(product.inputs)])
    return run_workload(op, *primals), [reduce(jnp.add, terms)]


def _compute_max_pool_jvp(pool: MaxPool2d, x: jax.Array, dx: jax.Array) -> tuple[Arrays, Sequence[Any]]:
    pool_with_workspace = replace(pool, return_workspace=True)
    y, workspace = run_workload(pool_with_workspace, x)
    [dy] = run_workload(MaxPool2dSelection(pool_with_workspace), dx, workspace)
    if pool.return_workspace:
        return [y, workspace], [dy, ad.Zero(jax.typeof(workspace).to_tangent_aval())]
    return [y], [dy]


def _transpose_workload(cotangents: Sequence[Any], *inputs: Any, op: Workload) -> list[jax.Array | None]:
    cotangent = cotangents[0]
    return [
        run_workload(rule.op, *rule.select_arguments(inputs, cotangent))[0]
        if rule and ad.is_undefined_primal(value) and not isinstance(cotangent, ad.Zero)
        else None
        for value, rule in zip(inputs, get_cotangent_rules(op), strict=True)
    ]


def _batch_workload(arrays: Arrays, axes: Sequence[int | None], *, op: Workload) -> tuple[Arrays, list[int]]:
    mapped = {index: jnp.moveaxis(arrays[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}
    [(size, mesh_axes)] = {(len(array), get_partitions(array)[0]) for array in mapped.values()}
    if mesh_axes:
        results = _map_sharded(op, arrays, mapped, mesh_axes)
    elif all(operand.batched for operand in (*(op.inputs[index] for index in mapped), *op.outputs)):
        folded = op.with_batch(size * op.batch)
        inputs = list(arrays)
        for index, (array, operand) in enumerate(zip(arrays, folded.inputs, strict=True)):
            if operand.batched:
                stacked = mapped[index] if index in mapped else lax.broadcast(_widen(array), [size]).astype(array.dtype)
                inputs[index] = stacked.reshape(operand.shape)
        outputs = zip(run_workload(folded, *inputs), op.outputs, strict=True)
        results = [y.reshape(size, *output.shape) for y, output in outputs]
    else:
        # A filter is mapped. Folding it into the groups would transpose the images and need another kernel.
        shared = {index: _widen(array) for index, array in enumerate(arrays) if index not in mapped}

        def run_slice(slices: dict[int, jax.Array]) -> Arrays:
            return run_workload(op, *((shared | slices)[i].astype(array.dtype) for i, array in enumerate(arrays)))

        results = lax.map(run_slice, mapped)
    return results, [0] * len(results)


def _map_sharded(op: Workload, arrays: Arrays, mapped: dict[int, jax.Array], mesh_axes: Any) -> Arrays:
    """Map `op` over the leading axis of `mapped`, which is sharded over `mesh_axes`, on each device's shard."""
    axes = [0 if index in mapped else None for index in range(len(arrays))]
    mesh = jax.typeof(next(iter(mapped.values()))).sharding.mesh
    return jax.shard_map(
        lambda *shards: list(_batch_workload(shards, axes, op=op)[0]),
        mesh=mesh,
        in_specs=tuple(jax.P() if axis is None else jax.P(mesh_axes) for axis in axes),
        out_specs=jax.P(mesh_axes),
        axis_names=set(mesh.explicit_axes),
    )(*(mapped.get(index, array) for index, array in enumerate(arrays)))


workload_p.def_impl(partial(xla.apply_primitive, workload_p))
workload_p.def_abstract_eval(_infer_output_types)
mlir.register_lowering(workload_p, mlir.lower_fun(call_kernel), platform="cpu")
ad.primitive_jvps[workload_p] = _compute_jvp
ad.primitive_transposes[workload_p] = _transpose_workload
batching.primitive_batchers[workload_p] = _batch_workload
