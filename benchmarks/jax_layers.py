"""tvmconv.jax against XLA under `jit`: each layer's value and gradients, then a small MobileNet's training step.

    python -m benchmarks.jax_layers [LAYERS.csv] [--every 5] [--only depthwise --only step]

It needs the `jax` extra and flax. XLA can take seconds per call, so use --every for a quick run.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import flax.linen as nn
import jax
import numpy as np
import optax
import typer
from jax import lax
from jax.flatten_util import ravel_pytree

import tvmconv.jax
from benchmarks.cases import TOLERANCES, Case, get_keywords
from benchmarks.layers import read_csv

NETWORKS = Path(__file__).with_name("networks.csv")
ROUNDS = 3


class Part(StrEnum):
    depthwise = "depthwise"
    grouped = "grouped"
    maxpool = "maxpool"
    step = "step"


class Layout(StrEnum):
    NHWC = "NHWC"
    NCHW = "NCHW"


def measure_pair(ours: Callable, xla: Callable, arguments: Any, seconds: float) -> tuple[float, float]:
    """Check that both agree, then time them alternately. Return each one's best median seconds per call."""
    functions = [jax.jit(function).lower(*arguments).compile() for function in (ours, xla)]
    for actual, expected in zip(*(jax.tree.leaves(function(*arguments)) for function in functions), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES["float32"] * np.abs(expected).max())
    medians: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS):
        for function, rounds in zip(functions, medians, strict=True):
            times: list[float] = []
            while sum(times) < seconds / ROUNDS and min(rounds, default=0) < seconds:  # A slow call runs only once.
                start = time.perf_counter()
                jax.block_until_ready(function(*arguments))
                times.append(time.perf_counter() - start)
            rounds += [statistics.median(times)] if times else []
            time.sleep(0.02)  # Idle threads spin for a while.
    return min(medians[0]), min(medians[1])


def compute_value_and_gradients(function: Callable, dy: jax.Array, *inputs: jax.Array) -> Any:
    y, vjp_function = jax.vjp(function, *inputs)
    return y, vjp_function(dy)


def run_xla_pool(case: Case, x: jax.Array) -> jax.Array:
    layer = case.layer
    window, stride = (case.permute_to_layout(1, layer.channel_window, *sizes) for sizes in (layer.window, layer.stride))
    padding = case.permute_to_layout((0, 0), (0, 0), *layer.read_padding)
    return lax.reduce_window(
        x, -np.inf, lax.max, window, stride, padding, None, case.permute_to_layout(1, 1, *layer.dilation)
    )


