"""The options and the results of a tuning run."""

import math
import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tvmconv import arguments
from tvmconv.records.record import Knob, Record, Status
from tvmconv.workloads import Workload

SEARCH_METHODS = ("xgboost", "random", "grid")
DEFAULT_TRIAL_COUNT = 64
# The time budget of a network, unless the caller gives `trials` or `seconds`.
DEFAULT_NETWORK_SECONDS = 300


def parse_duration(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return float(value)


@dataclass
class Options:
    """The search method and the stopping criteria. `seconds` is for one layer, or for a whole network."""

    trials: int
    seconds: float | None
    early_stopping: int | None
    search: str
    seed: int

    def __post_init__(self) -> None:
        self.trials = arguments.parse_count("trials", self.trials)
        self.search = arguments.parse_choice("search", self.search, SEARCH_METHODS)
        if self.seconds is not None:
            self.seconds = parse_duration("seconds", self.seconds)
        if self.early_stopping is not None:
            self.early_stopping = arguments.parse_count("early_stopping", self.early_stopping)
        if not isinstance(self.seed, numbers.Integral) or self.seed < 0:
            raise ValueError(f"seed must be an int of at least 0, not {self.seed!r}")


@dataclass(frozen=True)
class Result:
    """One layer's result. If no config worked, `config` is None. The time of a failed config is infinite."""

    name: str
    op: Workload
    # The primary stage's config, and every stage's, with None for a stage that was not tuned.
    config: dict[str, Knob] | None
    configs: tuple[dict[str, Knob] | None, ...]
    seconds: float
    default_seconds: float
    # Stage by stage, in the order measured. `resumed` of them were already in the log.
    trials: tuple[Record, ...]
    resumed: int
    log: Path

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.trials if record.status != Status.OK]


class StageResult(NamedTuple):
    """The times are inside the network, summed over the stage's `instance_count` identical instances."""

    # The search, whose own times are those of the stage alone.
    search: Result
    instance_count: int
    seconds_before: float
    seconds: float
    # Whether the network now uses the search's configs in place of those that it had before.
    is_changed: bool


@dataclass(frozen=True)
class NetworkResult:
    """One call's time before and after tuning. `stages` has those that were searched, the slowest first."""

    stages: tuple[StageResult, ...]
    # The number of distinct stages in the network.
    stage_count: int
    seconds_before: float
    seconds: float
    log: Path
