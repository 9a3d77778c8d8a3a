"""Random graphs, and two ways to run a graph: with NumPy, and compiled as a network."""

import contextlib
import random

import numpy as np
from guard_pages import create_guarded_array

from tvmconv.calling.arrays import as_argument
from tvmconv.compiler.executable import Executable
from tvmconv.compiler.network_code import compile_network
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.graph import composites, operators
from tvmconv.graph.node import Graph, create_constant, create_input
from tvmconv.graph.operators import apply
from tvmconv.runtime import objects
from tvmconv.toolchain.targets import resolve_target


def create_weights(*shape):
    return create_constant(np.random.default_rng(shape).uniform(-1, 1, shape), "float32")


def create_inputs(graph):
    return [create_weights(*node.shape).value.astype(node.dtype) * 2 for node in graph.inputs.values()]


def run_graph(graph, arrays):
    plan = NetworkPlan.create(graph)
    code = compile_network(
        plan, resolve_target("host"), "main", lambda module, _: objects.get_object_code(module), True
    )
    results = [create_guarded_array(np.full(operand.shape, 111, operand.dtype)) for operand in plan.outputs]
    Executable(code).run(*map(as_argument, [*map(create_guarded_array, arrays), *results]))
    return results


def assert_outputs_agree(actual, expected):
    for result, values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            result, values, rtol=1e-4, atol=2e-5 * max(np.abs(values).max(initial=0), 1), strict=True
        )


def apply_channels_first(function, x, *arguments, **options):
    return operators.move_axis(function(operators.move_axis(x, 1, -1), *arguments, **options), -1, 1)


def _convolve(rng, x, _):
    channels, size = x.shape[1], rng.choice([1, 1, 3])
    groups = rng.choice([1, channels])
    outputs = channels if groups > 1 else rng.choice([2, 4, 8, 12, 20, channels, channels])
    w, bias = create_weights(size, size, channels // groups, outputs), rng.choice([None, create_weights(outputs)])
    return apply_channels_first(operators.conv2d, x, w, bias, padding="SAME", stride=rng.choice([1, 1, 1, 2]))


def _convolve_transposed(rng, x, _):
    (_, channels, *size), (taps, padding) = x.shape, rng.choice([(2, 0), (3, 1), (4, 1)])
    w, size = create_weights(taps, taps, rng.choice([1, 3, 8]), channels), [2 * each for each in size]
    return apply_channels_first(operators.conv2d_transpose, x, w, size, stride=2, padding=padding)


def _combine_with_constant(rng, x, _):
    shape = rng.choice([(), (1,), (x.shape[1], *[1] * (x.ndim - 2)), (x.shape[1], *[1] * (x.ndim - 2)), x.shape[-1:]])
    constant = apply("add", create_weights(*shape), 2)
    function = rng.choice(["add", "subtract", "multiply", "divide"])
    return apply(function, constant, x) if function != "divide" and rng.random() < 0.3 else apply(function, x, constant)


def _activate(rng, x, _):
    shift = rng.choice([3, 3, 2])
    gates = [
        apply("sigmoid", x),
        apply("divide", apply("clip", apply("add", x, shift), 0, 6), 6),
        apply("clip", apply("add", apply("multiply", x, 0.5 / shift), 0.5), 0, 1),
        apply("multiply", apply("add", apply("erf", apply("divide", x, (shift - 1) ** 0.5)), 1), 0.5),
    ]
    rectifiers = [apply("maximum", x, 0), apply("clip", x, 0, 2 * shift), apply("minimum", apply("relu", x), 6)]
    return rng.choice([*rectifiers, *(apply("multiply", x, gate) for gate in gates)])


def _slice(rng, x, _):
    size = x.shape[axis := rng.choice([1, 1, rng.randrange(x.ndim)])]
    start = rng.randrange(size)
    return operators.slice_axis(x, axis, start, rng.randint(start + 1, size), rng.choice([1, 1, 1, 2]))


def _shuffle_channels(rng, x, _):
    groups = operators.reshape(x, (x.shape[0], 2, -1, *x.shape[2:]))
    return operators.reshape(operators.move_axis(groups, 1, 2), x.shape)


def _pad(rng, x, _):
    padding = [(0, 0), (0, rng.choice([0, 0, 1])), *((rng.randint(-1, 2), rng.randint(0, 1)) for _ in x.shape[2:])]
    return operators.pad(x, padding, rng.choice(["constant"] * 3 + ["edge"]), rng.choice([0, 0, 1]))


_TRANSFORMS = [
    *[_convolve] * 4,
    *[_combine_with_constant] * 3,
    *[_activate, _slice] * 2,
    _convolve_transposed,
    _shuffle_channels,
    _pad,
    *[lambda rng, x, y: operators.concatenate(rng.choice([[x, y], [y, x, x]]), rng.choice([1, 1, 1, 0, -1]))] * 3,
    *[lambda rng, x, y: apply(rng.choice(["add", "multiply"]), x, y)] * 2,
    lambda rng, x, _: apply_channels_first(rng.choice([operators.max_pool2d, operators.avg_pool2d]), x, window=2),
    lambda rng, x, _: operators.transpose(x, rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, _: operators.reshape(x, rng.choice([(x.shape[0], -1), (*x.shape[:2], -1), (1, -1, 2, x.shape[-1])])),
    lambda rng, x, _: operators.reduce(rng.choice(["mean", "max"]), x, rng.choice([(1,), (-1,), (2, 3)])),
    lambda rng, x, _: operators.matmul(x, create_weights(x.shape[-1], rng.choice([3, 8]))),
    lambda rng, x, _: operators.take(x, np.arange(2 * x.shape[-1]) // 2, -1),
    lambda rng, x, _: composites.softmax(x, 1),
]


def create_random_graph(seed, step_count=14):
    """Return a graph in NCHW. Tensors have several readers, and intermediate ones are outputs too."""
    rng = random.Random(seed)
    values = [create_input((rng.choice([1, 1, 2]), rng.choice([3, 4, 8, 18]), 6, rng.choice([5, 6])), "float32")]
    while len(values) <= step_count:
        x = rng.choice([values[-1], values[-1], rng.choice(values)])
        y = rng.choice([other for other in values if other.shape[2:] == x.shape[2:]])
        with contextlib.suppress(ValueError):  # The shapes do not suit this transform.
            if 0 < (result := rng.choice(_TRANSFORMS)(rng, x, y)).size < 5000:
                values.append(result)
    outputs = [values[-1], *rng.choices(values, k=2)]
    return Graph({"x": values[0]}, {f"y{index}": node for index, node in enumerate(outputs)})