def measure_layer(case: Case, seconds: float) -> tuple[float, float]:
    layer, shapes = case.layer, [case.output_shape, case.input_shape]
    if layer.is_pool:
        ours, xla = partial(tvmconv.jax.max_pool2d, **get_keywords(case)), partial(run_xla_pool, case)
    else:
        filter_layout = "HWIO" if case.layout == "NHWC" else "OIHW"
        sizes = {"H": layer.kh, "W": layer.kw, "I": layer.cin // layer.groups, "O": layer.cout}
        shapes.append(tuple(sizes[axis] for axis in filter_layout))
        ours = partial(tvmconv.jax.conv2d, **get_keywords(case))
        xla = partial(
            lax.conv_general_dilated,
            window_strides=layer.stride,
            padding=layer.padding,
            rhs_dilation=layer.dilation,
            dimension_numbers=(case.layout, filter_layout, case.layout),
            feature_group_count=layer.groups,
        )
    rng = np.random.default_rng(0)
    arrays = [jax.device_put(rng.standard_normal(shape, "float32")) for shape in shapes]
    return measure_pair(
        partial(compute_value_and_gradients, ours), partial(compute_value_and_gradients, xla), arrays, seconds
    )


class MobileNet(nn.Module):
    """MobileNetV2's stem and first seven blocks, in which depthwise layers alternate with XLA's own dense ones."""

    convolve: Callable

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def apply_conv_and_norm(x: jax.Array, channels: int, size: int, stride: int = 1, groups: int = 1) -> jax.Array:
            conv = partial(nn.Conv, feature_group_count=groups, use_bias=False, conv_general_dilated=self.convolve)
            return nn.BatchNorm(use_running_average=False)(conv(channels, (size, size), stride)(x))

        x = nn.relu6(apply_conv_and_norm(x, 32, 3, 2))
        blocks = (1, 16, 1), (6, 24, 2), (6, 24, 1), (6, 32, 2), (6, 32, 1), (6, 32, 1), (6, 64, 2)
        for expansion, channels, stride in blocks:
            expanded_channels = expansion * x.shape[-1]
            y = nn.relu6(apply_conv_and_norm(x, expanded_channels, 1)) if expansion > 1 else x
            y = apply_conv_and_norm(
                nn.relu6(apply_conv_and_norm(y, expanded_channels, 3, stride, expanded_channels)), channels, 1
            )
            x = x + y if x.shape == y.shape else y
        return nn.Dense(10)(x.mean((1, 2)))


def run_training_step(model: MobileNet, variables: Any, images: jax.Array, labels: jax.Array) -> Any:
    def compute_loss(weights: Any) -> tuple[jax.Array, Any]:
        logits, updated = model.apply(variables | {"params": weights}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    (value, updated), gradients = jax.value_and_grad(compute_loss, has_aux=True)(variables["params"])
    weights = jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, variables["params"], gradients)
    # Concatenated, because the gradients that batch norm cancels are only rounding noise on their own.
    return value, *(ravel_pytree(tree)[0] for tree in (weights, updated))


def measure_training_step(batch: int, size: int, seconds: float) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    images, labels = jax.device_put((rng.standard_normal((batch, size, size, 3), "float32"), rng.choice(10, batch)))
    ours, xla = MobileNet(tvmconv.jax.conv_general_dilated), MobileNet(lax.conv_general_dilated)
    variables = jax.jit(xla.init)(jax.random.key(0), images)
    return measure_pair(
        partial(run_training_step, ours), partial(run_training_step, xla), (variables, images, labels), seconds
    )


def print_result(name: str, ours: float, xla: float) -> None:
    print(f"{name:58} ours {ours * 1e6:9,.0f} us   XLA {xla * 1e6:11,.0f} us {xla / ours:7.1f}x", flush=True)


def main(
    layers: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = NETWORKS,
    every: Annotated[int, typer.Option(min=1, help="Take every Nth layer of each family.")] = 1,
    only: Annotated[list[Part] | None, typer.Option(help="Run only these parts.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 4,
    layout: Annotated[Layout, typer.Option(case_sensitive=False, help="Of the layers.")] = Layout.NHWC,
    size: Annotated[int, typer.Option(min=1, help="The side of the training step's images.")] = 96,
    seconds: Annotated[float, typer.Option(min=0.001, help="For each library on each layer.")] = 0.15,
) -> None:
    speedups = defaultdict(list)
    for part in only or Part:
        if part == Part.step:
            print_result(
                f"training step, batch {batch}, {size}x{size}", *measure_training_step(batch, size, 20 * seconds)
            )
            continue
        for layer in [layer for layer in read_csv(layers) if layer.family == part][::every]:
            ours, xla = measure_layer(Case(layer, "forward", layout.value, batch), seconds)
            print_result(f"{part} {layer}", ours, xla)
            speedups[part.value].append(xla / ours)
    if speedups["depthwise"] and speedups["grouped"]:
        speedups["depthwise and grouped"] = speedups["depthwise"] + speedups["grouped"]
    for name, ratios in speedups.items():
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{name}: {len(ratios)} layers, geometric mean {mean:.1f}x, minimum {min(ratios):.1f}x")


if __name__ == "__main__":
    typer.run(main)
