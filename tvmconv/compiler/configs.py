"""Selects each stage's config: from the caller, a tuning log or the default heuristics."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvmconv.records import history, logs
from tvmconv.records.record import InapplicableRecordError, Knob
from tvmconv.schedules import Program

EXPLICIT_ORIGIN, DEFAULT_ORIGIN = "explicit", "default rules"

# The `config` argument of `build`: the primary stage's knobs, or each stage's knobs or None.
type ConfigLike = Mapping[str, Knob] | Sequence[Mapping[str, Knob] | None] | None
type ParsedConfig = dict[str, Knob] | list[dict[str, Knob] | None] | None


class Config(Mapping[str, Knob]):
    """One stage's knobs, read-only, with the name of their `template` and the `origin` of their values."""

    def __init__(self, knobs: Mapping[str, Knob], origin: str, template: str) -> None:
        self._knobs = dict(knobs)
        self._origin, self._template = origin, template

    @property
    def origin(self) -> str:
        return self._origin

    @property
    def template(self) -> str:
        return self._template

    @property
    def tuned(self) -> bool:
        """Whether a tuning record applied, even a borrowed one or one that holds the default config."""
        return self._origin not in (EXPLICIT_ORIGIN, DEFAULT_ORIGIN)

    def __getitem__(self, name: str) -> Knob:
        return self._knobs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._knobs)

    def __len__(self) -> int:
        return len(self._knobs)

    def __repr__(self) -> str:
        return f"Config({self._knobs}, origin={self._origin!r}, template={self._template!r})"


def parse_config(config: object) -> ParsedConfig:
    """Convert the `config` argument of `build` to JSON values."""
    if isinstance(config, list | tuple):
        return [_parse_knobs(f"config[{index}]", knobs) for index, knobs in enumerate(config)]
    return _parse_knobs("config", config)


def _parse_knobs(argument_name: str, config: object) -> dict[str, Knob] | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise TypeError(f"{argument_name} must be a dict of knobs, such as one of op.space(), not {config!r}")
    knobs = {name: value.item() if isinstance(value, np.generic) else value for name, value in config.items()}
    for name, value in knobs.items():
        if not isinstance(name, str) or not isinstance(value, Knob):
            raise TypeError(f"{argument_name} must map names to ints, strings or bools, not {name!r} to {value!r}")
    return knobs


def allows_records(config: ParsedConfig) -> bool:
    """Return whether `config` leaves any stage to the tuning logs."""
    return config is None or (isinstance(config, list) and None in config)


def select_overrides(program: Program, config: ParsedConfig, matches: Sequence[history.Match]) -> dict[int, Config]:
    """Return, by stage index, the explicit configs, and for other stages the first of `matches` that applies."""
    overrides = _resolve_explicit_configs(program, config)
    for origin, record, is_borrowed in matches:
        if len(overrides) == len(program.stages):
            break
        if record.stage is None and program.primary_index in overrides:
            continue
        try:
            index, knobs = record.resolve_config(program)
        except InapplicableRecordError as reason:
            if not is_borrowed:
                task = record.layer.task
                logs.emit_warning(f"{origin}: skipped 1 record of {task}, which does not apply: 1 {reason}")
        else:
            overrides.setdefault(index, Config(knobs, origin, program.schedulers[index].template))
    return overrides


def _resolve_explicit_configs(program: Program, config: ParsedConfig) -> dict[int, Config]:
    if not isinstance(config, list):
        config = [config if index == program.primary_index else None for index in range(len(program.stages))]
    if len(config) != len(program.stages):
        templates = ", ".join(scheduler.template for scheduler in program.schedulers)
        raise ValueError(
            f"config has length {len(config)}, but must have one dict or None for each stage: "
            f"the kernel has {len(program.stages)} ({templates})"
        )
    return {
        index: Config(scheduler.resolve_config(knobs), EXPLICIT_ORIGIN, scheduler.template)
        for index, (scheduler, knobs) in enumerate(zip(program.schedulers, config, strict=True))
        if knobs is not None
    }


def fill_default_configs(program: Program, overrides: Mapping[int, Config]) -> tuple[Config, ...]:
    """Return every stage's config: its entry in `overrides`, or its default."""
    return tuple(
        overrides[index]
        if index in overrides
        else Config(scheduler.get_default_config(), DEFAULT_ORIGIN, scheduler.template)
        for index, scheduler in enumerate(program.schedulers)
    )
