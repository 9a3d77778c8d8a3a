"""The time of each stage of a network, its share of the roofline, and the table that shows them."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmconv.arguments import Shape
from tvmconv.compiler.configs import DEFAULT_ORIGIN
from tvmconv.compiler.executable import Executable
from tvmconv.compiler.models import format_shape
from tvmconv.compiler.network_code import StageInfo
from tvmconv.compiler.roofline import get_roofline
from tvmconv.geometry import Slide
from tvmconv.runtime import get_num_threads
from tvmconv.terminal import escape_control_characters
from tvmconv.workloads import Conv2d, Operand, get_forward
from tvmconv.workloads.subgraph import Subgraph

MEASUREMENT_SECONDS = 0.2
MIN_RUN_COUNT, MAX_RUN_COUNT = 3, 1000

_TABLE_WIDTH, _OPERATORS_WIDTH = 80, 36
_ROW_FORMAT = "{:>4} {:<" + str(_OPERATORS_WIDTH) + "} {:>9} {:>6} {:>12}  {}"
_INDENT = " " * 7
# Operators that may read only a part of their operands.
_SELECTIONS = frozenset({"slice", "gather"})


@dataclass(frozen=True)
class StageProfile:
    """`share` is of all stages' time. `bound`, "compute" or "memory", is the limit that `roofline_share` refers to."""

    sources: tuple[str, ...]
    operators: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    seconds: float
    share: float
    roofline_share: float
    bound: str
    origin: str


@dataclass(frozen=True, repr=False)
class Profile:
    """The stages in execution order. `seconds` is the sum of their median times."""

    stages: tuple[StageProfile, ...]
    seconds: float
    thread_count: int
    peak_flops: float

    def __repr__(self) -> str:
        logs = dict.fromkeys(stage.origin for stage in self.stages if stage.origin != DEFAULT_ORIGIN)
        labels = {origin: f"log {number}" for number, origin in enumerate(logs, 1)}
        lines = [
            _ROW_FORMAT.format("#", "operators, shapes and source nodes", "time (us)", "share", "roofline", "config")
        ]
        for index, stage in enumerate(self.stages):
            lines += _format_stage(index, stage, labels.get(stage.origin, "default"))
        roofline_share = sum(stage.share * stage.roofline_share for stage in self.stages)
        lines += [
            _ROW_FORMAT.format(
                "", "total", f"{self.seconds * 1e6:.1f}", "", f"{roofline_share:.0%}{'':8}", ""
            ).rstrip(),
            f"Threads: {self.thread_count}. Multiply-add peak: {self.peak_flops / 1e9:.0f} GFLOP/s.",
            *(f"{label}: {escape_control_characters(origin)}" for origin, label in labels.items()),
        ]
        return "\n".join(lines)


def _format_stage(index: int, stage: StageProfile, config_label: str) -> list[str]:
    operators = textwrap.shorten(", ".join(stage.operators), _OPERATORS_WIDTH, placeholder=" ...")
    figures = f"{stage.seconds * 1e6:.1f}", f"{stage.share:.1%}", f"{stage.roofline_share:.0%} {stage.bound:7}"
    inputs, outputs = (", ".join(map(format_shape, shapes)) for shapes in (stage.input_shapes, stage.output_shapes))
    sources = escape_control_characters(", ".join(stage.sources))
    wrapper = textwrap.TextWrapper(
        _TABLE_WIDTH, _INDENT, _INDENT, break_on_hyphens=False, max_lines=3, placeholder=" ..."
    )
    details = wrapper.wrap(f"{inputs or 'constants'} -> {outputs}  {sources}")
    return [_ROW_FORMAT.format(index, operators, *figures, config_label), *details]


