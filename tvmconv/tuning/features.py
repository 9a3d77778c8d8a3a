"""The features from which the ranking model predicts a config's speed. None is specific to an operator."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tvm import tirx

from tvmconv.records.record import Knob
from tvmconv.schedules import Machine, Program
from tvmconv.workloads import Workload

type Features = Mapping[str, float]


def extract_features(
    op: Workload, machine: Machine, program: Program, stage_index: int, configs: Sequence[Mapping[str, Knob]]
) -> list[Features]:
    """Return each config's features: its knobs, the heuristics' estimates, the stage's extents and the machine."""
    stage, scheduler = program.stages[stage_index], program.schedulers[stage_index]
    shared = {f"machine.{name}": value for name, value in asdict(machine).items() if isinstance(value, int | float)}
    shared |= {"batch": op.batch, "bytes": op.bytes, "intensity": op.flops / op.bytes}
    shared |= _name_extents("output", stage.outputs[0].shape)
    shared |= _name_extents("reduction", stage.reduction.extents if stage.reduction else ())
    for index, tensor in enumerate(stage.inputs):
        shared |= _name_extents(f"input{index}", tensor.shape)
    default_config = scheduler.get_default_config()
    rows: list[Features] = []
    for config in configs:
        row = shared | scheduler.extract_features(config)
        for name, value in (dict.fromkeys(scheduler.optional_knobs, 0) | dict(config)).items():
            if isinstance(value, str):
                row[f"knob.{name}={value}"] = 1
            else:
                # The ratio to the default is comparable across layers.
                row |= {
                    f"knob.{name}": value,
                    f"ratio.{name}": (value + 0.5) / (int(default_config.get(name, 0)) + 0.5),
                }
        rows.append(row)
    return rows


def _name_extents(prefix: str, extents: Sequence[Any]) -> dict[str, int]:
    """Return the constant `extents`, numbered from the innermost."""
    return {
        f"{prefix}.{index}": int(extent)
        for index, extent in enumerate(reversed(list(extents)))
        if isinstance(extent, int | tirx.IntImm)
    }
