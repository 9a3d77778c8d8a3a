"""Models and layers in PyTorch, stock and accelerated, interleaved. The models need the transformers library.

    python -m benchmarks.pytorch                      # all parts
    python -m benchmarks.pytorch models --models mobilenet_v2 --formats nchw --modes training

models  Inference at batch 1 and a training step at batch 8, on 224x224 images: the median of each variant's rounds.
memory  The peak resident memory of a fresh process. Both variants import tvmconv and compile a kernel first.
layers  Single 1-D, transposed and average-pool layers: inference at batch 1, and forward and backward at batch 8.
calls   A convolution of a tiny input, and a depthwise layer followed by a matmul.
"""

import argparse
import copy
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import tvmconv
import tvmconv.torch

EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
MODELS: dict[str, dict[str, Any]] = {
    "mobilenet_v1": {},
    "mobilenet_v2": {},
    "efficientnet": EFFICIENTNET_B0,
    "convnext": {},
    "regnet": {},
    "resnet": {},
}
FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
BATCHES = {"inference": 1, "training": 8}
# Each layer's constructor, and its input's shape without the batch.
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Conv1d depthwise 31, 256x500": (partial(nn.Conv1d, 256, 256, 31, padding=15, groups=256), (256, 500)),
    "Conv1d depthwise 4, 1536x512": (partial(nn.Conv1d, 1536, 1536, 4, padding=3, groups=1536), (1536, 512)),
    "Conv1d dense 3, 64x4000": (partial(nn.Conv1d, 64, 64, 3, padding=1), (64, 4000)),
    "MaxPool1d 3/2, 64x4000": (partial(nn.MaxPool1d, 3, 2, 1), (64, 4000)),
    "ConvTranspose1d depthwise 4/2, 256x500": (partial(nn.ConvTranspose1d, 256, 256, 4, 2, 1, groups=256), (256, 500)),
    "ConvTranspose2d depthwise 4/2, 64x56x56": (partial(nn.ConvTranspose2d, 64, 64, 4, 2, 1, groups=64), (64, 56, 56)),
    "ConvTranspose2d 8 groups 3/2, 64x28x28": (partial(nn.ConvTranspose2d, 64, 64, 3, 2, 1, 1, 8), (64, 28, 28)),
    "ConvTranspose2d dense 2/2, 64x56x56": (partial(nn.ConvTranspose2d, 64, 32, 2, 2), (64, 56, 56)),
    "AvgPool2d 2/2, 128x56x56": (partial(nn.AvgPool2d, 2), (128, 56, 56)),
    "AvgPool2d 3/1, 192x35x35": (partial(nn.AvgPool2d, 3, 1, 1), (192, 35, 35)),
    "AvgPool2d 7, 1024x7x7": (partial(nn.AvgPool2d, 7), (1024, 7, 7)),
}
PARTS = "models", "memory", "layers", "calls"
MIN_ROUNDS = 5

Step = Callable[[], Any]


def create_model(name: str, memory_format: str) -> Any:
    import transformers  # The layers and calls parts run without it.

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, num_labels=1000, **MODELS[name])
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    # With the initial scales and statistics, activations decay to subnormal numbers, which no trained model has.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(1, 3, 224, 224))
    return model.to(memory_format=FORMATS[memory_format])


def create_step(model: Any, memory_format: str, mode: str) -> Step:
    images = torch.randn(BATCHES[mode], 3, 224, 224).contiguous(memory_format=FORMATS[memory_format])
    labels = torch.arange(len(images))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
    model.train(mode == "training")

    def train() -> None:
        optimiser.zero_grad()
        F.cross_entropy(model(images).logits, labels).backward()
        optimiser.step()

    return train if model.training else torch.inference_mode()(lambda: model(images))


def time_interleaved(steps: list[Step], seconds: float, repeat_count: int = 1) -> list[float]:
    """Return the median seconds of each step, after one warm-up call. The order is reversed in every other round."""
    times: dict[Step, list[float]] = {step: [] for step in steps}
    for step in steps:
        step()
    deadline = time.perf_counter() + seconds
    for round_index in itertools.count():
        if round_index >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for step in steps[:: -1 if round_index % 2 else 1]:
            start = time.perf_counter()
            for _ in range(repeat_count):
                step()
            times[step].append((time.perf_counter() - start) / repeat_count)
    return [statistics.median(times[step]) for step in steps]


def time_models(cases: list[tuple[str, str, str]], seconds: float) -> None:
    print("| Model | Format | Mode | Stock, ms | Accelerated, ms | Speed-up |\n|---|---|---|--:|--:|--:|")
    speedups: dict[str, list[float]] = {}
    for name, memory_format, mode in cases:
        model = create_model(name, memory_format)
        pair = model, tvmconv.torch.accelerate(copy.deepcopy(model))
        stock, accelerated = time_interleaved([create_step(variant, memory_format, mode) for variant in pair], seconds)
        speedup = stock / accelerated
        speedups.setdefault(memory_format, []).append(speedup)
        print(f"| {name} | {memory_format} | {mode} | {stock * 1e3:.1f} | {accelerated * 1e3:.1f} | {speedup:.2f}x |")
    print()
    for memory_format, values in speedups.items():
        print(f"{memory_format}: geometric mean {statistics.geometric_mean(values):.2f}x, minimum {min(values):.2f}x")