def measure_profile(executable: Executable, arrays: Sequence[np.ndarray]) -> Profile:
    """Time the stages within calls of the whole network, so that each finds the caches as it does in use."""
    call_seconds = executable.measure_stage_seconds(arrays, 2)[-1].sum()
    run_count = int(np.clip(MEASUREMENT_SECONDS / max(call_seconds, 1e-9), MIN_RUN_COUNT, MAX_RUN_COUNT))
    # A stage may be shorter than the clock's resolution.
    times = np.median(executable.measure_stage_seconds(arrays, run_count), axis=0).clip(1e-9).tolist()
    total_seconds = math.fsum(times)
    stages = tuple(
        _profile_stage(stage, seconds, total_seconds) for stage, seconds in zip(executable.stages, times, strict=True)
    )
    return Profile(stages, total_seconds, get_num_threads(), get_roofline().peak_flops)


def _profile_stage(stage: StageInfo, seconds: float, total_seconds: float) -> StageProfile:
    workload, roofline = stage.workload, get_roofline()
    limits = {
        "memory": roofline.estimate_transfer_seconds(*count_transferred_bytes(workload)),
        "compute": roofline.estimate_compute_seconds(count_required_flops(workload), workload.outputs[0].dtype),
    }
    bound = max(limits, key=limits.__getitem__)
    return StageProfile(
        sources=stage.sources,
        operators=_describe_operators(workload),
        input_shapes=tuple(shape for shape, _, is_constant in workload.operands if not is_constant),
        output_shapes=tuple(operand.shape for operand in workload.outputs),
        seconds=seconds,
        share=seconds / total_seconds,
        # A stage that is faster than a probe shows that the probe was disturbed.
        roofline_share=min(limits[bound] / seconds, 1.0),
        bound=bound,
        origin=next((config.origin for config in stage.configs if config.tuned), DEFAULT_ORIGIN),
    )


def _describe_operators(workload: Subgraph) -> tuple[str, ...]:
    names = [dict(pairs).get("function", name) for name, _, pairs in workload.instructions if name != "scalar"]
    if layer := workload.get_layer():
        forward: Any = get_forward(layer)
        if names[0] == "conv" and forward.groups > 1:
            names[0] = "depthwise" if forward.groups == forward.inputs[0].shape[-1] else "grouped conv"
        slides = forward.slides.values()
        strides = dict.fromkeys(slide.stride for slide in slides)
        names[0] += f" {format_shape([slide.taps for slide in slides])}"
        names[0] += f"/{format_shape(list(strides))}" if max(strides) > 1 else ""
    return tuple(names)


def _list_read_coordinates(slide: Slide) -> np.ndarray:
    """Return the input coordinate of each tap of each window, except those in the padding."""
    coordinates = slide.get_coordinate(*np.ogrid[: slide.outputs, : slide.taps])
    return coordinates[(coordinates >= 0) & (coordinates < slide.size)]


def count_required_flops(workload: Subgraph) -> int:
    """Return twice the multiply-adds that do not fall on padding."""
    flops, layer = workload.flops, workload.get_layer()
    if layer and isinstance(forward := get_forward(layer), Conv2d):
        for slide in forward.slides.values():
            flops = flops * _list_read_coordinates(slide).size // (slide.outputs * slide.taps)
    return flops


def count_transferred_bytes(workload: Subgraph) -> tuple[int, int]:
    """Return the bytes that the stage must read, and those that it must write."""
    read_bytes, written_bytes = list(map(_count_bytes, workload.inputs)), sum(map(_count_bytes, workload.outputs))
    if isinstance(layer := workload.get_layer(), Conv2d):
        for slide in layer.slides.values():
            read_bytes[0] = read_bytes[0] * np.unique(_list_read_coordinates(slide)).size // slide.size
    for name, indices, _ in workload.instructions:
        if name in _SELECTIONS and indices[0] < len(read_bytes):
            read_bytes[indices[0]] = min(read_bytes[indices[0]], written_bytes)
    return sum(read_bytes), written_bytes


def _count_bytes(operand: Operand) -> int:
    return math.prod(operand.shape) * np.dtype(operand.dtype).itemsize
