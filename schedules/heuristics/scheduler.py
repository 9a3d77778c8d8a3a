"""The interface between a template and its users: the program, the compiler and the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from ..analysis.stage import Stage
from ..ir.builder import Builder, View
from ..ir.machine import Machine

type KnobValues = dict[str, Any]


class ConstantPacker(Protocol):
    """Converts the value of `tensor`, one of a stage's `constants`, to the `size` elements that the stage reads."""

    @property
    def tensor(self) -> Any: ...

    @property
    def size(self) -> int: ...

    def pack(self, array: np.ndarray) -> np.ndarray: ...


class Plan(Protocol):
    """Every decision about one stage's code, as frozen values. It may also have a `constant_packer`."""

    def emit(self, builder: Builder, memory: Mapping[Any, View]) -> None:
        """Append the stage's code to `builder`. `memory` maps each tensor of the stage to its buffer."""


class Scheduler[Knobs](ABC):
    """One template applied to one stage: its valid configs, its default, and the plan of each config.

    Subclasses work on a frozen dataclass of knobs. Callers pass and receive dicts.
    """

    template: ClassVar[str]
    # Increment it when the same knobs produce a different kernel: tuning records of other revisions do not apply.
    revision: ClassVar[int]
    knobs_type: ClassVar[type]
    # The knobs that select another algorithm. A config omits them while they are 0.
    optional_knobs: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def match(cls, stage: Stage, machine: Machine) -> Self | None:
        """Return a scheduler for `stage`, or None unless the template's preconditions are proven."""

    @property
    @abstractmethod
    def default_knobs(self) -> Knobs: ...

    @abstractmethod
    def _list_candidates(self, batch: int) -> Sequence[Knobs]:
        """Return the knobs that the tuner may measure at `batch`."""

    @abstractmethod
    def _get_domains(self) -> Mapping[str, Sequence[Any]]:
        """Return the valid values of each knob."""

    @abstractmethod
    def _create_plan(self, knobs: Knobs) -> Plan: ...

    def _find_conflict(self, knobs: Knobs) -> str | None:
        """Return the reason why individually valid knob values cannot be combined, or None."""
        return None

    def _get_base_knobs(self, config: Mapping[str, Any]) -> Knobs:
        """Return the values of the knobs that a partial `config` lacks."""
        return self.default_knobs

    def _compute_features(self, knobs: Knobs) -> dict[str, float]:
        return {}

    def get_default_config(self) -> KnobValues:
        return self._to_dict(self.default_knobs)

    def get_search_space(self, batch: int = 1) -> list[KnobValues]:
        """Return the distinct configs to measure at `batch`, the default first."""
        return [self._to_dict(knobs) for knobs in dict.fromkeys([self.default_knobs, *self._list_candidates(batch)])]

    def resolve_config(self, config: Mapping[str, Any]) -> KnobValues:
        """Validate `config`, and take its missing knobs from the default."""
        return self._to_dict(self._parse_config(config))

    def extract_features(self, config: Mapping[str, Any]) -> dict[str, float]:
        """Return the static properties of `config` from which the tuner's model learns."""
        return self._compute_features(self._parse_config(config))

    def create_plan(self, config: Mapping[str, Any]) -> Plan:
        return self._create_plan(self._parse_config(config))

    def _parse_config(self, config: Mapping[str, Any]) -> Knobs:
        names = [field.name for field in fields(self.knobs_type)]
        if unknown := [name for name in config if name not in names]:
            raise ValueError(f"config has the unknown knob {unknown[0]!r}; the knobs are {', '.join(names) or 'none'}")
        for name, domain in self._get_domains().items():
            if name in config and (type(config[name]) is not type(domain[0]) or config[name] not in domain):
                valid = f"an int from {domain[0]} to {domain[-1]}" if isinstance(domain, range) else f"one of {domain}"
                raise ValueError(f"config has {name}={config[name]!r}, but here it must be {valid}")
        values = dict(config)
        if set(names).difference(config, self.optional_knobs):
            values = self._to_dict(self._get_base_knobs(config) if config else self.default_knobs) | values
        knobs = self.knobs_type(**values)
        if conflict := self._find_conflict(knobs):
            raise ValueError(f"config {values} is not allowed: {conflict}")
        return knobs

    def _to_dict(self, knobs: Any) -> KnobValues:
        return {name: value for name, value in asdict(knobs).items() if value or name not in self.optional_knobs}