def measure_peak_mebibytes(name: str, memory_format: str, mode: str, accelerated: bool) -> float:
    tvmconv.build(tvmconv.Conv2d((1, 8, 8, 8), (3, 3, 1, 8))).module()
    model = create_model(name, memory_format)
    step = create_step(tvmconv.torch.accelerate(model) if accelerated else model, memory_format, mode)
    step()
    step()
    # ru_maxrss would start from the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def measure_memory(cases: list[tuple[str, str, str]]) -> None:
    print("\n| Model | Format | Mode | Stock, MiB | Accelerated, MiB |\n|---|---|---|--:|--:|")
    # Each process is forked from one that has imported the libraries and run nothing.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tvmconv.torch", "transformers.modeling_utils"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in cases:
            stock, accelerated = (pool.submit(measure_peak_mebibytes, *case, flag).result() for flag in (False, True))
            print(f"| {' | '.join(case)} | {stock:.0f} | {accelerated:.0f} |")


def create_layer_step(layer: nn.Module, x: torch.Tensor, mode: str) -> Step:
    if mode == "inference":
        return torch.inference_mode()(lambda: layer(x))
    inputs, dy = [x.requires_grad_(), *layer.parameters()], torch.randn_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), inputs, dy)


def time_layers(formats: list[str], modes: list[str], seconds: float) -> None:
    print("\n| Layer | Format | Mode | Stock, us | Accelerated, us | Speed-up |\n|---|---|---|--:|--:|--:|")
    for (name, (create_layer, shape)), memory_format, mode in itertools.product(LAYERS.items(), formats, modes):
        if len(shape) == 2 and memory_format != "nchw":  # A 1-D layer has one memory format.
            continue
        x = torch.randn(BATCHES[mode], *shape).contiguous(memory_format=FORMATS[memory_format])
        layer = create_layer().to(memory_format=FORMATS[memory_format])  # type: ignore[call-overload]
        pair = layer, tvmconv.torch.accelerate(copy.deepcopy(layer))
        stock, accelerated = time_interleaved([create_layer_step(variant, x, mode) for variant in pair], seconds / 4)
        speedup = f"{stock / accelerated:.2f}x" if tvmconv.torch.report(pair[1])[""].taken else "falls back"
        print(f"| {name} | {memory_format} | {mode} | {stock * 1e6:.0f} | {accelerated * 1e6:.0f} | {speedup} |")


def time_calls(seconds: float) -> None:
    print("\n| Call | Stock, us | tvmconv, us |\n|---|--:|--:|")

    def print_row(name: str, steps: list[Step]) -> None:
        stock, accelerated = time_interleaved(steps, seconds / 4, repeat_count=50)
        print(f"| {name} | {stock * 1e6:.1f} | {accelerated * 1e6:.1f} |")

    def create_steps(step: Callable[[Any], Any]) -> list[Step]:
        return [lambda: step(F.conv2d), lambda: step(tvmconv.torch.conv2d)]

    for name, autograd in itertools.product(FORMATS, (False, True)):
        x = torch.randn(1, 8, 8, 8).contiguous(memory_format=FORMATS[name])
        w = torch.randn(8, 1, 3, 3, requires_grad=autograd)
        steps = create_steps(lambda conv, x=x, w=w: conv(x, w, None, 1, 1, 1, 8))  # type: ignore[misc]
        print_row(f"8x8x8 depthwise, {name}{', with autograd' * autograd}", steps)

    pixels, w, matrix = torch.randn(1, 56, 56, 144), torch.randn(144, 1, 3, 3), torch.randn(144, 24)
    x, arrays = pixels.permute(0, 3, 1, 2), (pixels.numpy(), w.permute(2, 3, 0, 1).contiguous().numpy())
    steps = create_steps(lambda conv: conv(x, w, None, 1, 1, 1, 144).permute(0, 2, 3, 1) @ matrix)
    print_row("56x56x144 depthwise, then matmul", steps)
    print_row(
        "The same by the NumPy function",
        [steps[0], lambda: torch.from_numpy(tvmconv.depthwise_conv2d(*arrays, padding=1)) @ matrix],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS, help="default: all")
    for option, choices in ("--models", MODELS), ("--formats", FORMATS), ("--modes", BATCHES):
        parser.add_argument(option, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--seconds", type=float, default=3, help="the minimum measurement time of a model's row")
    options = parser.parse_args()
    cases = list(itertools.product(options.models, options.formats, options.modes))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads\n")
    if options.part in (None, "models"):
        time_models(cases, options.seconds)
    if options.part in (None, "memory"):
        measure_memory(cases)
    if options.part in (None, "layers"):
        time_layers(options.formats, options.modes, options.seconds)
    if options.part in (None, "calls"):
        time_calls(options.seconds)


if __name__ == "__main__":
    main()
