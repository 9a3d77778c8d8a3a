"""Proposes the next configs to measure, from the results so far."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xgboost

from tvmconv.tuning.features import Features

# The default config's index in every search space.
DEFAULT_INDEX = 0
# The trials between two fits of the model, unless there are enough boards for more.
ROUND_SIZE = 8
# The fraction of each round that explores the least measured knob values.
EXPLORATION_FRACTION = 0.25
# The assumed standard deviation of the logarithm of the heuristics' time estimate.
ESTIMATE_ERROR = 0.3
TRANSFER_WEIGHT = 0.25
TREE_COUNT = 60
BOOSTER_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 16,
    "max_depth": 4,
    "eta": 0.2,
    "min_child_weight": 0,
    "colsample_bynode": 0.5,
    "nthread": 1,
    "verbosity": 0,
}


class TrainingGroup(NamedTuple):
    """The measured configs of one stage of another layer. The time of a failed trial is infinite."""

    features: Sequence[Features]
    seconds: Sequence[float]


class Search:
    """Proposes indices into a search space. It stores no results, so a run can resume from its log."""

    def __init__(
        self, method: str, features: Sequence[Features], seed: int, transfer_groups: Sequence[TrainingGroup] = ()
    ) -> None:
        self._method, self._seed = method, seed
        self._feature_names = sorted({name for row in features for name in row})
        self._features = self._create_matrix(features)
        self._transfer_groups = [
            (self._create_matrix(group.features), np.array(group.seconds)) for group in transfer_groups
        ]
        self._log_estimates = np.log([row.get("estimate", 1) for row in features])
        knobs = [self._features[:, i] for i, name in enumerate(self._feature_names) if name.startswith("knob.")]
        # One column for each value of each knob.
        self._one_hot_knobs = np.array([knob == value for knob in knobs for value in np.unique(knob)], float).T

    def _create_matrix(self, rows: Sequence[Features]) -> np.ndarray:
        return np.array([[row.get(name, 0) for name in self._feature_names] for row in rows], np.float32)

    def propose_indices(self, seconds: Mapping[int, float], count: int) -> list[int]:
        """Return up to `count` indices that are not in `seconds`, starting with the default if it is unmeasured."""
        rng = np.random.default_rng([self._seed, len(seconds)])
        remaining = [index for index in range(len(self._features)) if index not in seconds]
        if self._method == "grid" or len(remaining) <= count:
            return remaining[:count]
        proposed = [remaining.pop(0)] if remaining[0] == DEFAULT_INDEX else []
        if self._method == "random":
            return proposed + rng.choice(remaining, count - len(proposed), replace=False).tolist()
        if len(seconds) > 1 or self._transfer_groups:
            model_fraction = 1 - EXPLORATION_FRACTION if seconds else 0.5
            scores = self._predict_scores(seconds, rng)
            # The heuristics' estimate breaks ties.
            remaining.sort(key=lambda index: (-scores[index], self._log_estimates[index]))
            model_count = min(math.ceil(count * model_fraction), count - len(proposed))
            proposed, remaining = proposed + remaining[:model_count], remaining[model_count:]
        while len(proposed) < count:
            trial_counts = self._one_hot_knobs[[*seconds, *proposed]].sum(axis=0)
            novelty = self._one_hot_knobs[remaining] @ (1 / (1 + trial_counts) ** 2)
            noise = rng.normal(0, 0.3, len(remaining))
            priorities = np.log(novelty) - self._log_estimates[remaining] / ESTIMATE_ERROR + noise
            proposed.append(remaining.pop(int(priorities.argmax())))
        return proposed

    def _predict_scores(self, seconds: Mapping[int, float], rng: np.random.Generator) -> np.ndarray:
        """A higher score means faster. Configs are ranked only within their group."""
        current_groups = [(self._features[list(seconds)], np.array(list(seconds.values())))] if seconds else []
        groups = [*self._transfer_groups, *current_groups]
        data = xgboost.DMatrix(
            np.concatenate([features for features, _ in groups]),
            np.concatenate([_normalize_speeds(times) for _, times in groups]),
            group=[len(times) for _, times in groups],
            weight=[TRANSFER_WEIGHT] * len(self._transfer_groups) + [1] * len(current_groups),
            nthread=1,
        )
        model = xgboost.train(BOOSTER_PARAMETERS | {"seed": int(rng.integers(2**31))}, data, TREE_COUNT)
        return model.predict(xgboost.DMatrix(self._features, nthread=1))


def _normalize_speeds(seconds: np.ndarray) -> np.ndarray:
    """Map times to labels from 0 for a failure to 1 for the fastest."""
    speeds = 1 / seconds
    return speeds / (speeds.max() or 1)
